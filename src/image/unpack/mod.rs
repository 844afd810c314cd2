//! From a compressed tar stream to a directory that overlayfs can stack, in one pass and in constant memory for files
//! of any size. Stacked on the layers below, the directory shows what extracting the archive over them would leave.

mod archive;
mod compression;
mod header;
mod records;
mod sparse;
mod tree;

use std::io::{self, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};

pub use self::compression::decompress;
use self::tree::LayerTree;
use super::Digest;
use super::digest::Verifying;
use super::view::Merged;

const BUFFER: usize = 128 << 10;
const MAX_PADDING: u64 = 64 << 20;

/// How a layer goes on top of others, where containerd departs from the image specification.
#[derive(Clone, Copy, PartialEq)]
pub enum Stacking {
    /// As if the layer were extracted over them.
    InOrder,
    /// A directory takes the place of a lower link, and hides lower files only if it is marked opaque and is not the root.
    LikeContainerd,
}

/// `lower` waits for the layers below, and is called at the last moment: most archives need them only at the end.
/// After an error, `target` holds litter.
pub fn unpack(
    blob: impl Read,
    blob_digest: Option<&Digest>,
    diff_id: &Digest,
    target: &Path,
    stacking: Stacking,
    lower: impl FnOnce() -> Result<Merged>,
) -> Result<()> {
    let mut blob = Verifying::new(blob, blob_digest.unwrap_or(diff_id));
    let mut tree = LayerTree::create(target, stacking, lower)?;
    let extracted = extract(&mut blob, diff_id, &mut tree);
    if extracted.as_ref().is_err_and(is_local) {
        return extracted;
    }
    // A blob that was damaged on its way explains any complaint of the decompressor, so it is reported first.
    blob_digest
        .map(|_| blob.finish())
        .transpose()
        .context("verify the download")?;
    extracted?;
    tree.finish()
}

fn is_local(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
    !matches!(
        kind,
        Some(
            io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput | io::ErrorKind::UnexpectedEof
        )
    ) && protocol::error::code_of(error) != protocol::error::Code::DataLoss
}

fn extract(blob: impl Read, diff_id: &Digest, tree: &mut LayerTree<'_>) -> Result<()> {
    let wait_for_lower = || tree.lower().map(drop);
    let mut plain = Verifying::new(decompress(blob, wait_for_lower)?, diff_id);
    archive::read(BufReader::with_capacity(BUFFER, &mut plain), |entry| {
        tree.add(entry)
    })?;
    let padding = io::copy(&mut plain.by_ref().take(MAX_PADDING), &mut io::sink())?;
    ensure!(
        padding < MAX_PADDING,
        "more than {} MiB follow the end of its archive",
        MAX_PADDING >> 20
    );
    plain.finish().context("verify the unpacked content")
}
