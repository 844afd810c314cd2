//! Fuzz targets, which assert what must hold whatever an image contains.

use std::io::Cursor;
use std::path::{Path, PathBuf};

use anyhow::Result;
use linux::paths::open_subdir;
use rustix::fs::CWD;

use super::unpack::{Expected, LowerLayers, Stacking, unpack};
use super::view::Merged;
use super::{Accounts, Digest, Principal, Reference};
use crate::support::{disk, id, tree};

/// Checks that an accepted name reads the same once it is completed, and is safe in a URL.
pub fn references(input: &[u8]) {
    let Ok(reference) = String::from_utf8_lossy(input).parse::<Reference>() else {
        return;
    };
    let full = reference.to_string();
    assert_eq!(full.parse::<Reference>().ok(), Some(reference));
    assert!(
        !full.contains(['?', '#', '%', '\\', ' '])
            && !full.split(['/', ':']).any(|part| part == ".."),
        "{full}"
    );
}

/// Checks the lookup of a user. The input is `user:group`, the passwd file and the group file, with
/// NULs between them.
pub fn accounts(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let [asked, passwd, group] = text.splitn(3, '\0').collect::<Vec<_>>()[..] else {
        return;
    };
    let accounts = Accounts::new(passwd, group);
    let Ok((Some(principal), _)) = Principal::parse_pair(asked) else {
        return;
    };
    let Some(user) = accounts.user(&principal) else {
        return;
    };
    assert!(
        accounts
            .memberships(user)
            .chain([user.uid, user.gid])
            .all(|id| id != u32::MAX)
    );
    assert!(
        user.uid != 0 || passwd.contains('0'),
        "it has fallen back to root"
    );
    assert!(principal == Principal::Id(user.uid) || principal == Principal::Name(user.name.into()));
}

/// Unpacks two archives, the second on top of the first, and checks that nothing else changes. An
/// empty block separates them in the input.
pub fn layers(input: &[u8]) {
    let blocks: Vec<_> = input.chunks(512).map(with_checksum).collect();
    if let Err(error) = unpack_archives(&blocks) {
        panic!("{error:#}");
    }
}

fn unpack_archives(blocks: &[Vec<u8>]) -> Result<()> {
    let scratch = std::env::temp_dir().join(id::random()?);
    let outside = scratch.join("outside");
    std::fs::create_dir_all(outside.join("dir"))?;
    std::fs::write(outside.join("file"), "untouched")?;

    let mut stack = Vec::new();
    let mut lower = LowerLayers::default();
    for archive_blocks in blocks.splitn(2, |block| block.iter().all(|byte| *byte == 0)) {
        let archive = archive_blocks.concat();
        let before = fingerprints(&stack, &outside)?;
        let target = scratch.join(stack.len().to_string());
        std::fs::create_dir(&target)?;
        let expected = Expected {
            blob_digest: None,
            diff_id: Digest::of(&archive),
            stacking: Stacking::InOrder,
        };
        let root = open_subdir(CWD, &target)?;
        let unpacked = unpack(Cursor::new(archive), &expected, root, &mut lower);

        assert_eq!(fingerprints(&stack, &outside)?, before);
        assert_eq!(disk::list(&scratch)?.len(), stack.len() + 2);
        if unpacked.is_err() {
            break;
        }

        lower.push(open_subdir(CWD, &target)?);
        stack.push(target);
        let _ = Merged::root(stack.iter().cloned())?.open_file(Path::new("etc/passwd"));
    }
    tree::remove(&scratch)
}

fn fingerprints(stack: &[PathBuf], outside: &Path) -> Result<Vec<u64>> {
    let dirs = stack.iter().map(PathBuf::as_path).chain([outside]);
    dirs.map(tree::fingerprint).collect()
}

/// Corrects the checksum of a tar header. Without that, nearly every mutated header would be
/// rejected at once.
fn with_checksum(block: &[u8]) -> Vec<u8> {
    if block.len() != 512 || !block[257..].starts_with(b"ustar") {
        return block.into();
    }
    let mut header = tar::Header::from_byte_slice(block).clone();
    header.set_cksum();
    header.as_bytes().into()
}
