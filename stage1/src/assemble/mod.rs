//! Builds an app's root and takes hold of its volumes. It runs on the host, in a forked helper, because any path in
//! it may hang; it leaves that helper in a mount namespace of its own.

pub mod handover;
mod overlay;
mod seed;
mod stage;
mod volume;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use linux::cgroup::devices::allows_everything;
use linux::mounts::{self, Options};
use linux::paths;
use linux::users::UserNamespace;
use oci_spec::runtime::{LinuxNamespaceType, Mount, Spec};
pub use overlay::MAX_LAYERS;
use protocol::error::{Code, ContextWithCode};
use protocol::{App, bundle, oci, source};
pub use stage::{HANDOVER, SHARE, Stage};

use self::overlay::Overlays;

pub struct Tree {
    /// Attached, with nothing mounted in it yet.
    pub root: OwnedFd,
    /// For each of the spec's mounts, the detached tree that goes there, if it is a volume.
    pub volumes: Vec<Option<OwnedFd>>,
}

impl Tree {
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.volumes
            .iter()
            .flatten()
            .chain([&self.root])
            .map(AsFd::as_fd)
    }
}

/// Whether device nodes in an app's root can be opened.
#[derive(Clone, Copy, PartialEq)]
pub enum RootDevices {
    /// The app's cgroup decides which ones.
    Allowed,
    /// For a root that is served to a guest. The file server has no such cgroup.
    Denied,
}

/// `step` is told of each thing that might hang, beforehand.
pub fn assemble(
    app: &App,
    spec: &Spec,
    stage: &Stage,
    users: Option<&UserNamespace>,
    devices: RootDevices,
    step: impl Fn(&str),
) -> Result<Tree> {
    let mounts = spec.mounts().as_deref().unwrap_or_default();
    let source_of = |mount: &Mount| {
        app.sources
            .get(mount.source().as_deref()?.to_str()?)?
            .kind
            .as_ref()
    };

    // These come from the host's own namespace, or nothing mounted in them could propagate back to it.
    let mut volumes = Vec::new();
    for mount in mounts {
        let path = mount
            .source()
            .as_deref()
            .filter(|_| volume::is_bind(mount) && source_of(mount).is_none());
        let options = Options::of(mount).writable_if(app.remounts_volumes);
        volumes.push(
            path.map(|path| volume::open(path, &options, users, &step))
                .transpose()?,
        );
    }

    step("assemble the root filesystem");
    let descriptors = paths::open_dir("/proc/self/fd").context("open /proc/self/fd")?;
    let given_root = app.has_root.then(|| {
        paths::open_dir(Path::new(&app.bundle).join(bundle::ROOTFS)).and_then(mounts::copy_tree)
    });
    let given_root = given_root.transpose().context("open the root filesystem")?;
    let site = stage.enter(app, users)?;
    let overlays = Overlays::new(&site, descriptors, oci::mount_label(spec), users)?;

    let mut fill = |open: &dyn Fn(&source::Kind, &Mount) -> Result<Option<OwnedFd>>| -> Result<()> {
        for (mount, volume) in mounts.iter().zip(&mut volumes) {
            let action = || format!("prepare the volume for {}", mount.destination().display());
            let Some(source) = source_of(mount) else {
                continue;
            };
            if let Some(tree) = open(source, mount).with_context(action)? {
                Options::of(mount).apply(&tree).with_context(action)?;
                *volume = Some(tree);
            }
        }
        Ok(())
    };
    fill(&|source, _| match source {
        source::Kind::PodShm(_) => Ok(Some(mounts::copy_private(stage::SHM)?)),
        source::Kind::Image(volume) => {
            let image = overlays.mount_read_only(&volume.layers)?;
            let part = paths::resolve(&image, Path::new(&volume.sub_path))
                .context_with_code(Code::InvalidArgument, || {
                    format!("find {} in the image", volume.sub_path)
                })?;
            Ok(Some(mounts::copy_tree(part)?))
        }
        source::Kind::SeededDirectory(_) => Ok(None),
    })?;
    let root = match given_root {
        Some(root) => mounts::attach(&root, paths::open_dir(stage::ROOT)?)
            .map(|()| root)
            .map_err(Into::into),
        None => overlays.mount_writable(&app.layers, devices),
    };
    let root = root.context("mount the root filesystem")?;
    fill(&|source, mount| match source {
        source::Kind::SeededDirectory(name) => {
            seed::directory(&site.bundle, name, &root, mount.destination(), users).map(Some)
        }
        _ => Ok(None),
    })?;

    // The app's process is visible to others from its birth, unless it has a PID namespace to itself.
    if !oci::makes(spec, LinuxNamespaceType::Pid) {
        site.hide_store()?;
    }
    Ok(Tree { root, volumes })
}

pub fn may_use_any_device(spec: &Spec) -> bool {
    oci::device_rules(spec).iter().any(allows_everything)
}
