//! Reads and sets a file's attributes, and copies a file with them. No link is ever followed.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use rustix::fs::{
    self, AtFlags, FileType, Gid, Mode, OFlags, Stat, Timespec, Timestamps, Uid, XattrFlags,
};
use rustix::io::Errno;

/// A file's owner, mode, time and extended attributes.
#[derive(Clone)]
pub struct Attributes {
    /// The permission, set-ID and sticky bits, without the file's type.
    pub mode: u32,
    /// The user that owns the file.
    pub uid: u32,
    /// The group that owns the file.
    pub gid: u32,
    /// The time of the last modification.
    pub modified: Timespec,
    /// The name and value of each extended attribute.
    pub extended: Vec<(Vec<u8>, Vec<u8>)>,
}

/// Returns whether an extended attribute is the file's own, rather than an instruction to overlayfs
/// or a label of this host.
pub fn belongs_to_file(name: &[u8]) -> bool {
    ![&b"trusted."[..], b"user.overlay.", b"security.selinux"]
        .iter()
        .any(|prefix| name.starts_with(prefix))
}

impl Attributes {
    /// Reads the attributes of an open file or directory.
    pub fn of(fd: impl AsFd) -> io::Result<Self> {
        let mut attributes = Self::from_stat(&fs::fstat(&fd)?);
        let mut names = match fs::flistxattr_query(&fd) {
            Ok(0) | Err(Errno::NOTSUP) => return Ok(attributes),
            size => vec![0; size?],
        };
        let length = fs::flistxattr(&fd, names.as_mut_slice())?;
        names.truncate(length);

        for name in names
            .split(|byte| *byte == 0)
            .filter(|name| !name.is_empty() && belongs_to_file(name))
        {
            let mut value = vec![0; fs::fgetxattr_query(&fd, name)?];
            let length = fs::fgetxattr(&fd, name, value.as_mut_slice())?;
            value.truncate(length);
            attributes.extended.push((name.to_vec(), value));
        }
        Ok(attributes)
    }

    #[allow(
        clippy::useless_conversion,
        reason = "the widths of these fields differ between architectures"
    )]
    fn from_stat(stat: &Stat) -> Self {
        let modified = Timespec {
            tv_sec: stat.st_mtime.into(),
            tv_nsec: stat.st_mtime_nsec.try_into().unwrap_or(0),
        };
        Self {
            mode: stat.st_mode & 0o7777,
            uid: stat.st_uid,
            gid: stat.st_gid,
            modified,
            extended: Vec::new(),
        }
    }

    /// Sets these on an open file, skipping extended attributes that its filesystem cannot hold.
    pub fn apply(&self, fd: impl AsFd) -> io::Result<()> {
        self.apply_and_list_unsupported(fd)?;
        Ok(())
    }

    /// Sets these on an open file. Returns the names of the extended attributes that its filesystem
    /// cannot hold, such as `system.nfs4_acl`.
    ///
    /// The owner is set first, because changing it clears the set-ID bits and file capabilities.
    /// The mode is set after the extended attributes, because an ACL changes it.
    pub fn apply_and_list_unsupported(&self, fd: impl AsFd) -> io::Result<Vec<&[u8]>> {
        fs::fchown(
            &fd,
            Some(Uid::from_raw(self.uid)),
            Some(Gid::from_raw(self.gid)),
        )?;
        let mut unsupported = Vec::new();
        for (name, value) in &self.extended {
            match fs::fsetxattr(&fd, name.as_slice(), value, XattrFlags::empty()) {
                Err(Errno::NOTSUP) => unsupported.push(name.as_slice()),
                result => result?,
            }
        }
        fs::fchmod(&fd, Mode::from_raw_mode(self.mode))?;
        fs::futimens(&fd, &self.times())?;
        Ok(unsupported)
    }

    /// Sets the owner, mode and time of a symlink, FIFO or device, which cannot be opened. Nobody
    /// else may be writing to `dir`.
    pub fn apply_at(&self, dir: impl AsFd, name: &OsStr, kind: FileType) -> io::Result<()> {
        let uid = Uid::from_raw(self.uid);
        let gid = Gid::from_raw(self.gid);
        fs::chownat(&dir, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
        if !kind.is_symlink() {
            fs::chmodat(&dir, name, Mode::from_raw_mode(self.mode), AtFlags::empty())?;
        }
        Ok(fs::utimensat(
            &dir,
            name,
            &self.times(),
            AtFlags::SYMLINK_NOFOLLOW,
        )?)
    }

    /// Returns the modification time as both the access and the modification time.
    pub fn times(&self) -> Timestamps {
        Timestamps {
            last_access: self.modified,
            last_modification: self.modified,
        }
    }
}

/// Creates a file with mode 0600, open for writing. Fails if `name` exists.
pub fn create_file(dir: impl AsFd, name: &OsStr) -> rustix::io::Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    fs::openat(dir, name, flags, Mode::from_raw_mode(0o600)).map(File::from)
}

/// Opens `name` for reading. The caller has found it to be a regular file.
pub fn open_file(dir: impl AsFd, name: &OsStr) -> rustix::io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    fs::openat(dir, name, flags, Mode::empty()).map(File::from)
}

/// Copies `name`, which is anything but a directory, from one directory to another.
pub fn copy(from: impl AsFd, to: impl AsFd, name: &OsStr) -> io::Result<()> {
    copy_as(from, name, to, name)
}

/// Does the same, and gives the copy the name `new_name`.
pub fn copy_as(from: impl AsFd, name: &OsStr, to: impl AsFd, new_name: &OsStr) -> io::Result<()> {
    let stat = fs::statat(&from, name, AtFlags::SYMLINK_NOFOLLOW)?;
    let kind = FileType::from_raw_mode(stat.st_mode);
    match kind {
        FileType::RegularFile => {
            let mut original = open_file(&from, name)?;
            let mut copy = create_file(&to, new_name)?;
            io::copy(&mut original, &mut copy)?;
            return Attributes::of(&original)?.apply(&copy);
        }
        FileType::Symlink => {
            fs::symlinkat(fs::readlinkat(&from, name, Vec::new())?, &to, new_name)?
        }
        _ => fs::mknodat(&to, new_name, kind, Mode::empty(), stat.st_rdev)?,
    }
    Attributes::from_stat(&stat).apply_at(&to, new_name, kind)
}

/// Returns the names in a directory that is open for reading, without `.` and `..`.
pub fn list(dir: impl AsFd) -> io::Result<Vec<std::ffi::OsString>> {
    use std::os::unix::ffi::OsStrExt;

    let mut names = Vec::new();
    for entry in fs::Dir::read_from(dir)? {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        if name != "." && name != ".." {
            names.push(name.to_owned());
        }
    }
    Ok(names)
}
