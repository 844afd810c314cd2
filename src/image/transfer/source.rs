//! Reads the files of a saved image, from a directory or a tar archive.
//!
//! An archive is read in place, and never unpacked.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use linux::paths::{self, clean};

use crate::image::document::MAX_SIZE;
use crate::image::unpack::decompress;

/// Where the files of a saved image are.
pub enum Source {
    Directory(PathBuf),
    Archive {
        path: PathBuf,
        members: HashMap<PathBuf, Member>,
    },
}

/// Where to find the content of one name in an archive.
pub enum Member {
    File {
        offset: u64,
        size: u64,
    },
    /// Another member has the content. `docker save` links to a layer that it has written already.
    Link(PathBuf),
}

impl Source {
    /// Opens a directory or an archive. An archive that is compressed or not seekable is first
    /// copied to the new file `scratch`.
    pub fn open(path: &Path, scratch: &Path) -> Result<Self> {
        if path.is_dir() {
            return Ok(Self::Directory(path.into()));
        }
        if path.is_file()
            && let Ok(members) = list_members(path)
        {
            return Ok(Self::Archive {
                path: path.into(),
                members,
            });
        }

        io::copy(
            &mut decompress(File::open(path)?)?,
            &mut File::create_new(scratch)?,
        )?;
        let Ok(members) = list_members(scratch) else {
            bail!("it is no tar archive");
        };
        Ok(Self::Archive {
            path: scratch.into(),
            members,
        })
    }

    /// Opens one file of the saved image.
    pub fn file(&self, name: &str) -> Result<io::Take<File>> {
        let opened = match self {
            Self::Directory(dir) => open_in_directory(dir, name),
            Self::Archive { path, members } => open_in_archive(path, members, name),
        };
        opened.with_context(|| format!("open {name}"))
    }

    /// Reads a whole file, which must be within the size limit for documents.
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

fn open_in_directory(dir: &Path, name: &str) -> Result<io::Take<File>> {
    let dir = paths::open_dir(dir)?;
    let resolved = paths::resolve(dir, Path::new(name))?;
    let file = File::open(paths::through_proc(&resolved))?;
    let size = file.metadata()?.len();
    Ok(file.take(size))
}

fn open_in_archive(
    archive: &Path,
    members: &HashMap<PathBuf, Member>,
    name: &str,
) -> Result<io::Take<File>> {
    let member = match members.get(&clean(Path::new(name))) {
        Some(Member::Link(target)) => members.get(target),
        member => member,
    };
    let Some(&Member::File { offset, size }) = member else {
        return Err(io::Error::from(io::ErrorKind::NotFound).into());
    };

    let mut file = File::open(archive)?;
    file.seek(SeekFrom::Start(offset))?;
    Ok(file.take(size))
}

fn list_members(path: &Path) -> io::Result<HashMap<PathBuf, Member>> {
    let mut archive = tar::Archive::new(File::open(path)?);
    let mut members = HashMap::new();
    for entry in archive.entries_with_seek()? {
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
        members.insert(name, member);
    }
    Ok(members)
}
