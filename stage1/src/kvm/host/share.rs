//! Builds what the guest sees of the host: a bundle for each app, with its root and volumes mounted
//! in it.
//!
//! The directories that lead to those mounts are read-only for the file server, so the guest can
//! never change a path that the host mounts on. What an app may only read is mounted read-only on
//! the host, whatever the guest does.

use std::fs;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use linux::mounts::{self, Options};
use linux::paths::{self, Kind};
use linux::sys::mount::Change;
use linux::sys::process::{self, Forked, Spawn};
use linux::{inode, mount_table};
use nix::unistd::Pid;
use oci_spec::runtime::{LinuxResources, Mount, Root, Spec};
use prost::Message;
use protocol::error::{OrAbsent, warn};
use protocol::{App, bundle, oci, source};
use rustix::fs::{AtFlags, symlinkat, unlinkat};

use super::{disks, memory_volumes};
use crate::assemble::{self, PodMountNamespace, RootDevices, Tree, assemble, may_use_any_device};
use crate::kvm::guest::{SHARE, modprobe};
use crate::ns::confine::report::Reporter;

/// The directory that the file server exports to the guest.
pub struct Share {
    pod_mounts: PodMountNamespace,
    top: OwnedFd,
    /// The host's directory of modules for the guest's kernel.
    modules: Option<PathBuf>,
}

impl Share {
    /// Returns an empty share, and a detached mount of it for the file server.
    pub fn create(pod_dir: &Path, modules: Option<PathBuf>) -> Result<(Self, OwnedFd)> {
        let pod_mounts = PodMountNamespace::create(pod_dir, None, None)?;
        let (top, view) = pod_mounts
            .create_share()
            .context("create the guest's share")?;
        let share = Self {
            pod_mounts,
            top,
            modules,
        };
        Ok((share, view))
    }

    /// Forks a helper that adds the app's bundle, reports the outcome, and exits.
    pub fn add(&self, app: &App, reporter: &Reporter) -> Result<Pid> {
        let helper = process::spawn(Spawn::default(), |forked| {
            match self.add_in_helper(forked, app, reporter) {
                Ok(()) => reporter.pid(nix::unistd::getpid()),
                Err(error) => reporter.failure(&error),
            }
            0
        });
        helper.context("fork a helper")
    }

    fn add_in_helper(&self, forked: &Forked, app: &App, reporter: &Reporter) -> Result<()> {
        forked.close_descriptors_except(&[self.pod_mounts.as_fd(), reporter.as_fd()])?;
        let spec = oci::load(app)?;
        let host_mounts = mount_table::read()?;
        for disk in &app.disks {
            reporter.step(&format!("open the device {}", disk.host_path));
            reporter.disk(disks::open(disk)?.as_fd())?;
        }
        let mut in_memory = Vec::new();
        for (index, mount) in oci::mounts(&spec).iter().enumerate() {
            reporter.step(&format!(
                "find the volume for {}",
                mount.destination().display()
            ));
            in_memory.extend(memory_volumes::describe(index, mount, &host_mounts)?);
        }
        let mut tree = assemble(
            app,
            &spec,
            &self.pod_mounts,
            None,
            RootDevices::Denied,
            |step| reporter.step(step),
        )?;
        for volume in in_memory {
            tree.volumes[usize::try_from(volume.mount_index)?] = None;
            reporter.memory_volume(&volume.encode_to_vec())?;
        }
        publish(app, spec, tree, self.modules.as_deref(), &host_mounts)
            .context("share the app's files with the guest")
    }

    /// Takes an app's bundle away from the guest. Removing a mount point from outside its namespace
    /// detaches the mounts on it, in every namespace.
    pub fn remove(&self, app_id: &str) {
        let removed = unlinkat(&self.top, app_id, AtFlags::REMOVEDIR).or_absent();
        if let Err(error) = removed.context("take an app's files from the guest") {
            warn(&error);
        }
    }
}

/// Returns the app as the guest is to start it, from its bundle in the share.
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

/// Removes the cpuset, since the numbers of the host's processors and memory nodes mean nothing in
/// the guest.
pub fn translate_limits(resources: &mut LinuxResources) {
    if let Some(cpu) = resources.cpu_mut() {
        cpu.set_cpus(None).set_mems(None);
    }
}

/// Builds the app's bundle from its assembled root and volumes, and mounts it in the share.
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
    let spec_mounts = spec.mounts_mut().iter_mut().flatten();
    for (index, (mount, volume)) in spec_mounts.zip(&volumes).enumerate() {
        let kind = match volume {
            Some(volume) => Kind::of(volume)?,
            None => Kind::Directory,
        };
        if is_read_only {
            // Create the mount point here, since the guest cannot write to this root. If that
            // fails, the guest reports the error.
            let _ = paths::ensure(&root, mount.destination(), kind);
        }
        if let Some(volume) = volume
            && !is_pod_shm(app, mount)
        {
            let name = format!("volume-{index}");
            mounts::attach(volume, paths::ensure(&bundle, Path::new(&name), kind)?)?;
            if modules.is_some() && mount.source().as_deref() == modules {
                // If several volumes have the modules, a link to any one of them will do.
                let _ = symlinkat(&name, &bundle, modprobe::LINK);
            }
            let guest_path = format!("{SHARE}/{}/{name}", app.id);
            translate_mount(mount, guest_path, kind, host_mounts);
        } else if is_privileged && mount.destination() == Path::new("/dev") {
            mount.set_typ(Some("devtmpfs".into())).set_options(None);
        }
    }
    if is_read_only {
        // The guest mounts each disk's node.
        for node in oci::devices(&spec) {
            let _ = paths::ensure(&root, node.path(), Kind::File);
        }
        let _ = paths::ensure(&root, oci::process(&spec)?.cwd(), Kind::Directory);
        Change::read_only().apply(&root)?;
    }
    mounts::attach(
        mounts::copy_tree(&root)?,
        paths::ensure(&bundle, Path::new(bundle::ROOTFS), Kind::Directory)?,
    )?;

    if let Some(linux) = spec.linux_mut()
        && let Some(resources) = linux.resources_mut()
    {
        translate_limits(resources);
    }
    inode::create_file(&bundle, bundle::CONFIG.as_ref())?.write_all(&serde_json::to_vec(&spec)?)?;

    // The bundle is complete and read-only before the file server can see any of it.
    Change::read_only().apply(&bundle)?;
    let mount_point = Path::new(assemble::SHARE).join(&app.id);
    fs::create_dir(&mount_point)?;
    Ok(mounts::attach(
        mounts::copy_tree(&bundle)?,
        paths::open_dir(mount_point)?,
    )?)
}

/// Returns whether `mount` is the pod's shared memory, which the guest provides itself.
fn is_pod_shm(app: &App, mount: &Mount) -> bool {
    matches!(
        oci::described_source(app, mount),
        Some(source::Kind::PodShm(_))
    )
}

/// Rewrites a volume's mount for the guest, which finds the volume at `guest_path`.
fn translate_mount(
    mount: &mut Mount,
    mut guest_path: String,
    kind: Kind,
    host_mounts: &[mount_table::Entry],
) {
    // In the guest, `ro` would make the mounts below this one read-only too. The host has already
    // applied it to this one.
    if has_mounts_below(mount, host_mounts)
        && let Some(options) = mount.options_mut()
    {
        options.retain(|option| option != "ro");
    }

    // The guest mounts each of the host's mounts separately, but only once a path leads into it.
    // The final dot makes this path do so.
    if kind == Kind::Directory {
        guest_path.push_str("/.");
    }
    mount.set_source(Some(guest_path.into()));
}

fn has_mounts_below(mount: &Mount, table: &[mount_table::Entry]) -> bool {
    let Some(source) = mount.source() else {
        return false;
    };
    table
        .iter()
        .filter_map(|entry| entry.point.parent())
        .any(|parent| parent.starts_with(source))
}
