//! Mounts by descriptor. A mount is made and configured while it is detached, and then attached to
//! a resolved handle.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags as Attr, MountPropagationFlags as Propagation,
    MoveMountFlags, OpenTreeFlags, UnmountFlags, fsconfig_create, fsconfig_set_flag,
    fsconfig_set_string, fsmount, fsopen, move_mount, open_tree, unmount,
};

use crate::sys::mount::Change;

/// The options of an OCI mount.
pub struct Options<'a> {
    set: Attr,
    clear: Attr,
    recursive_read_only: bool,
    asks_to_write: bool,
    /// Whether the files' owners are to be mapped into the pod's user namespace.
    pub idmap: bool,
    /// How mounts propagate to and from this one. The default is private.
    pub propagation: Propagation,
    /// The options that are passed on to the filesystem.
    pub data: Vec<&'a str>,
    label: Option<&'a str>,
}

impl<'a> Options<'a> {
    /// Parses the options of `mount`.
    pub fn of(mount: &'a oci_spec::runtime::Mount) -> Self {
        Self::parse(mount.options().iter().flatten().map(String::as_str))
    }

    /// Parses options such as `ro`. Of two that conflict the later wins, and unknown ones go to
    /// [`Self::data`].
    pub fn parse(words: impl IntoIterator<Item = &'a str>) -> Self {
        const FLAGS: [(&str, &str, Attr); 4] = [
            ("ro", "rw", Attr::MOUNT_ATTR_RDONLY),
            ("nosuid", "suid", Attr::MOUNT_ATTR_NOSUID),
            ("nodev", "dev", Attr::MOUNT_ATTR_NODEV),
            ("noexec", "exec", Attr::MOUNT_ATTR_NOEXEC),
        ];
        let mut options = Self {
            set: Attr::empty(),
            clear: Attr::empty(),
            recursive_read_only: false,
            asks_to_write: false,
            idmap: false,
            propagation: Propagation::PRIVATE,
            data: Vec::new(),
            label: None,
        };
        for word in words {
            if let Some(&(on, _, flag)) = FLAGS
                .iter()
                .find(|(on, off, _)| word == *on || word == *off)
            {
                options.set.set(flag, word == on);
                // Asking for a writable mount of what the host has read-only does not make it
                // writable.
                options.clear.set(flag, word != on && word != "rw");
                if on == "ro" {
                    options.asks_to_write = word == "rw";
                }
                continue;
            }
            match word {
                "bind" | "rbind" | "defaults" | "relatime" => {}
                "idmap" | "ridmap" => options.idmap = true,
                "rro" => options.recursive_read_only = true,
                "private" | "rprivate" => options.propagation = Propagation::PRIVATE,
                "slave" | "rslave" => options.propagation = Propagation::DOWNSTREAM,
                "shared" | "rshared" => options.propagation = Propagation::SHARED,
                _ => options.data.push(word),
            }
        }
        options
    }

    /// Sets the SELinux label. Only a new tmpfs or devpts takes one.
    pub fn labelled(self, label: Option<&'a str>) -> Self {
        Self { label, ..self }
    }

    /// If `forced` is set, makes a mount that asks for `rw` writable even if its source is not.
    pub fn writable_if(mut self, forced: bool) -> Self {
        self.clear
            .set(Attr::MOUNT_ATTR_RDONLY, forced && self.is_writable());
        self
    }

    /// Returns whether the options ask for `rw`.
    pub fn is_writable(&self) -> bool {
        self.asks_to_write && !self.recursive_read_only
    }

    /// Returns whether the options ask for `ro`.
    pub fn is_read_only(&self) -> bool {
        self.set.contains(Attr::MOUNT_ATTR_RDONLY)
    }

    /// Gives a detached copy these options.
    pub fn apply(&self, tree: impl AsFd) -> io::Result<()> {
        Change::propagation(self.propagation).apply_recursively(&tree)?;
        if self.recursive_read_only {
            Change::read_only().apply_recursively(&tree)?;
        }
        if !(self.set | self.clear).is_empty() {
            Change::flags(self.set, self.clear).apply(&tree)?;
        }
        Ok(())
    }

    /// Creates a detached filesystem with these options.
    pub fn create(&self, filesystem: &str) -> io::Result<OwnedFd> {
        let context = fsopen(filesystem, FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_set_string(&context, "source", filesystem)?;
        for word in &self.data {
            match word.split_once('=') {
                Some((key, value)) => fsconfig_set_string(&context, key, value)?,
                None => fsconfig_set_flag(&context, *word)?,
            }
        }
        if let Some(label) = self.label
            && matches!(filesystem, "tmpfs" | "devpts")
        {
            fsconfig_set_string(&context, "context", label)?;
        }
        fsconfig_create(&context)?;
        Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, self.set)?)
    }
}

const COPY: OpenTreeFlags = OpenTreeFlags::OPEN_TREE_CLONE
    .union(OpenTreeFlags::OPEN_TREE_CLOEXEC)
    .union(OpenTreeFlags::AT_EMPTY_PATH);

/// Returns a detached copy of the mounts at and below `source`. The copy shares propagation with
/// them until that is changed.
pub fn copy_tree(source: impl AsFd) -> io::Result<OwnedFd> {
    Ok(open_tree(source, "", COPY | OpenTreeFlags::AT_RECURSIVE)?)
}

/// Returns a detached, private copy of the mount at `path`, without the mounts below it.
pub fn copy_private(path: impl AsRef<Path>) -> io::Result<OwnedFd> {
    let copy = open_tree(rustix::fs::CWD, path.as_ref(), COPY)?;
    Change::propagation(Propagation::PRIVATE).apply(&copy)?;
    Ok(copy)
}

/// Mounts the detached `tree` on `target`.
pub fn attach(tree: impl AsFd, target: impl AsFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(move_mount(tree, "", target, "", flags)?)
}

/// Makes the attached mount `root` the root of this mount namespace, and drops every mount outside
/// it.
pub fn pivot_into(root: impl AsFd) -> io::Result<()> {
    rustix::process::fchdir(root)?;
    // This stacks the old root on the new one, which then needs no directory to park it in.
    rustix::process::pivot_root(".", ".")?;
    unmount(".", UnmountFlags::DETACH)?;
    Ok(rustix::process::chdir("/")?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_mount_that_asks_to_write_is_forced_to_be_writable() {
        let is_forced = |words: &str| {
            Options::parse(words.split(',')).writable_if(true).clear == Attr::MOUNT_ATTR_RDONLY
        };
        assert_eq!(
            ["rbind,rw", "rbind", "rw,ro", "rw,rro"].map(is_forced),
            [true, false, false, false]
        );
    }
}
