//! What the guest sees of the host: a bundle for each app, with its root and volumes mounted in it.
//!
//! The directories that lead to those mounts are read-only for the file server, so the guest can never change a path
//! that we mount on. What an app may only read is mounted read-only here, whatever the guest does.

use std::fs;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use linux::mounts::{self, Options};
use linux::paths::{self, Kind};
use linux::sys::mount::Change;
use linux::sys::process::{self, Spawn};
use linux::{inode, mount_table};
use nix::unistd::Pid;
use oci_spec::runtime::{LinuxResources, Mount, Root, Spec};
use protocol::error::{OrAbsent, warn};
use protocol::{App, bundle, oci, source};
use rustix::fs::{AtFlags, symlinkat, unlinkat};

use crate::assemble::{self, RootDevices, Stage, Tree, assemble, may_use_any_device};
use crate::kvm::guest::{SHARE, modprobe};
use crate::ns::confine::report::Reporter;

pub struct Share {
    stage: Stage,
    top: OwnedFd,
    modules: Option<PathBuf>,
}

impl Share {
    /// And the file server's view of it, which is detached.
    pub fn create(pod_dir: &Path, modules: Option<PathBuf>) -> Result<(Self, OwnedFd)> {
        let stage = Stage::create(pod_dir, None, None)?;
        let (top, view) = stage.create_share().context("create the guest's share")?;
        Ok((
            Self {
                stage,
                top,
                modules,
            },
            view,
        ))
    }

    /// Forks a helper that adds the app's bundle, and exits.
    pub fn add(&self, app: &App, reporter: &Reporter) -> Result<Pid> {
        let helper = process::spawn(Spawn::default(), |forked| {
            let add = || {
                forked.close_descriptors_except(&[self.stage.as_fd(), reporter.as_fd()])?;
                let (spec, host_mounts) = (oci::load(app)?, mount_table::read()?);
                let tree = assemble(app, &spec, &self.stage, None, RootDevices::Denied, |step| {
                    reporter.step(step)
                })?;
                publish(app, spec, tree, self.modules.as_deref(), &host_mounts)
                    .context("share the app's files with the guest")
            };
            match add() {
                Ok(()) => reporter.pid(nix::unistd::getpid()),
                Err(error) => reporter.failure(&error),
            }
            0
        });
        helper.context("fork a helper")
    }

    /// Removing a mount point from outside its namespace detaches the mounts on it, in every namespace.
    pub fn remove(&self, app_id: &str) {
        let removed = unlinkat(&self.top, app_id, AtFlags::REMOVEDIR).or_absent();
        removed
            .map(drop)
            .context("take an app's files from the guest")
            .unwrap_or_else(|error| warn(&error));
    }
}

/// The app as the guest is to start it.
pub fn for_guest(mut app: App) -> App {
    app.sources
        .retain(|_, source| matches!(source.kind, Some(source::Kind::PodShm(_))));
    App {
        bundle: format!("{SHARE}/{}", app.id),
        layer_store: SHARE.into(),
        layers: Vec::new(),
        has_root: true,
        log: None,
        ..app
    }
}

/// The numbers of the host's processors and memory nodes mean nothing in the guest.
pub fn translate_limits(resources: &mut LinuxResources) {
    if let Some(cpu) = resources.cpu_mut() {
        cpu.set_cpus(None).set_mems(None);
    }
}

fn publish(
    app: &App,
    mut spec: Spec,
    Tree { root, volumes }: Tree,
    modules: Option<&Path>,
    host_mounts: &[mount_table::Entry],
) -> Result<()> {
    let bundle = Options::parse(["mode=755"]).create("tmpfs")?;
    mounts::attach(&bundle, paths::open_dir(assemble::HANDOVER)?)?;
    let is_privileged = may_use_any_device(&spec);
    let is_read_only = spec.root().as_ref().and_then(Root::readonly) == Some(true);
    let is_pod_shm = |mount: &Mount| {
        for_guest(app.clone()).sources.contains_key(
            mount
                .source()
                .as_deref()
                .and_then(Path::to_str)
                .unwrap_or_default(),
        )
    };
    for (place, (mount, volume)) in spec
        .mounts_mut()
        .iter_mut()
        .flatten()
        .zip(&volumes)
        .enumerate()
    {
        let kind = volume.as_ref().map_or(Ok(Kind::Directory), Kind::of)?;
        if is_read_only {
            // The guest could not make it. If we cannot either, the guest says so.
            let _ = paths::ensure(&root, mount.destination(), kind);
        }
        if let Some(volume) = volume.as_ref().filter(|_| !is_pod_shm(mount)) {
            let name = format!("volume-{place}");
            mounts::attach(volume, paths::ensure(&bundle, Path::new(&name), kind)?)?;
            if modules.is_some() && mount.source().as_deref() == modules {
                // Any one of them will do.
                let _ = symlinkat(&name, &bundle, modprobe::LINK);
            }
            // There, the mounts below it would be read-only with it. We have made it so here already.
            if has_mounts_below(mount, host_mounts) {
                mount
                    .options_mut()
                    .iter_mut()
                    .for_each(|options| options.retain(|option| option != "ro"));
            }
            // The guest mounts each of our mounts by itself once a path leads into it, hence the dot.
            mount.set_source(Some(
                format!(
                    "{SHARE}/{}/{name}{}",
                    app.id,
                    if kind == Kind::Directory { "/." } else { "" }
                )
                .into(),
            ));
        } else if is_privileged && mount.destination() == Path::new("/dev") {
            mount.set_typ(Some("devtmpfs".into())).set_options(None);
        }
    }
    if is_read_only {
        let _ = paths::ensure(&root, oci::process(&spec)?.cwd(), Kind::Directory);
        Change::read_only().apply(&root)?;
    }
    mounts::attach(
        mounts::copy_tree(&root)?,
        paths::ensure(&bundle, Path::new(bundle::ROOTFS), Kind::Directory)?,
    )?;
    spec.linux_mut()
        .iter_mut()
        .flat_map(|linux| linux.resources_mut())
        .for_each(translate_limits);
    inode::create_file(&bundle, bundle::CONFIG.as_ref())?.write_all(&serde_json::to_vec(&spec)?)?;

    // It is whole and read-only before the file server can see any of it.
    Change::read_only().apply(&bundle)?;
    let place = Path::new(assemble::SHARE).join(&app.id);
    fs::create_dir(&place)?;
    Ok(mounts::attach(
        mounts::copy_tree(&bundle)?,
        paths::open_dir(place)?,
    )?)
}

fn has_mounts_below(mount: &Mount, table: &[mount_table::Entry]) -> bool {
    let mut points = table.iter().filter_map(|entry| entry.point.parent());
    mount
        .source()
        .as_ref()
        .is_some_and(|source| points.any(|parent| parent.starts_with(source)))
}
