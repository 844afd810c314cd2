//! Unpacks a compressed tar stream into a directory that overlayfs can stack.
//!
//! It takes one pass, and constant memory for files of any size. Stacked on the layers below, the
//! directory shows what extracting the archive over them would leave.

mod archive;
mod compression;
mod header;
mod lower;
mod path_index;
mod records;
mod resolver;
mod sparse;
mod tree;

use std::io::{self, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use protocol::error::{Code, code_of};

pub use self::compression::decompress;
pub use self::lower::LowerLayers;
use self::tree::LayerTree;
use super::Digest;
use super::digest::Verifying;

const BUFFER_SIZE: usize = 128 << 10;
/// The limit on the bytes that follow the end of an archive.
const MAX_PADDING: u64 = 64 << 20;

/// How a layer goes on top of others, in the cases where containerd departs from the image
/// specification.
#[derive(Clone, Copy, PartialEq)]
pub enum Stacking {
    /// The result is as if the layer were extracted over the lower ones.
    InOrder,
    /// A directory replaces a lower link. It hides lower files only if it is marked opaque and is
    /// not the root.
    LikeContainerd,
}

/// Unpacks `blob` into the new directory `target`, and verifies both digests. After an error,
/// `target` holds leftover files.
///
/// `lower` waits for the layers below. It is called as late as possible, since most archives need
/// those layers only at the end.
pub fn unpack<'a>(
    blob: impl Read,
    blob_digest: Option<&Digest>,
    diff_id: &Digest,
    target: &Path,
    stacking: Stacking,
    lower: impl FnOnce() -> Result<&'a mut LowerLayers> + 'a,
) -> Result<()> {
    let mut blob = Verifying::new(blob, blob_digest.unwrap_or(diff_id));
    let mut tree = LayerTree::create(target, stacking, lower)?;
    let extracted = extract(&mut blob, diff_id, &mut tree);
    if extracted
        .as_ref()
        .is_err_and(|error| !suggests_damage(error))
    {
        return extracted;
    }

    // Report a blob that was damaged in transit first, since that explains any error of the
    // decompressor.
    if blob_digest.is_some() {
        blob.finish().context("verify the download")?;
    }
    extracted?;
    tree.finish()
}

/// Returns whether a damaged blob could have caused the error, as opposed to a local problem.
fn suggests_damage(error: &anyhow::Error) -> bool {
    use io::ErrorKind::{InvalidData, InvalidInput, UnexpectedEof};

    let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
    matches!(kind, Some(InvalidData | InvalidInput | UnexpectedEof))
        || code_of(error) == Code::DataLoss
}

fn extract(blob: impl Read, diff_id: &Digest, tree: &mut LayerTree<'_>) -> Result<()> {
    let wait_for_lower = || tree.wait_for_lower();
    let mut plain = Verifying::new(decompress(blob, wait_for_lower)?, diff_id);
    archive::read(BufReader::with_capacity(BUFFER_SIZE, &mut plain), |entry| {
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
