//! Lists an app's mounts: the kernel's filesystems, the pod's files, the image's VOLUMEs, and the
//! volumes in the request.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use oci_spec::runtime::Mount;
use protocol::{Empty, ImageVolume, Source, bail_with_code, source};

use super::{shared_paths, tmpfs};
use crate::bundle::{Request, layer_names, pod_file};
use crate::request::{AppConfig, ImageName, Propagation, Volume};
use crate::support::disk;

/// The options that a volume may ask for. Each of them only restricts the mount.
const ALLOWED_OPTIONS: [&str; 3] = ["noexec", "nodev", "nosuid"];

/// The mount sources that the stage1 provides, by their paths in the spec.
type Sources = BTreeMap<String, Source>;

/// An app's mounts, and what the stage1 must know of them beyond the spec.
pub struct Mounts {
    /// The mounts for the spec, in the order in which they are made.
    pub list: Vec<Mount>,
    pub sources: Sources,
    /// The mounts that the request has not asked for: the pod's files and the image's VOLUMEs.
    pub implied: Vec<Mount>,
}

/// Returns all of an app's mounts.
///
/// The kernel's filesystems come first, so that a volume above one covers it, and none is ever
/// mounted inside a volume. The other mounts follow, each before those that are inside it.
pub fn build(request: &Request<'_>, is_rootless: bool) -> Result<Mounts> {
    let lifted = lifted_restrictions(request, is_rootless);
    let mut sources = Sources::new();
    let mut binds = Vec::new();
    for volume in &request.app.volumes {
        let mount = volume_mount(volume, request, lifted, &mut sources)
            .with_context(|| format!("mount {}", volume.destination))?;
        binds.push(mount);
    }
    for asked in &request.app.tmpfs {
        binds.push(tmpfs::to_mount(asked).with_context(|| format!("mount {}", asked.destination))?);
    }

    let mut implied = pod_mounts(request, lifted, &mut sources);
    implied.extend(declared_volumes(request, lifted, &mut sources));
    implied.retain(|mount| !conflicts_with_a_volume(mount.destination(), request.app));
    binds.extend(implied.iter().cloned());
    binds.sort_by_key(|mount| mount.destination().components().count());

    let mut list = kernel_filesystems(request.app);
    remove_replaced(&mut list, &binds, request.app);
    list.extend(binds);
    Ok(Mounts {
        list,
        sources,
        implied,
    })
}

/// Removes the kernel's filesystems whose places are taken by `binds`.
fn remove_replaced(filesystems: &mut Vec<Mount>, binds: &[Mount], app: &AppConfig) {
    let is_taken = |path: &Path| binds.iter().any(|mount| mount.destination() == path);

    // Only a volume in the request replaces /proc. The stage1 refuses to mount an image's VOLUME
    // there.
    let keeps_proc = app
        .volumes
        .iter()
        .all(|volume| clean(&volume.destination) != Path::new("/proc"));
    filesystems.retain(|mount| {
        !is_taken(mount.destination()) || (keeps_proc && mount.destination() == Path::new("/proc"))
    });

    if is_taken(Path::new("/dev")) {
        filesystems.retain(|mount| !mount.destination().starts_with("/dev"));
    }
}

/// Returns the propagation of the app's root, which is shared if the app mounts things for the
/// host.
pub fn root_propagation(app: &AppConfig) -> Option<String> {
    let mounts_for_host = app
        .volumes
        .iter()
        .any(|volume| volume.propagation == Propagation::Bidirectional);
    if mounts_for_host {
        Some("rshared".into())
    } else {
        None
    }
}

/// Returns whether an implied mount must be left out. That is so if a volume has the same
/// destination. It is also so inside a bidirectional volume, from where the mount would spread to
/// the host and cover the host's own files.
fn conflicts_with_a_volume(destination: &Path, app: &AppConfig) -> bool {
    if app
        .tmpfs
        .iter()
        .any(|tmpfs| clean(&tmpfs.destination) == destination)
    {
        return true;
    }
    app.volumes.iter().any(|volume| {
        let volume_path = clean(&volume.destination);
        let is_bidirectional = volume.propagation == Propagation::Bidirectional;
        volume_path == destination || (is_bidirectional && destination.starts_with(volume_path))
    })
}

fn kernel_filesystems(app: &AppConfig) -> Vec<Mount> {
    let sys_access = if app.security.privileged { "rw" } else { "ro" };
    let has_writable_cgroup = app.security.writable_cgroup == Some(true);
    let cgroup_access = if has_writable_cgroup {
        "rw"
    } else {
        sys_access
    };
    let devpts_options = [
        "nosuid",
        "noexec",
        "newinstance",
        "ptmxmode=0666",
        "mode=0620",
        "gid=5",
    ];
    vec![
        mount("/proc", "proc", "proc", &["nosuid", "noexec", "nodev"]),
        mount(
            "/dev",
            "tmpfs",
            "tmpfs",
            &["nosuid", "mode=755", "size=65536k"],
        ),
        mount("/dev/pts", "devpts", "devpts", &devpts_options),
        mount(
            "/dev/mqueue",
            "mqueue",
            "mqueue",
            &["nosuid", "noexec", "nodev"],
        ),
        mount(
            "/sys",
            "sysfs",
            "sysfs",
            &["nosuid", "noexec", "nodev", sys_access],
        ),
        mount(
            "/sys/fs/cgroup",
            "cgroup",
            "cgroup",
            &["nosuid", "noexec", "nodev", "relatime", cgroup_access],
        ),
    ]
}

/// Returns the mounts that the pod's apps share: its files in `/etc`, and `/dev/shm`.
fn pod_mounts(request: &Request<'_>, lifted: &[&str], sources: &mut Sources) -> Vec<Mount> {
    let Request { app, pod, .. } = request;
    let access = if app.security.readonly_root {
        "ro"
    } else {
        "rw"
    };
    let mut options = bind_options(lifted, access);
    if pod.namespaces.users.is_some() {
        options.push("idmap");
    }

    let mut mounts = Vec::new();
    for name in pod_file::ALL {
        let destination = Path::new("/etc").join(name);
        let source = request.pod_dir.join(name);
        mounts.push(mount(destination, "bind", source, &options));
    }

    let shm = if pod.has_own_ipc() {
        let path = shared_paths::shm(request);
        add_source(sources, &path, source::Kind::PodShm(Empty {}));
        path
    } else {
        PathBuf::from("/dev/shm")
    };
    mounts.push(mount("/dev/shm", "bind", shm, &bind_options(lifted, "rw")));
    mounts
}

/// Returns a mount for each of the image's VOLUMEs.
fn declared_volumes(request: &Request<'_>, lifted: &[&str], sources: &mut Sources) -> Vec<Mount> {
    let mut mounts = Vec::new();
    for path in request.image.run.volumes.keys() {
        let name = format!("volume-{}", sources.len());
        let directory = request.bundle.join(&name);
        add_source(sources, &directory, source::Kind::SeededDirectory(name));
        let options = bind_options(lifted, "rw");
        mounts.push(mount(clean(path), "bind", directory, &options));
    }
    mounts
}

fn add_source(sources: &mut Sources, path: &Path, kind: source::Kind) {
    sources.insert(disk::to_text(path), Source { kind: Some(kind) });
}

/// Returns the options that lift the restrictions of the host's mount from a bind mount.
///
/// kubelet's pods expect to run programs from any volume, although many hosts mount `/var` and
/// `/dev/shm` with `noexec`. So their volumes do not keep those restrictions, except in a user
/// namespace or a virtual machine.
fn lifted_restrictions(request: &Request<'_>, is_rootless: bool) -> &'static [&'static str] {
    let root_is_host_root = request.pod.namespaces.users.is_none() && !is_rootless;
    if root_is_host_root && !request.app.by_cli && request.uses_host_kernel() {
        &["suid", "dev", "exec"]
    } else {
        &[]
    }
}

/// Returns the options of a bind mount, where `access` is `ro` or `rw`.
fn bind_options<'a>(lifted: &[&'a str], access: &'a str) -> Vec<&'a str> {
    let mut options = vec!["rbind", access];
    options.extend(lifted);
    options
}

/// Checks a volume in the request, and returns its mount.
fn volume_mount(
    volume: &Volume,
    request: &Request<'_>,
    lifted: &[&str],
    sources: &mut Sources,
) -> Result<Mount> {
    check_volume(volume)?;

    let source = match &volume.image {
        Some(image_name) => add_image_source(volume, image_name, request, sources)?,
        None if volume.host_path.starts_with('/') => PathBuf::from(&volume.host_path),
        None => bail_with_code!(
            InvalidArgument,
            "the host path {:?} is not absolute",
            volume.host_path
        ),
    };
    let options = volume_options(volume, lifted);
    Ok(mount(clean(&volume.destination), "bind", source, &options))
}

fn check_volume(volume: &Volume) -> Result<()> {
    if volume.recursive_read_only
        && (!volume.read_only || volume.propagation != Propagation::Private)
    {
        bail_with_code!(
            InvalidArgument,
            "a recursive read-only volume must be read-only, with private propagation"
        );
    }

    for option in &volume.options {
        if !ALLOWED_OPTIONS.contains(&option.as_str()) {
            bail_with_code!(
                InvalidArgument,
                "the option {option:?} is not one of {}",
                ALLOWED_OPTIONS.join(", ")
            );
        }
    }

    if clean(&volume.destination) == Path::new("/proc")
        && clean(&volume.host_path) != Path::new("/proc")
    {
        bail_with_code!(
            InvalidArgument,
            "nothing but the host's /proc may take the place of /proc"
        );
    }
    Ok(())
}

/// Checks a volume that comes from an image, adds it to `sources`, and returns its path.
///
/// That path is in the bundle, but nothing is there. The stage1 mounts the image only in the app's
/// own mount namespace, as it does the root.
fn add_image_source(
    volume: &Volume,
    image_name: &ImageName,
    request: &Request<'_>,
    sources: &mut Sources,
) -> Result<PathBuf> {
    if !volume.host_path.is_empty() {
        bail_with_code!(InvalidArgument, "it names both an image and a host path");
    }
    if !volume.read_only {
        bail_with_code!(InvalidArgument, "an image volume must be read-only");
    }
    let image = request
        .volume_images
        .get(&image_name.reference)
        .context("its image was not looked up")?;

    let sub_path = Path::new(&volume.image_sub_path);
    if sub_path
        .components()
        .any(|part| matches!(part, Component::ParentDir | Component::RootDir))
    {
        bail_with_code!(
            InvalidArgument,
            "the image's sub-path {} must be relative, without \"..\"",
            sub_path.display()
        );
    }
    if !image.contains(sub_path)? {
        bail_with_code!(
            InvalidArgument,
            "the image {} has no {}",
            image_name.reference,
            sub_path.display()
        );
    }

    let path = request.bundle.join(format!("image-{}", sources.len()));
    let image_volume = ImageVolume {
        layers: layer_names(image),
        sub_path: volume.image_sub_path.clone(),
    };
    add_source(sources, &path, source::Kind::Image(image_volume));
    Ok(path)
}

fn volume_options<'a>(volume: &'a Volume, lifted: &[&'a str]) -> Vec<&'a str> {
    let mut options = if volume.recursive_read_only {
        vec!["rbind", "ro", "rro"]
    } else if volume.image.is_some() {
        vec!["rbind", "ro"]
    } else {
        bind_options(lifted, if volume.read_only { "ro" } else { "rw" })
    };

    options.push(match volume.propagation {
        Propagation::Private => "rprivate",
        Propagation::FromHost => "rslave",
        Propagation::Bidirectional => "rshared",
    });
    // The IDs in an image's layers are mapped already.
    if volume.id_map.is_some() && volume.image.is_none() {
        options.push("idmap");
    }
    options.extend(volume.options.iter().map(String::as_str));
    options
}

/// Returns an entry for a spec's list of mounts.
pub fn mount(
    destination: impl Into<PathBuf>,
    kind: &str,
    source: impl Into<PathBuf>,
    options: &[&str],
) -> Mount {
    let options = options.iter().map(|option| (*option).to_owned()).collect();
    let mut mount = Mount::default();
    mount
        .set_destination(destination.into())
        .set_typ(Some(kind.into()))
        .set_source(Some(source.into()))
        .set_options(Some(options));
    mount
}

/// Returns a path in its absolute form, without `.` or `..`.
pub fn clean(path: &str) -> PathBuf {
    Path::new("/").join(linux::paths::clean(Path::new(path)))
}
