//! Measures a tree that an app may be changing, perhaps in order to hide what it has written.
//!
//! A walk misses a file that moves from where the walk has yet to go to where it has been. But a
//! move changes the times of both directories. So the directories that have changed are listed
//! again, and then the whole tree is, and each inode counts once wherever it turns up. The effort
//! is bounded, since an app need never stand still.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result};
use linux::paths::open_subdir;
use nix::time::{ClockId, clock_gettime};
use protocol::error::OrAbsent;
use rustix::fs::{AtFlags, CWD, RawDir, SeekFrom, Stat, fstat, seek, statat};
use rustix::io::Errno;

use super::{Mounts, Usage, is_dir};

/// How many times the whole tree is walked while it keeps changing.
const MAX_PASSES: usize = 3;
/// How many times the changed directories are listed again after a pass.
const MAX_ROUNDS: usize = 512;
/// The rounds after a pass also end once they have listed this many names.
const MAX_NAMES_IN_ROUNDS: usize = 100_000;
/// How many changed directories are kept open for those rounds.
const MAX_CHANGED_DIRS: usize = 64;
/// How many levels of a walk are kept open. The walk returns to deeper ones through `..`.
const MAX_OPEN_LEVELS: usize = 64;
/// How many times a walk is tried if moves keep cutting off its way back.
const MAX_WALKS: usize = 16;
/// This is small, so that a name is looked up soon after it was listed.
const LISTING_BUFFER_SIZE: usize = 1024;

/// Seconds and nanoseconds, on the clock that gives files their times.
type Time = (i64, i64);

/// Returns the space that the directory `path` and everything below it take, even if files and
/// directories are being moved. Hard links count once.
pub fn measure(path: &Path) -> Result<Usage> {
    measure_dir(path).with_context(|| format!("measure {}", path.display()))
}

fn measure_dir(path: &Path) -> io::Result<Usage> {
    let mut measurement = Measurement::default();
    let Some(root) = open_subdir(CWD, path).or_absent()? else {
        return Ok(measurement.usage);
    };
    for _ in 0..MAX_PASSES {
        measurement.pass_began = now()?;
        measurement.finished.clear();
        measurement.changed.clear();
        measurement.walk_whole(&root)?;
        if measurement.changed.is_empty() {
            break;
        }
        measurement.list_changed_again()?;
    }
    Ok(measurement.usage)
}

#[derive(Default)]
struct Measurement {
    usage: Usage,
    /// The inodes that `usage` includes.
    counted: HashSet<u64>,
    names_listed: usize,
    pass_began: Time,
    /// The directories that this pass has walked to their ends.
    finished: HashSet<u64>,
    /// Some of the directories that have changed during this pass.
    changed: Vec<OwnedFd>,
    /// How many times a walk has not found its way back to a directory.
    losses: usize,
}

/// A directory that a walk is in or below.
struct Level {
    inode: u64,
    /// The subdirectories that are left, in a random order, which an app cannot plan for.
    subdirs: std::collections::hash_set::IntoIter<OsString>,
    losses_at_entry: usize,
}

/// The levels above the current one, each with its directory if that is kept open.
type Ancestors = Vec<(Level, Option<OwnedFd>)>;

impl Measurement {
    /// Walks `top` until a walk has kept its way. Each walk skips what the earlier ones finished.
    fn walk_whole(&mut self, top: &OwnedFd) -> io::Result<()> {
        for _ in 0..MAX_WALKS {
            let losses = self.losses;
            self.walk(top.try_clone()?)?;
            if self.losses == losses {
                break;
            }
        }
        Ok(())
    }

    fn walk(&mut self, mut dir: OwnedFd) -> io::Result<()> {
        let Some(mut level) = self.enter(&dir)? else {
            return Ok(());
        };
        let mut ancestors = Ancestors::new();
        loop {
            if let Some(name) = level.subdirs.next() {
                if let Some(subdir) = open_if_still_there(&dir, &name)?
                    && let Some(sublevel) = self.enter(&subdir)?
                {
                    let stays_open = ancestors.len() < MAX_OPEN_LEVELS;
                    ancestors.push((level, stays_open.then_some(dir)));
                    level = sublevel;
                    dir = subdir;
                }
                continue;
            }

            self.leave(&level, &dir)?;
            match self.go_up(&dir, &mut ancestors)? {
                Some(parent) => (level, dir) = parent,
                None => return Ok(()),
            }
        }
    }

    /// Counts a directory and the files in it. Returns `None` if this pass has finished it before.
    fn enter(&mut self, dir: &OwnedFd) -> io::Result<Option<Level>> {
        let stat = fstat(dir)?;
        if self.finished.contains(&stat.st_ino) {
            return Ok(None);
        }
        self.count(&stat);

        let mut subdirs = HashSet::new();
        self.count_files(dir, |_, name, _| {
            subdirs.insert(name.to_owned());
            Ok(())
        })?;
        Ok(Some(Level {
            inode: stat.st_ino,
            subdirs: subdirs.into_iter(),
            losses_at_entry: self.losses,
        }))
    }

    fn leave(&mut self, level: &Level, dir: &OwnedFd) -> io::Result<()> {
        if self.losses == level.losses_at_entry {
            self.finished.insert(level.inode);
        }
        if self.changed.len() < MAX_CHANGED_DIRS && has_changed_since(dir, self.pass_began)? {
            self.changed.push(dir.try_clone()?);
        }
        Ok(())
    }

    /// Returns the level above `dir`. If `dir` has been moved out of that, it returns the nearest
    /// level that is still open.
    fn go_up(
        &mut self,
        dir: &OwnedFd,
        ancestors: &mut Ancestors,
    ) -> io::Result<Option<(Level, OwnedFd)>> {
        let Some((level, open_dir)) = ancestors.pop() else {
            return Ok(None);
        };
        if let Some(parent) = open_dir {
            return Ok(Some((level, parent)));
        }
        if let Some(parent) = open_if_still_there(dir, OsStr::new(".."))?
            && fstat(&parent)?.st_ino == level.inode
        {
            return Ok(Some((level, parent)));
        }

        self.losses += 1;
        ancestors.truncate(MAX_OPEN_LEVELS);
        self.go_up(dir, ancestors)
    }

    /// Lists the changed directories over and over while they keep changing, and walks each new
    /// subdirectory the moment that it shows.
    fn list_changed_again(&mut self) -> io::Result<()> {
        let changed = std::mem::take(&mut self.changed);
        let last_name = self.names_listed + MAX_NAMES_IN_ROUNDS;
        for _ in 0..MAX_ROUNDS {
            let round_began = now()?;
            let mut is_changing = false;
            for dir in &changed {
                self.count_files(dir, |measurement, name, inode| {
                    if !measurement.counted.contains(&inode)
                        && let Some(subdir) = open_if_still_there(dir, name)?
                    {
                        measurement.walk_whole(&subdir)?;
                    }
                    Ok(())
                })?;
                is_changing |= has_changed_since(dir, round_began)?;
            }
            if !is_changing || self.names_listed > last_name {
                break;
            }
        }
        Ok(())
    }

    /// Counts the files in `dir`, and calls `on_subdir` with each subdirectory's name and inode.
    fn count_files(
        &mut self,
        dir: &OwnedFd,
        mut on_subdir: impl FnMut(&mut Self, &OsStr, u64) -> io::Result<()>,
    ) -> io::Result<()> {
        seek(dir, SeekFrom::Start(0))?;
        let mut buffer = [MaybeUninit::uninit(); LISTING_BUFFER_SIZE];
        let mut entries = RawDir::new(dir, &mut buffer);
        while let Some(entry) = entries.next() {
            // Listing fails with "not found" if the directory has been deleted.
            let Some(entry) = entry.or_absent()? else {
                break;
            };
            self.names_listed += 1;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name == "." || name == ".." {
                continue;
            }

            let kind = entry.file_type();
            if kind.is_dir() {
                on_subdir(self, name, entry.ino())?;
                continue;
            }
            // Some filesystems give no type, and then even a counted inode may be a directory.
            if kind != rustix::fs::FileType::Unknown && self.counted.contains(&entry.ino()) {
                continue;
            }
            match statat(dir, name, AtFlags::SYMLINK_NOFOLLOW).or_absent()? {
                Some(stat) if is_dir(&stat) => on_subdir(self, name, stat.st_ino)?,
                Some(stat) => self.count(&stat),
                None => {}
            }
        }
        Ok(())
    }

    fn count(&mut self, stat: &Stat) {
        if self.counted.insert(stat.st_ino) {
            self.usage.add_file(stat);
        }
    }
}

/// Opens the directory `name`. Returns `None` if that is gone, is now something else, or is a mount.
fn open_if_still_there(dir: &OwnedFd, name: &OsStr) -> io::Result<Option<OwnedFd>> {
    match super::open_subdir(dir, name, Mounts::Refuse) {
        Err(Errno::NOTDIR | Errno::LOOP | Errno::XDEV) => Ok(None),
        opened => opened.or_absent(),
    }
}

fn now() -> io::Result<Time> {
    let time = clock_gettime(ClockId::CLOCK_REALTIME_COARSE)?;
    Ok((time.tv_sec(), time.tv_nsec()))
}

/// Goes by the time of the last change of status, which an app cannot set.
fn has_changed_since(dir: &OwnedFd, time: Time) -> io::Result<bool> {
    let stat = fstat(dir)?;
    let nanoseconds = i64::try_from(stat.st_ctime_nsec).unwrap_or(0);
    Ok((stat.st_ctime, nanoseconds) >= time)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::PathBuf;
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    const SIZE: usize = 4 << 20;

    /// Writes `SIZE` bytes to `file`, and measures `root` many times while a thread keeps moving
    /// `place(step)` to `place(step + 1)`. Returns how many of 50 figures had the file exactly once.
    fn right_figures(root: &Path, file: &Path, place: impl Fn(usize) -> PathBuf + Sync) -> usize {
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, vec![1; SIZE]).unwrap();
        let at_rest = measure(root).unwrap().bytes;
        assert!(at_rest >= SIZE as u64);

        let is_done = AtomicBool::new(false);
        let figures: Vec<_> = std::thread::scope(|scope| {
            scope.spawn(|| {
                for step in (0..).take_while(|_| !is_done.load(Relaxed)) {
                    fs::rename(place(step), place(step + 1)).unwrap();
                }
            });
            let figures = (0..50).map(|_| measure(root)).collect();
            is_done.store(true, Relaxed);
            figures
        });
        let bytes = figures.into_iter().map(|figure| figure.unwrap().bytes);
        bytes
            .filter(|bytes| bytes.abs_diff(at_rest) < SIZE as u64 / 2)
            .count()
    }

    /// A measurement is a race, so the tests allow for a rare miss.
    const NEARLY_ALL: usize = 45;

    #[test]
    fn a_directory_or_a_file_that_keeps_changing_its_name_is_counted_once() {
        for file in ["0/file", "0"] {
            let scratch = tempfile::tempdir().unwrap();
            let root = scratch.path();
            let right = right_figures(root, &root.join(file), |step| root.join(step.to_string()));
            assert!(right >= NEARLY_ALL, "{right} for {file}");
        }
    }

    #[test]
    fn a_directory_that_keeps_changing_its_parent_is_counted_once_at_any_depth() {
        for depth in [0, 2 * MAX_OPEN_LEVELS] {
            let scratch = tempfile::tempdir().unwrap();
            let deep = scratch.path().join("d/".repeat(depth));
            let place = |step: usize| deep.join(format!("{}/moved", step % 8));
            for parent in 0..8 {
                fs::create_dir_all(deep.join(parent.to_string())).unwrap();
            }
            let right = right_figures(scratch.path(), &place(0).join("a/b/file"), place);
            assert!(right >= NEARLY_ALL, "{right} at the depth {depth}");
        }
    }

    #[test]
    fn a_deep_directory_that_keeps_moving_does_not_hide_its_neighbours() {
        let scratch = tempfile::tempdir().unwrap();
        let deep = scratch.path().join("d/".repeat(2 * MAX_OPEN_LEVELS));
        let place = |step: usize| deep.join(format!("{}/decoy", step % 2));
        fs::create_dir_all(place(0).join("d/".repeat(20))).unwrap();
        fs::create_dir(deep.join("1")).unwrap();
        let right = right_figures(scratch.path(), &deep.join("still/file"), place);
        assert!(right >= NEARLY_ALL, "{right}");
    }
}
