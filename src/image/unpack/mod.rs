//! From a compressed tar stream to a directory that overlayfs can stack, in one pass and in constant memory for files
//! of any size. Stacked on the layers below, the directory shows what extracting the archive over them would leave.

mod archive;
mod header;
mod records;
mod sparse;
mod tree;

use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use self::tree::LayerTree;
use super::Digest;
use super::digest::Verifying;
use super::view::Merged;

const BUFFER: usize = 128 << 10;
const MAX_PADDING: u64 = 64 << 20;
/// 512 MiB, as in containerd. The library's own limit refuses what `zstd --long=28` makes.
const MAX_ZSTD_WINDOW_LOG: u32 = 29;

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
    blob_digest.map(|_| blob.finish()).transpose().context("verify the download")?;
    extracted?;
    tree.finish()
}

fn is_local(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
    !matches!(kind, Some(io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput | io::ErrorKind::UnexpectedEof))
        && stage1::error::code_of(error) != stage1::error::Code::DataLoss
}

fn extract(blob: impl Read, diff_id: &Digest, tree: &mut LayerTree<'_>) -> Result<()> {
    let mut plain = Verifying::new(decompress(blob)?, diff_id);
    archive::read(BufReader::with_capacity(BUFFER, &mut plain), |entry| tree.add(entry))?;
    let padding = io::copy(&mut plain.by_ref().take(MAX_PADDING), &mut io::sink())?;
    ensure!(padding < MAX_PADDING, "more than {} MiB follow the end of its archive", MAX_PADDING >> 20);
    plain.finish().context("verify the unpacked content")
}

/// By its first bytes: registries are full of layers with the wrong media type.
pub fn decompress<'a>(mut blob: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    blob.by_ref().take(4).read_to_end(&mut magic)?;
    let whole: Box<dyn BufRead> =
        Box::new(BufReader::with_capacity(BUFFER, io::Cursor::new(magic.clone()).chain(blob)));
    Ok(match magic[..] {
        [0x1f, 0x8b, 0x08, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(whole)),
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            let mut decoder = zstd::Decoder::with_buffer(whole)?;
            decoder.window_log_max(MAX_ZSTD_WINDOW_LOG)?;
            Box::new(decoder)
        }
        _ => Box::new(whole),
    })
}
