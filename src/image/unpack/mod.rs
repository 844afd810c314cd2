//! Unpacks a compressed tar stream into a directory that overlayfs can stack.
//!
//! It takes one pass, and constant memory for files of any size. Stacked on the layers below, the
//! directory shows what extracting the archive over them would leave. The daemon runs this code
//! only in an [`unpacker`](super::unpacker).

mod archive;
mod compression;
mod copies;
mod file_data;
mod header;
mod lower;
mod path_index;
mod pipeline;
mod records;
mod resolver;
mod sparse;
mod tree;

use std::io::{self, Read};
use std::os::fd::OwnedFd;

use anyhow::{Context, Result, ensure};
use protocol::error::{Code, code_of};
use serde::{Deserialize, Serialize};

pub use self::compression::{MAX_FRAME_HEADER, decompress, has_long_window};
pub use self::lower::{Lower, LowerFile, LowerLayers};
use self::pipeline::Pipeline;
use self::tree::LayerTree;
use super::Digest;

/// The limit on the bytes that follow the end of an archive.
const MAX_PADDING: u64 = 64 << 20;

/// How a layer goes on top of others, in the cases where containerd departs from the image
/// specification.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Stacking {
    /// The result is as if the layer were extracted over the lower ones.
    InOrder,
    /// A directory replaces a lower link. It hides lower files only if it is marked opaque and is
    /// not the root.
    LikeContainerd,
}

/// What a layer must hash to, and how it is stacked.
#[derive(Clone, Serialize, Deserialize)]
pub struct Expected {
    /// The digest of the blob. An old `docker save` gives none.
    pub blob_digest: Option<Digest>,
    /// The digest of the archive in the blob.
    pub diff_id: Digest,
    pub stacking: Stacking,
}

/// Unpacks `blob` into the empty directory `target`, and verifies both digests. Returns a warning
/// for the log, if there is one. After an error, `target` holds leftover files.
///
/// `lower` is asked as late as possible, since it may have to wait for the layers below. Most
/// archives need those only at the end.
pub fn unpack(
    blob: impl Read + Send + 'static,
    expected: &Expected,
    target: OwnedFd,
    lower: &mut dyn Lower,
) -> Result<Option<String>> {
    let (mut plain, checks) = Pipeline::start(blob, expected)?;
    let mut tree = LayerTree::new(target, expected.stacking, lower);
    let extracted = extract(&mut plain, &mut tree);
    drop(plain);
    if let Err(error) = &extracted
        && !suggests_damage(error)
    {
        return extracted.map(|()| None);
    }

    // Report a blob that was damaged in transit first, since that explains any error of the
    // decompressor.
    checks.blob.wait().context("verify the download")?;
    extracted?;
    checks
        .archive
        .wait()
        .context("verify the unpacked content")?;
    tree.finish()
}

/// Returns whether a damaged blob could have caused the error, as opposed to a local problem.
fn suggests_damage(error: &anyhow::Error) -> bool {
    use io::ErrorKind::{InvalidData, InvalidInput, UnexpectedEof};

    let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
    matches!(kind, Some(InvalidData | InvalidInput | UnexpectedEof))
        || code_of(error) == Code::DataLoss
}

fn extract(plain: &mut Pipeline, tree: &mut LayerTree<'_>) -> Result<()> {
    archive::read(&mut *plain, |entry| tree.add(entry))?;

    let padding = io::copy(&mut plain.take(MAX_PADDING), &mut io::sink())?;
    ensure!(
        padding < MAX_PADDING,
        "more than {} MiB follow the end of its archive",
        MAX_PADDING >> 20
    );
    Ok(())
}
