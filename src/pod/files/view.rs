//! An app's files as the app sees them, or saw them when it exited.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use linux::inode::Attributes;
use linux::paths::{open_subdir, through_proc};
use oci_spec::runtime::Spec;
use protocol::error::OrAbsent;
use protocol::{bail_with_code, bundle, oci};
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags, mkdirat, openat2};
use rustix::io::Errno;
use rustix::process::Pid;

use crate::flavour::Feature;
use crate::image::{Image, Merged, Node, Walk};
use crate::pod::App;
use crate::support::text;

/// A file, with the path that leads to it without any link.
pub struct Found {
    pub node: Node,
    pub path: PathBuf,
}

/// What the root of an [`AppView`] is made of.
enum Root {
    /// The root of the app's process, which has all of its mounts.
    Live,
    /// The image's layers, with this writable layer on top.
    Layers { upper: PathBuf, is_mounted: bool },
}

/// A directory or a file of the host that is mounted in the app.
struct Volume {
    /// The directory that holds the source. It is `None` if the source is gone, or behind a link.
    parent: Option<Merged>,
    /// The source's name in that directory.
    name: OsString,
    is_read_only: bool,
}

/// The tree of an app's files.
pub struct AppView {
    top: Merged,
    root: Root,
    /// The volumes by their resolved paths, unless the root has them already.
    volumes: BTreeMap<PathBuf, Volume>,
    first_ids: (u32, u32),
}

impl AppView {
    /// Opens the app's files.
    pub fn open(app: &App, image: &Image) -> Result<Self> {
        let first_ids = match app.pod.config.namespaces.users {
            Some(map) => (map.uids.host, map.gids.host),
            None => (0, 0),
        };
        let (top, root) = match live_root(app)? {
            Some(top) => (top, Root::Live),
            None => {
                let upper = app.bundle().join(bundle::UPPER);
                let mut dirs = image.layer_dirs();
                if upper.is_dir() {
                    dirs.push(upper.clone());
                }
                let is_mounted = app.is_running();
                (
                    Merged::root(dirs.into_iter())?,
                    Root::Layers { upper, is_mounted },
                )
            }
        };

        let mut view = Self {
            top,
            root,
            volumes: BTreeMap::new(),
            first_ids,
        };
        if !matches!(view.root, Root::Live) {
            view.add_volumes(app)?;
        }
        Ok(view)
    }

    /// Returns the host's user and group that stand for the app's root.
    pub fn first_ids(&self) -> (u32, u32) {
        self.first_ids
    }

    /// Adds the bind mounts of the app's spec.
    fn add_volumes(&mut self, app: &App) -> Result<()> {
        let spec: Spec = text::read_json(&app.bundle().join(bundle::CONFIG))?;
        for mount in oci::mounts(&spec) {
            let Some(source) = mount.source().as_ref().filter(|_| oci::is_bind(mount)) else {
                continue;
            };
            // What a pod shares is named through its supervisor's PID, which may be another's now.
            if source.starts_with("/proc") {
                continue;
            }
            let source = present_place(app, source)?;
            let parent = if source.symlink_metadata().is_ok() {
                open_parent(app, &source)?
            } else if app.status().started_at == 0 {
                // The source is yet to be made, such as from the image's own files.
                continue;
            } else {
                // The image's files below the mount point are not what the app saw.
                None
            };

            let mut options = mount.options().iter().flatten();
            let volume = Volume {
                parent,
                name: source.file_name().unwrap_or(".".as_ref()).into(),
                is_read_only: options.any(|option| option == "ro" || option == "rro"),
            };
            let (path, _) = self.walk(mount.destination())?;
            // The app may have left a link to its root in the mount point's place.
            if path.parent().is_some() {
                self.volumes.insert(path, volume);
            }
        }
        Ok(())
    }

    /// Returns what `path` leads to, following its links within the app.
    pub fn resolve(&self, path: &Path) -> io::Result<Option<Found>> {
        let (path, node) = self.walk(path)?;
        Ok(node.map(|node| Found { node, path }))
    }

    /// Returns the path that `path` leads to, or would if all of it existed, and what is there.
    fn walk(&self, path: &Path) -> io::Result<(PathBuf, Option<Node>)> {
        let mut current = PathBuf::new();
        // What is at each component of `current`.
        let mut nodes: Vec<Option<Node>> = Vec::new();
        let mut walk = Walk::new(path);
        while let Some(name) = walk.next_name(&mut current) {
            nodes.truncate(current.components().count());
            let child = match nodes.last() {
                None => self.child(&self.top, &current, &name)?,
                Some(Some(Node::Directory(dir))) => self.child(dir, &current, &name)?,
                Some(_) => None,
            };
            if let Some(Node::Leaf {
                parent,
                kind: FileType::Symlink,
            }) = &child
            {
                walk.follow(parent, &name)?;
                continue;
            }
            nodes.push(child);
            current.push(name);
        }

        nodes.truncate(current.components().count());
        let node = nodes
            .pop()
            .unwrap_or_else(|| Some(Node::Directory(self.top.clone())));
        Ok((current, node))
    }

    /// Looks up one name in the directory `dir`, whose resolved path is `path`.
    pub fn child(&self, dir: &Merged, path: &Path, name: &OsStr) -> io::Result<Option<Node>> {
        let path = path.join(name);
        let Some(volume) = self.volumes.get(&path) else {
            let child = dir.child(name)?;
            // An app that has never run lacks the directories that lead to its volumes.
            if child.is_none() && self.volumes.keys().any(|below| below.starts_with(&path)) {
                return Ok(Some(Node::Directory(Merged::root(std::iter::empty())?)));
            }
            return Ok(child);
        };
        let found = match &volume.parent {
            Some(parent) => parent.child(&volume.name)?,
            None => None,
        };
        match found {
            // A source that cannot be reached safely counts as a file that cannot be copied.
            None
            | Some(Node::Leaf {
                kind: FileType::Symlink,
                ..
            }) => Ok(Some(Node::Leaf {
                parent: open_subdir(CWD, "/")?.into(),
                kind: FileType::Unknown,
            })),
            found => Ok(found),
        }
    }

    /// Returns the name that a file has in the real directory that holds it. It differs from the
    /// last of `path` if the file itself is a volume.
    pub fn real_name<'a>(&'a self, path: &'a Path) -> &'a OsStr {
        match self.volumes.get(path) {
            Some(volume) => &volume.name,
            None => path.file_name().unwrap_or_default(),
        }
    }

    /// Returns the names of the volumes that are mounted directly in the directory `path`.
    pub fn volumes_in(&self, path: &Path) -> BTreeSet<OsString> {
        let mut names = BTreeSet::new();
        for volume in self.volumes.keys() {
            if let Ok(rest) = volume.strip_prefix(path) {
                names.extend(rest.iter().next().map(OsString::from));
            }
        }
        names
    }

    /// Opens the real directory in which to create `name` in the directory at the resolved `path`.
    /// Also returns whether its files have the host's IDs for the pod's, as all but volumes do.
    pub fn open_for_writing(&self, path: &Path, name: &OsStr) -> Result<(OwnedFd, bool)> {
        let Some(Found {
            node: Node::Directory(dir),
            ..
        }) = self.resolve(path)?
        else {
            bail_with_code!(NotFound, "/{} has gone", path.display());
        };
        let real_dir = || {
            dir.top()
                .context("the app has never run")?
                .try_clone()
                .context("open it")
        };
        let Root::Layers { upper, is_mounted } = &self.root else {
            return Ok((real_dir()?, true));
        };

        let target = path.join(name);
        if self
            .volumes
            .keys()
            .any(|volume| volume.starts_with(&target))
        {
            bail_with_code!(
                FailedPrecondition,
                "a volume is mounted there; copy into the volume itself"
            );
        }
        if let Some(volume) = path.ancestors().find_map(|above| self.volumes.get(above)) {
            if volume.is_read_only {
                bail_with_code!(FailedPrecondition, "it is in a read-only volume");
            }
            return Ok((real_dir()?, false));
        }
        if *is_mounted || !upper.is_dir() {
            bail_with_code!(
                FailedPrecondition,
                "only its volumes can be written, since it has not run yet or runs in a virtual machine"
            );
        }
        Ok((self.copy_up(upper, path)?, true))
    }

    /// Creates the directories of a resolved path in the writable layer, as overlayfs would.
    fn copy_up(&self, upper: &Path, path: &Path) -> Result<OwnedFd> {
        let mut real_dir = open_subdir(CWD, upper)?;
        let mut dir = self.top.clone();
        for name in path {
            let Some(Node::Directory(child)) = dir.child(name)? else {
                bail_with_code!(NotFound, "/{} has gone", path.display());
            };
            if open_subdir(&real_dir, name).or_absent()?.is_none() {
                let mut attributes = Attributes::of(child.top().context("it has no directory")?)?;
                attributes.uid = attributes.uid.saturating_add(self.first_ids.0);
                attributes.gid = attributes.gid.saturating_add(self.first_ids.1);
                mkdirat(&real_dir, name, Mode::RWXU)?;
                attributes.apply(open_subdir(&real_dir, name)?)?;
            }
            real_dir = open_subdir(&real_dir, name)?;
            dir = child;
        }
        Ok(real_dir)
    }
}

/// Returns where a mount's source is now. A part of a volume is mounted only while its pod runs.
fn present_place(app: &App, source: &Path) -> Result<PathBuf> {
    match app.pod.sub_path_at(source)? {
        Some(part) if !app.pod.is_ready() || !source.exists() => {
            Ok(Path::new(&part.volume).join(part.path))
        }
        _ => Ok(source.into()),
    }
}

/// Opens the directory that holds a volume's source, or returns `None` if the way there has a link.
/// An app may have put that there since the mount. Only the ways to the store and to kubelet's
/// directory for the pod are trusted.
fn open_parent(app: &App, source: &Path) -> Result<Option<Merged>> {
    let parent = source.parent().unwrap_or(source);
    let store = app.pod.dir.ancestors().nth(2);
    let kubelets = Path::new("pods").join(&app.pod.config.name.uid);
    let is_trusted = |dir: &&Path| Some(*dir) == store || dir.ends_with(&kubelets);
    let trusted = parent.ancestors().find(is_trusted).unwrap_or("/".as_ref());

    let rest = Path::new(".").join(parent.strip_prefix(trusted)?);
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let start = linux::paths::open_dir(trusted)?;
    match openat2(start, rest, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
        Ok(dir) => Ok(Some(Merged::of_open_layers(&[dir])?)),
        Err(Errno::LOOP) => Ok(None),
        Err(error) => Err(error).with_context(|| format!("open {}", parent.display())),
    }
}

/// Opens the root of the app's process, if it runs on this kernel.
fn live_root(app: &App) -> Result<Option<Merged>> {
    let pid = Pid::from_raw(app.status().pid);
    let Some(pid) = pid.filter(|_| app.is_running() && app.pod.flavour.has(Feature::HostKernel))
    else {
        return Ok(None);
    };
    let process = linux::paths::open_dir(format!("/proc/{pid}")).or_absent()?;
    // The PID was the app's when its directory was opened, if it is in the app's cgroup afterwards.
    let is_apps = || {
        Ok::<_, anyhow::Error>(
            app.cgroup()
                .members()?
                .iter()
                .any(|member| member.as_raw() == pid.as_raw_pid()),
        )
    };
    match process {
        Some(process) if is_apps()? => {
            let root = through_proc(&process).join("root/.");
            Ok(Some(
                Merged::root([root].into_iter()).context("open its root")?,
            ))
        }
        _ => Ok(None),
    }
}
