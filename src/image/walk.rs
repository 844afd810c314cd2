//! Resolving a path one name at a time, for callers that look each name up themselves.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};

use linux::paths::MAX_SYMLINKS;
use rustix::fs::readlinkat;
use rustix::io::Errno;

/// The steps that are left in resolving a path.
pub struct Walk {
    /// The steps in reverse order, so that the next one is at the end.
    steps: Vec<Step>,
    symlinks_followed: u32,
}

/// One component of a path: `/`, `..` or a name.
pub enum Step {
    Root,
    Up,
    Down(OsString),
}

impl Walk {
    /// Starts at the first component of `path`.
    pub fn new(path: &Path) -> Self {
        let mut walk = Self {
            steps: Vec::new(),
            symlinks_followed: 0,
        };
        walk.prepend(path);
        walk
    }

    /// Continues at the target of the symlink `name` in `dir`. Fails after too many links.
    pub fn follow(&mut self, dir: &OwnedFd, name: &OsStr) -> io::Result<()> {
        self.symlinks_followed += 1;
        if self.symlinks_followed > MAX_SYMLINKS {
            return Err(Errno::LOOP.into());
        }

        let target = OsString::from_vec(readlinkat(dir, name, Vec::new())?.into_bytes());
        self.prepend(Path::new(&target));
        Ok(())
    }

    fn prepend(&mut self, path: &Path) {
        for component in path.components().rev() {
            match component {
                Component::RootDir => self.steps.push(Step::Root),
                Component::ParentDir => self.steps.push(Step::Up),
                Component::Normal(name) => self.steps.push(Step::Down(name.into())),
                Component::CurDir | Component::Prefix(_) => {}
            }
        }
    }

    /// Returns the next name to look up in the directory `current`. Any `/` or `..` before that
    /// name is applied to `current` first.
    pub fn next_name(&mut self, current: &mut PathBuf) -> Option<OsString> {
        loop {
            match self.next_step()? {
                Step::Root => current.clear(),
                Step::Up => {
                    current.pop();
                }
                Step::Down(name) => return Some(name),
            }
        }
    }

    /// Removes and returns the next step.
    pub fn next_step(&mut self) -> Option<Step> {
        self.steps.pop()
    }

    /// Returns whether no steps are left.
    pub fn is_done(&self) -> bool {
        self.steps.is_empty()
    }
}
