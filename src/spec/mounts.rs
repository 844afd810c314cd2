//! An app's mounts: the kernel's filesystems, the pod's files, the image's VOLUMEs, and the volumes asked for.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use oci_spec::runtime::Mount;
use stage1::protocol::{Empty, ImageVolume, Source, source};
use stage1::refuse;

use super::{Propagation, Request, Volume, layer_names, pod_file};

/// The options that a volume may ask for. Each only takes something away.
const ALLOWED_OPTIONS: [&str; 3] = ["noexec", "nodev", "nosuid"];

/// What a stage1 is to put in for a mount's source, where that is no path on the host.
type Sources = BTreeMap<String, Source>;

pub fn build(request: &Request<'_>) -> Result<(Vec<Mount>, Sources)> {
    let mut sources = Sources::new();
    let mut asked = Vec::new();
    for volume in &request.app.volumes {
        let mount = from_volume(volume, request, &mut sources);
        asked.push(mount.with_context(|| format!("mount {}", volume.destination))?);
    }
    let is_asked = |path: &Path| asked.iter().any(|mount| mount.destination() == path);

    let mut mounts = defaults(request, &mut sources);
    mounts.retain(|mount| !is_asked(mount.destination()));
    if is_asked(Path::new("/dev")) {
        mounts.retain(|mount| !mount.destination().starts_with("/dev"));
    }
    for path in request.image.run.volumes.keys().map(|path| clean(path)).filter(|path| !is_asked(path)) {
        let name = format!("volume-{}", sources.len());
        mounts.push(mount(path, "bind", &name, &["rbind", "rw"]));
        sources.insert(name.clone(), Source { kind: Some(source::Kind::SeededDirectory(name)) });
    }
    mounts.extend(asked);
    // Or a mount would cover those inside it.
    mounts.sort_by_key(|mount| mount.destination().components().count());
    Ok((mounts, sources))
}

fn defaults(Request { app, pod, pod_dir, .. }: &Request<'_>, sources: &mut Sources) -> Vec<Mount> {
    let sys_access = if app.security.privileged { "rw" } else { "ro" };
    let shm = if pod.has_own_ipc() {
        sources.insert("pod-shm".into(), Source { kind: Some(source::Kind::PodShm(Empty {})) });
        "pod-shm"
    } else {
        "/dev/shm"
    };
    let mut mounts = vec![
        mount("/proc", "proc", "proc", &["nosuid", "noexec", "nodev"]),
        mount("/dev", "tmpfs", "tmpfs", &["nosuid", "mode=755", "size=65536k"]),
        mount(
            "/dev/pts",
            "devpts",
            "devpts",
            &["nosuid", "noexec", "newinstance", "ptmxmode=0666", "mode=0620", "gid=5"],
        ),
        mount("/dev/mqueue", "mqueue", "mqueue", &["nosuid", "noexec", "nodev"]),
        mount("/dev/shm", "bind", shm, &["rbind", "rw"]),
        mount("/sys", "sysfs", "sysfs", &["nosuid", "noexec", "nodev", sys_access]),
        mount("/sys/fs/cgroup", "cgroup", "cgroup", &["nosuid", "noexec", "nodev", sys_access]),
    ];
    let mut options = vec!["rbind", if app.security.readonly_root { "ro" } else { "rw" }];
    options.extend(pod.namespaces.users.map(|_| "idmap"));

    mounts.extend(pod_file::ALL.map(|name| mount(Path::new("/etc").join(name), "bind", pod_dir.join(name), &options)));
    mounts
}

fn from_volume(volume: &Volume, request: &Request<'_>, sources: &mut Sources) -> Result<Mount> {
    if volume.recursive_read_only && (!volume.read_only || volume.propagation != Propagation::Private) {
        refuse!(InvalidArgument, "a recursive read-only volume must be read-only, with private propagation");
    }
    if let Some(option) = volume.options.iter().find(|option| !ALLOWED_OPTIONS.contains(&option.as_str())) {
        refuse!(InvalidArgument, "the option {option:?} is not one of {}", ALLOWED_OPTIONS.join(", "));
    }
    if clean(&volume.destination) == Path::new("/proc") && Path::new(&volume.host_path) != Path::new("/proc") {
        refuse!(InvalidArgument, "nothing but the host's /proc may take the place of /proc");
    }
    let source = match &volume.image {
        Some(_) if !volume.host_path.is_empty() => refuse!(InvalidArgument, "it names both an image and a host path"),
        Some(_) if !volume.read_only => refuse!(InvalidArgument, "an image volume must be read-only"),
        Some(name) => {
            let image = request.volume_images.get(&name.reference).context("its image was not looked up")?;
            let sub_path = Path::new(&volume.image_sub_path);
            if sub_path.components().any(|part| matches!(part, Component::ParentDir | Component::RootDir)) {
                refuse!(
                    InvalidArgument,
                    "the image's sub-path {} must be relative, without \"..\"",
                    sub_path.display()
                );
            }
            if !image.contains(sub_path)? {
                refuse!(InvalidArgument, "the image {} has no {}", name.reference, sub_path.display());
            }
            let (key, sub_path) = (format!("image-{}", sources.len()), volume.image_sub_path.clone());
            sources.insert(
                key.clone(),
                Source { kind: Some(source::Kind::Image(ImageVolume { layers: layer_names(image), sub_path })) },
            );
            key
        }
        None if volume.host_path.starts_with('/') => volume.host_path.clone(),
        None => refuse!(InvalidArgument, "the host path {:?} is not absolute", volume.host_path),
    };
    let propagation = match volume.propagation {
        Propagation::Private => "rprivate",
        Propagation::FromHost => "rslave",
        Propagation::Bidirectional => "rshared",
    };
    let mut options = vec!["rbind", propagation, if volume.read_only { "ro" } else { "rw" }];
    options.extend(volume.recursive_read_only.then_some("rro"));
    // The layers of an image are mapped already.
    options.extend(volume.id_map.filter(|_| volume.image.is_none()).map(|_| "idmap"));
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
    mount.set_destination(destination.into()).set_typ(Some(kind.into())).set_source(Some(source.into()));
    mount.set_options(Some(options.iter().map(|option| (*option).to_owned()).collect()));
    mount
}

fn clean(path: &str) -> PathBuf {
    Path::new("/").join(stage1::paths::clean(Path::new(path)))
}
