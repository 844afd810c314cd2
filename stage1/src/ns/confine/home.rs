//! Finds a user's home directory in the `/etc/passwd` that the app has now. A volume may have
//! replaced the image's file, and an entry point may have added its own user to it.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::fd::OwnedFd;
use std::path::Path;

use linux::paths;
use rustix::fs::OFlags;

/// The app controls the file's size, so only this much of it, and of each line, is read.
const MAX_FILE: u64 = 8 << 20;
const MAX_LINE: u64 = 64 << 10;

/// Returns the environment entry `HOME=...`. The home of a user with no account is `/`.
pub fn variable(root: &OwnedFd, uid: u32) -> Vec<u8> {
    let home = open_passwd(root).and_then(|file| find(file, uid));
    [b"HOME=", home.as_deref().unwrap_or(b"/")].concat()
}

fn open_passwd(root: &OwnedFd) -> Option<File> {
    // NONBLOCK keeps a FIFO at that path from blocking the process.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = File::from(paths::open_inside(root, Path::new("/etc/passwd"), flags).ok()?);
    if file.metadata().ok()?.is_file() {
        Some(file)
    } else {
        None
    }
}

fn find(passwd: impl Read, uid: u32) -> Option<Vec<u8>> {
    let mut passwd = BufReader::new(passwd.take(MAX_FILE));
    let mut line = Vec::new();
    loop {
        line.clear();
        let mut limited = passwd.by_ref().take(MAX_LINE);
        if limited.read_until(b'\n', &mut line).ok()? == 0 {
            return None;
        }

        // The fields are name:password:UID:GID:comment:home:shell.
        let fields: Vec<_> = line.trim_ascii().splitn(7, |byte| *byte == b':').collect();
        let id = |index: usize| str::from_utf8(fields.get(index)?).ok()?.parse::<u32>().ok();
        // As the C library does, this skips comments and lines that lack either ID.
        if id(2) == Some(uid) && id(3).is_some() && !fields[0].starts_with(b"#") {
            let home = fields.get(5).copied().unwrap_or_default();
            if home.contains(&0) {
                return None;
            }
            return Some(home.to_vec());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_account_with_the_id_counts() {
        let passwd = "#old:x:7:7::/old:\nbad:x:seven:7::/bad:\n  a:x:7:7::/a\r\n\
                      b:x:7:7::/b:/bin/sh\nshort:x:8";
        let home = |uid| find(passwd.as_bytes(), uid).map(|home| String::from_utf8(home).unwrap());
        assert_eq!([7, 8, 9].map(home), [Some("/a".into()), None, None]);
    }
}
