//! The files of a saved image, in a directory or in a tar archive. An archive is read where it is, never unpacked.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use linux::paths::{self, clean};

use crate::image::document::MAX_SIZE;
use crate::image::unpack::decompress;

pub enum Source {
    Directory(PathBuf),
    Archive {
        path: PathBuf,
        members: HashMap<PathBuf, Member>,
    },
}

pub enum Member {
    File {
        offset: u64,
        size: u64,
    },
    /// `docker save` links a layer that it has written already.
    Link(PathBuf),
}

impl Source {
    /// An archive that is compressed, or cannot be seeked in, is first copied to `scratch`.
    pub fn open(path: &Path, scratch: &Path) -> Result<Self> {
        if path.is_dir() {
            return Ok(Self::Directory(path.into()));
        }
        if let Some(members) = path.is_file().then(|| index(path).ok()).flatten() {
            return Ok(Self::Archive {
                path: path.into(),
                members,
            });
        }
        io::copy(
            &mut decompress(File::open(path)?, || Ok(()))?,
            &mut File::create_new(scratch)?,
        )?;
        Ok(Self::Archive {
            path: scratch.into(),
            members: index(scratch).map_err(|_| anyhow::anyhow!("it is no tar archive"))?,
        })
    }

    pub fn file(&self, name: &str) -> Result<impl Read + use<>> {
        let open = || -> Result<_> {
            let (path, members) = match self {
                Self::Directory(dir) => {
                    return Ok(File::open(paths::through_proc(&paths::resolve(
                        paths::open_dir(dir)?,
                        Path::new(name),
                    )?))?
                    .take(u64::MAX));
                }
                Self::Archive { path, members } => (path, members),
            };
            let member = match members.get(&clean(Path::new(name))) {
                Some(Member::Link(target)) => members.get(target),
                member => member,
            };
            let Some(&Member::File { offset, size }) = member else {
                return Err(io::Error::from(io::ErrorKind::NotFound).into());
            };
            let mut file = File::open(path)?;
            file.seek(SeekFrom::Start(offset))?;
            Ok(file.take(size))
        };
        open().with_context(|| format!("open {name}"))
    }

    pub fn document(&self, name: &str) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.file(name)?
            .take(MAX_SIZE + 1)
            .read_to_end(&mut bytes)
            .with_context(|| format!("read {name}"))?;
        ensure!(
            bytes.len() as u64 <= MAX_SIZE,
            "{name} is larger than {} MiB",
            MAX_SIZE >> 20
        );
        Ok(bytes)
    }
}

fn index(path: &Path) -> io::Result<HashMap<PathBuf, Member>> {
    let mut archive = tar::Archive::new(File::open(path)?);
    let member = |entry: io::Result<tar::Entry<'_, File>>| {
        let entry = entry?;
        let name = clean(&entry.path()?);
        let member = match entry.link_name()? {
            Some(target) if entry.header().entry_type().is_symlink() => {
                Member::Link(clean(&name.with_file_name("").join(target)))
            }
            Some(target) => Member::Link(clean(&target)),
            None => Member::File {
                offset: entry.raw_file_position(),
                size: entry.size(),
            },
        };
        Ok((name, member))
    };
    archive.entries_with_seek()?.map(member).collect()
}
