//! What must hold for whatever an image contains.

use std::path::Path;

use super::unpack::{Stacking, unpack};
use super::view::Merged;
use super::{Accounts, Digest, Principal, Reference};
use crate::support::{disk, id, tree};

/// A name that we accept reads the same once completed, and can bend no URL.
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

/// `user:group`, the passwd file and the group file, with NULs between them.
pub fn accounts(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let [asked, passwd, group] = text.splitn(3, '\0').collect::<Vec<_>>()[..] else {
        return;
    };
    let (accounts, Ok((Some(principal), _))) =
        (Accounts::parse(passwd, group), Principal::parse_pair(asked))
    else {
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
    assert!(
        principal == Principal::Id(user.uid) || principal == Principal::Name(user.name.clone())
    );
}

/// Two archives, parted by an empty block. The second goes on top of the first, and nothing else may change.
pub fn layers(input: &[u8]) {
    let blocks: Vec<_> = input.chunks(512).map(with_checksum).collect();
    let run = || -> anyhow::Result<()> {
        let scratch = std::env::temp_dir().join(id::random()?);
        let (outside, mut stack) = (scratch.join("outside"), Vec::new());
        std::fs::create_dir_all(outside.join("dir"))?;
        std::fs::write(outside.join("file"), "untouched")?;
        for archive in blocks
            .splitn(2, |block| block.iter().all(|byte| *byte == 0))
            .map(<[_]>::concat)
        {
            let state = || {
                stack
                    .iter()
                    .chain([&outside])
                    .map(|dir| tree::fingerprint(dir))
                    .collect::<Result<Vec<_>, _>>()
            };
            let (before, target) = (state()?, scratch.join(stack.len().to_string()));
            let lower = || Ok(Merged::root(stack.iter().cloned())?);
            let unpacked = unpack(
                archive.as_slice(),
                None,
                &Digest::of(&archive),
                &target,
                Stacking::InOrder,
                lower,
            );
            assert_eq!(
                (state()?, disk::list(&scratch)?.len()),
                (before, stack.len() + 2)
            );
            if unpacked.is_err() {
                break;
            }
            stack.push(target);
            let _ = Merged::root(stack.iter().cloned())?.open_file(Path::new("etc/passwd"));
        }
        tree::remove(&scratch)
    };
    run().unwrap_or_else(|error| panic!("{error:#}"));
}

/// Or hardly any change to a header would get past it.
fn with_checksum(block: &[u8]) -> Vec<u8> {
    if block.len() != 512 || !block[257..].starts_with(b"ustar") {
        return block.into();
    }
    let mut header = tar::Header::from_byte_slice(block).clone();
    header.set_cksum();
    header.as_bytes().into()
}
