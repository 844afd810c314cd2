//! An app's mounts: the kernel's filesystems, the pod's files, the image's VOLUMEs, and the volumes asked for.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use oci_spec::runtime::Mount;
use protocol::{Empty, ImageVolume, Source, bail_with_code, source};

use super::{Request, layer_names, pod_file};
use crate::flavour::Feature;
use crate::request::{AppConfig, Propagation, Volume};
use crate::support::disk;

/// The options that a volume may ask for. Each only takes something away.
const ALLOWED_OPTIONS: [&str; 3] = ["noexec", "nodev", "nosuid"];

/// What a stage1 is to put in for a mount's source, where that is no path on the host.
type Sources = BTreeMap<String, Source>;

pub struct Mounts {
    pub list: Vec<Mount>,
    pub sources: Sources,
    /// The destinations of the mounts that the request has not asked for: the pod's files, and the image's VOLUMEs.
    pub implied: Vec<String>,
}

/// The kernel's filesystems come first, so that a volume above one covers it and none is ever mounted inside a volume.
/// The others follow, each before those that are inside it.
pub fn build(request: &Request<'_>) -> Result<Mounts> {
    let mut sources = Sources::new();
    let mut binds = Vec::new();
    for volume in &request.app.volumes {
        let mount = from_volume(volume, request, &mut sources);
        binds.push(mount.with_context(|| format!("mount {}", volume.destination))?);
    }
    let mut implied = pod_mounts(request, &mut sources);
    implied.extend(declared_volumes(request, &mut sources));
    implied.retain(|mount| !gives_way_to_a_volume(mount.destination(), request.app));
    let implied_destinations = implied
        .iter()
        .map(|mount| disk::to_text(mount.destination()))
        .collect();
    binds.extend(implied);
    binds.sort_by_key(|mount| mount.destination().components().count());

    let is_taken = |path: &Path| binds.iter().any(|mount| mount.destination() == path);
    let mut mounts = kernel_filesystems(request.app);
    // An image's VOLUME does not displace /proc. The stage1 refuses to mount it there.
    let keeps_proc = request
        .app
        .volumes
        .iter()
        .all(|volume| clean(&volume.destination) != Path::new("/proc"));
    mounts.retain(|mount| {
        !is_taken(mount.destination()) || (keeps_proc && mount.destination() == Path::new("/proc"))
    });
    if is_taken(Path::new("/dev")) {
        mounts.retain(|mount| !mount.destination().starts_with("/dev"));
    }
    mounts.extend(binds);
    Ok(Mounts {
        list: mounts,
        sources,
        implied: implied_destinations,
    })
}

/// An app that mounts things for the host has a shared root.
pub fn root_propagation(app: &AppConfig) -> Option<String> {
    app.volumes
        .iter()
        .any(|volume| volume.propagation == Propagation::Bidirectional)
        .then(|| "rshared".into())
}

/// A mount that nobody has asked for is left out where a volume has its place. It is also left out inside a bidirectional
/// volume, from where it would spread to the host and cover the host's own files.
fn gives_way_to_a_volume(destination: &Path, app: &AppConfig) -> bool {
    app.volumes.iter().any(|volume| {
        let place = clean(&volume.destination);
        place == destination
            || (volume.propagation == Propagation::Bidirectional && destination.starts_with(place))
    })
}

fn kernel_filesystems(app: &AppConfig) -> Vec<Mount> {
    let sys_access = if app.security.privileged { "rw" } else { "ro" };
    let terminals = [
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
        mount("/dev/pts", "devpts", "devpts", &terminals),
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
            &["nosuid", "noexec", "nodev", "relatime", sys_access],
        ),
    ]
}

/// What the pod's apps share: its files in `/etc`, and `/dev/shm`.
fn pod_mounts(
    request @ Request {
        app, pod, pod_dir, ..
    }: &Request<'_>,
    sources: &mut Sources,
) -> Vec<Mount> {
    let mut options = bind_options(
        request,
        if app.security.readonly_root {
            "ro"
        } else {
            "rw"
        },
    );
    if pod.namespaces.users.is_some() {
        options.push("idmap");
    }
    let in_etc = |name: &str| {
        mount(
            Path::new("/etc").join(name),
            "bind",
            pod_dir.join(name),
            &options,
        )
    };
    let mut mounts = Vec::from(pod_file::ALL.map(in_etc));

    let shm = if pod.has_own_ipc() {
        sources.insert(
            "pod-shm".into(),
            Source {
                kind: Some(source::Kind::PodShm(Empty {})),
            },
        );
        "pod-shm"
    } else {
        "/dev/shm"
    };
    mounts.push(mount("/dev/shm", "bind", shm, &bind_options(request, "rw")));
    mounts
}

/// The image's VOLUMEs.
fn declared_volumes(request: &Request<'_>, sources: &mut Sources) -> Vec<Mount> {
    let mut mounts = Vec::new();
    for path in request.image.run.volumes.keys() {
        let name = format!("volume-{}", sources.len());
        mounts.push(mount(
            clean(path),
            "bind",
            &name,
            &bind_options(request, "rw"),
        ));
        sources.insert(
            name.clone(),
            Source {
                kind: Some(source::Kind::SeededDirectory(name)),
            },
        );
    }
    mounts
}

/// kubelet's pods expect to run programs from any volume, although many hosts mount `/var` and `/dev/shm` with `noexec`.
/// So a volume sheds the restrictions of the host's mount, except in a user namespace or a virtual machine.
fn bind_options(
    Request {
        app, pod, flavour, ..
    }: &Request<'_>,
    access: &'static str,
) -> Vec<&'static str> {
    let mut options = vec!["rbind", access];
    let has_the_hosts_root = pod.namespaces.users.is_none() && !linux::users::is_rootless();
    if has_the_hosts_root && !app.by_cli && flavour.has(Feature::HostKernel) {
        options.extend(["suid", "dev", "exec"]);
    }
    options
}

fn from_volume(volume: &Volume, request: &Request<'_>, sources: &mut Sources) -> Result<Mount> {
    if volume.recursive_read_only
        && (!volume.read_only || volume.propagation != Propagation::Private)
    {
        bail_with_code!(
            InvalidArgument,
            "a recursive read-only volume must be read-only, with private propagation"
        );
    }
    if let Some(option) = volume
        .options
        .iter()
        .find(|option| !ALLOWED_OPTIONS.contains(&option.as_str()))
    {
        bail_with_code!(
            InvalidArgument,
            "the option {option:?} is not one of {}",
            ALLOWED_OPTIONS.join(", ")
        );
    }
    if clean(&volume.destination) == Path::new("/proc")
        && clean(&volume.host_path) != Path::new("/proc")
    {
        bail_with_code!(
            InvalidArgument,
            "nothing but the host's /proc may take the place of /proc"
        );
    }
    let source = match &volume.image {
        Some(_) if !volume.host_path.is_empty() => {
            bail_with_code!(InvalidArgument, "it names both an image and a host path")
        }
        Some(_) if !volume.read_only => {
            bail_with_code!(InvalidArgument, "an image volume must be read-only")
        }
        Some(name) => {
            let image = request
                .volume_images
                .get(&name.reference)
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
                    name.reference,
                    sub_path.display()
                );
            }
            let (key, sub_path) = (
                format!("image-{}", sources.len()),
                volume.image_sub_path.clone(),
            );
            sources.insert(
                key.clone(),
                Source {
                    kind: Some(source::Kind::Image(ImageVolume {
                        layers: layer_names(image),
                        sub_path,
                    })),
                },
            );
            key
        }
        None if volume.host_path.starts_with('/') => volume.host_path.clone(),
        None => bail_with_code!(
            InvalidArgument,
            "the host path {:?} is not absolute",
            volume.host_path
        ),
    };
    let propagation = match volume.propagation {
        Propagation::Private => "rprivate",
        Propagation::FromHost => "rslave",
        Propagation::Bidirectional => "rshared",
    };
    let mut options = if volume.recursive_read_only {
        vec!["rbind", "ro", "rro"]
    } else if volume.image.is_some() {
        vec!["rbind", "ro"]
    } else {
        bind_options(request, if volume.read_only { "ro" } else { "rw" })
    };
    options.push(propagation);
    // The layers of an image are mapped already.
    options.extend(
        volume
            .id_map
            .filter(|_| volume.image.is_none())
            .map(|_| "idmap"),
    );
    options.extend(volume.options.iter().map(String::as_str));
    Ok(mount(clean(&volume.destination), "bind", source, &options))
}

pub(super) fn mount(
    destination: impl Into<PathBuf>,
    kind: &str,
    source: impl Into<PathBuf>,
    options: &[&str],
) -> Mount {
    let mut mount = Mount::default();
    mount
        .set_destination(destination.into())
        .set_typ(Some(kind.into()))
        .set_source(Some(source.into()));
    mount.set_options(Some(
        options.iter().map(|option| (*option).to_owned()).collect(),
    ));
    mount
}

fn clean(path: &str) -> PathBuf {
    Path::new("/").join(linux::paths::clean(Path::new(path)))
}
