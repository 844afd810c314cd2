//! Copies files out of an app and into it, whether it runs or not, and with no help from its image.
//!
//! The kernel is never asked to follow one of the app's links. `view` follows them a name at a time
//! with the app's root as the root, and `copy` copies any further link as a link.

mod copy;
mod view;

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result};
use linux::paths::open_subdir;
use protocol::bail_with_code;
use rustix::fs::CWD;
use tokio_util::sync::CancellationToken;

pub use self::copy::Copied;
use self::copy::{Copier, Owner};
use self::view::AppView;
use super::{App, AppLifecycle};
use crate::image::{Merged, Node};

impl AppLifecycle {
    /// Copies the app's file or directory `path` to `host_path`, or into it if that is a directory.
    /// It blocks.
    pub fn copy_from_app(
        &self,
        app: &App,
        path: &Path,
        host_path: &Path,
        cancel: &CancellationToken,
    ) -> Result<Copied> {
        let action = || format!("copy {} from {app}", path.display());
        self.copy_out(app, path, host_path, cancel)
            .with_context(action)
    }

    /// Copies the host's file or directory to the app's `path`, or into it if that is a directory.
    /// The copies belong to the app's user. It blocks.
    pub fn copy_to_app(
        &self,
        app: &App,
        host_path: &Path,
        path: &Path,
        cancel: &CancellationToken,
    ) -> Result<Copied> {
        let action = || format!("copy to {} in {app}", path.display());
        self.copy_in(app, host_path, path, cancel)
            .with_context(action)
    }

    fn copy_out(
        &self,
        app: &App,
        path: &Path,
        host_path: &Path,
        cancel: &CancellationToken,
    ) -> Result<Copied> {
        let view = AppView::open(app, &*self.image_of(app)?)?;
        let Some(source) = view.resolve(path)? else {
            bail_with_code!(NotFound, "there is no such file");
        };

        // The copy takes the destination's place, which must not happen to `/dev/stdout`.
        let is_special = host_path
            .symlink_metadata()
            .is_ok_and(|found| !found.is_file());
        if is_special && !host_path.is_dir() {
            bail_with_code!(
                InvalidArgument,
                "{} is a link, a device or a pipe",
                host_path.display()
            );
        }
        let (parent, name) = match (host_path.is_dir(), path.file_name()) {
            (true, Some(name)) => (host_path, name),
            (true, None) => (host_path, OsStr::new(".")),
            (false, _) => {
                check_new_name(host_path, &source.node)?;
                split(host_path)?
            }
        };
        let parent = open_host_dir(parent)?;
        Copier::new(None, Some(&view), cancel).run(source, &parent, name)
    }

    fn copy_in(
        &self,
        app: &App,
        host_path: &Path,
        path: &Path,
        cancel: &CancellationToken,
    ) -> Result<Copied> {
        let (_, source_name) = split(host_path)?;
        let real_path = host_path
            .canonicalize()
            .with_context(|| format!("find {}", host_path.display()))?;
        let (source_dir, real_name) = split(&real_path)?;
        let node = Merged::root([source_dir.into()].into_iter())?
            .child(real_name)?
            .with_context(|| format!("{} has gone", host_path.display()))?;

        let view = AppView::open(app, &*self.image_of(app)?)?;
        let (parent, name) = match view.resolve(path)? {
            Some(found) if matches!(found.node, Node::Directory(_)) => {
                (found.path, source_name.into())
            }
            // The path may be a link, which is written through, as by cp.
            Some(found) => {
                let (parent, name) = split(&found.path)?;
                (parent.to_owned(), name.to_owned())
            }
            None => {
                check_new_name(path, &node)?;
                let (parent, name) = split(path)?;
                match view.resolve(parent)? {
                    Some(found) if matches!(found.node, Node::Directory(_)) => {
                        (found.path, name.into())
                    }
                    _ => bail_with_code!(NotFound, "there is no directory {}", parent.display()),
                }
            }
        };

        let (uid_shift, gid_shift) = view.first_ids();
        let owner = Owner {
            uid: app.identity.uid.saturating_add(uid_shift),
            gid: app.identity.gid.saturating_add(gid_shift),
        };
        let (dir, is_shifted) = view.open_for_writing(&parent, &name)?;
        let unshifted = Owner {
            uid: app.identity.uid,
            gid: app.identity.gid,
        };
        let source = view::Found {
            node,
            path: real_path.clone(),
        };
        Copier::new(
            Some(if is_shifted { owner } else { unshifted }),
            None,
            cancel,
        )
        .run(source, &dir, &name)
    }
}

/// Refuses to create a file where a final slash asks for a directory.
fn check_new_name(destination: &Path, source: &Node) -> Result<()> {
    let has_slash = destination.as_os_str().as_encoded_bytes().ends_with(b"/");
    if has_slash && !matches!(source, Node::Directory(_)) {
        bail_with_code!(NotFound, "there is no directory {}", destination.display());
    }
    Ok(())
}

fn split(path: &Path) -> Result<(&Path, &OsStr)> {
    match path.parent().zip(path.file_name()) {
        Some(parts) => Ok(parts),
        None => bail_with_code!(InvalidArgument, "{} does not end in a name", path.display()),
    }
}

fn open_host_dir(path: &Path) -> Result<OwnedFd> {
    open_subdir(CWD, path.join(".")).with_context(|| format!("open {}", path.display()))
}
