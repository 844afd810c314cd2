//! Stands in for hard links to the files of lower layers. Those are read-only, so the file is
//! copied with its own attributes, and any further link to it leads to that copy.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use linux::inode;
use rustix::fs::{self, AtFlags};

use super::archive::MAX_UNPACKED;
use super::resolver::Resolver;

/// The copies that one layer has.
#[derive(Default)]
pub struct Copies {
    /// The resolved path of each copy, by the inode of its original.
    by_original: HashMap<u64, PathBuf>,
    /// The same, the other way round.
    by_path: BTreeMap<PathBuf, u64>,
    bytes: u64,
}

impl Copies {
    /// Gives the lower layers' file `source` the new name `path`, in `dir`.
    pub fn add(
        &mut self,
        resolver: &Resolver<'_>,
        source: (&OwnedFd, &OsStr),
        dir: &OwnedFd,
        path: &Path,
    ) -> Result<()> {
        let (source_dir, source_name) = source;
        let name = path.file_name().unwrap_or_default();
        let original = fs::statat(source_dir, source_name, AtFlags::SYMLINK_NOFOLLOW)?;

        if let Some(copy) = self.by_original.get(&original.st_ino) {
            let copy_dir = resolver.open_dir(copy.parent().unwrap_or(copy))?;
            let copy_name = copy.file_name().unwrap_or_default();
            return Ok(fs::linkat(
                copy_dir,
                copy_name,
                dir,
                name,
                AtFlags::empty(),
            )?);
        }

        self.bytes = self.bytes.saturating_add(original.st_size.try_into()?);
        ensure!(
            self.bytes <= MAX_UNPACKED,
            "the layer links to more than {} GiB in lower layers",
            MAX_UNPACKED >> 30
        );
        inode::copy_as(source_dir, source_name, dir, name)?;
        self.by_original.insert(original.st_ino, path.into());
        self.by_path.insert(path.into(), original.st_ino);
        Ok(())
    }

    /// Forgets the copies at and below `path`, which is being removed.
    pub fn forget_below(&mut self, path: &Path) {
        while let Some((copy, &original)) = self.by_path.range(path.to_owned()..).next()
            && copy.starts_with(path)
        {
            let copy = copy.clone();
            self.by_path.remove(&copy);
            self.by_original.remove(&original);
        }
    }
}
