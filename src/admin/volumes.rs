//! Prepares the volumes of the command line's apps: a pod's own directories, and parts of volumes.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use linux::mounts::{self, Options};
use linux::paths::{self, Kind};
use protocol::bail_with_code;
use rustix::fs::{Mode, OFlags, ResolveFlags, mkdirat, openat2};
use rustix::io::Errno;

use super::{api, named_volumes, requests};
use crate::pod::{App, Pod, SubPath};
use crate::request::AppConfig;
use crate::services::Services;
use crate::support::thread::outside_pool;
use crate::support::{blocking, disk, tree};

const SET_GROUP_ID: u32 = 0o2000;

/// Returns the configuration of a new app, and makes the named volumes that it needs.
pub async fn app_config(
    services: &Arc<Services>,
    pod: &Arc<Pod>,
    mut asked: api::NewApp,
) -> Result<AppConfig> {
    let (services, pod) = (services.clone(), pod.clone());
    blocking(move || {
        // A bad request must make no volume.
        requests::app(asked.clone(), &pod.config)?;
        for volume in &mut asked.volumes {
            locate(&services, &pod, &asked.image, volume)
                .with_context(|| format!("mount {}", volume.destination))?;
        }
        requests::app(asked, &pod.config)
    })
    .await
}

/// Fills in a volume's path on the host.
fn locate(services: &Services, pod: &Pod, image: &str, volume: &mut api::Volume) -> Result<()> {
    if !volume.name.is_empty() {
        volume.host_path = disk::to_text(&named_volumes::ensure(services, volume, image)?);
    } else if !volume.pod_volume.is_empty() {
        let path = path_of(pod, &volume.pod_volume)?;
        if !path.is_dir() {
            bail_with_code!(NotFound, "the pod has no volume {}", volume.pod_volume);
        }
        volume.host_path = disk::to_text(&path);
    }
    if volume.sub_path.is_empty() {
        return Ok(());
    }

    check_relative(&volume.sub_path)?;
    let part = SubPath {
        volume: volume.host_path.clone(),
        path: volume.sub_path.clone(),
    };
    volume.host_path = disk::to_text(&pod.note_sub_path(&part)?);
    Ok(())
}

fn path_of(pod: &Pod, name: &str) -> Result<PathBuf> {
    Ok(pod.volumes_dir().join(requests::checked_name(name.into())?))
}

fn check_relative(path: &str) -> Result<()> {
    let leaves = |part| matches!(part, Component::ParentDir | Component::RootDir);
    if path.is_empty() || Path::new(path).components().any(leaves) {
        bail_with_code!(
            InvalidArgument,
            "the path {path:?} must be relative, without \"..\""
        );
    }
    Ok(())
}

/// Returns the paths on the host of the volumes that an app has, wholly or in part.
pub fn sources_of(app: &App) -> Result<Vec<PathBuf>> {
    let mut sources = Vec::new();
    for volume in &app.config.volumes {
        let path = Path::new(&volume.host_path);
        match app.pod.sub_path_at(path)? {
            Some(part) => sources.push(part.volume.into()),
            None => sources.push(path.into()),
        }
    }
    Ok(sources)
}

/// Mounts the parts of volumes that an app is about to use. A mount cannot be redirected, as a
/// path could be by another app that writes to the volume.
pub async fn bind_sub_paths(app: &Arc<App>) -> Result<()> {
    let dir = app.pod.sub_paths_dir();
    for volume in &app.config.volumes {
        let target = PathBuf::from(&volume.host_path);
        if !target.starts_with(&dir) || !app.pod.is_ready() {
            continue;
        }
        let (owner, part) = (app.clone(), volume.clone());
        let mounted = outside_pool(move || {
            bind(&owner.pod, &target)?;
            owner.relabel_sub_path(&part)
        });
        mounted
            .await
            .with_context(|| format!("start {app}: mount {}", volume.destination))?;
    }
    Ok(())
}

fn bind(pod: &Pod, target: &Path) -> Result<()> {
    let part = pod
        .sub_path_at(target)?
        .context("it is no part of a volume")?;
    let source = open_part(&part).with_context(|| format!("open {} in its volume", part.path))?;

    Pod::unbind_sub_path(target)?;
    let dir = pod.sub_paths_dir();
    disk::create_private_dir(&dir)?;
    let mount_point = paths::ensure(
        paths::open_dir(&dir)?,
        Path::new(disk::name(target)),
        Kind::of(&source)?,
    )?;
    let copy = mounts::copy_tree(&source)?;
    // This makes the copy private, so that unmounting it leaves the volume's own mounts alone.
    Options::parse(["rprivate"]).apply(&copy)?;
    mounts::attach(copy, mount_point)?;
    Ok(())
}

/// Opens a part of a volume. Missing directories are made with the volume's mode, as by kubelet.
fn open_part(part: &SubPath) -> Result<std::os::fd::OwnedFd> {
    let top = paths::open_dir(&part.volume)?;
    let mode = fs::metadata(&part.volume)?.mode() & 0o7777;
    let open = |path: &Path| {
        let beneath = ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS;
        openat2(
            &top,
            path,
            OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
            beneath,
        )
    };

    let mut path = PathBuf::from(".");
    let mut found = open(&path)?;
    for name in Path::new(&part.path) {
        path.push(name);
        found = match open(&path) {
            Err(Errno::NOENT) => {
                mkdirat(&found, name, Mode::RWXU)?;
                let made = paths::open_subdir(&found, name)?;
                rustix::fs::fchmod(&made, Mode::from_raw_mode(mode))?;
                made
            }
            Err(Errno::XDEV) => bail_with_code!(InvalidArgument, "a link leads out of the volume"),
            opened => opened?,
        };
    }
    Ok(found)
}

/// Makes one of a pod's own volumes. This blocks.
pub fn make(services: &Services, asked: &api::PodVolume) -> Result<()> {
    let pod = services.index.pod(&asked.pod_id)?;
    make_in(&pod, asked).with_context(|| format!("make the volume {} of {pod}", asked.name))
}

fn make_in(pod: &Pod, asked: &api::PodVolume) -> Result<()> {
    pod.expect_ready()?;
    let path = path_of(pod, &asked.name)?;
    let mut is_new = !path.exists();
    fs::create_dir_all(&path)?;

    if asked.in_memory && path.metadata()?.dev() == pod.volumes_dir().metadata()?.dev() {
        if asked.must_exist {
            bail_with_code!(NotFound, "it was in memory, and is gone");
        }
        let size = format!("size={}", asked.size);
        let mut options = vec!["nosuid", "nodev"];
        if asked.size != 0 {
            options.push(&size);
        }
        let tmpfs = Options::parse(options).create("tmpfs")?;
        mounts::attach(tmpfs, paths::open_dir(&path)?)?;
        is_new = true;
    }
    if is_new {
        let inherit = if asked.group.is_some() {
            SET_GROUP_ID
        } else {
            0
        };
        set_access(&path, 0o777 | inherit, asked.group)?;
    }

    if let Some(content) = &asked.content {
        for old in disk::list(&path)? {
            tree::remove(&old)?;
        }
        for file in &content.files {
            write_file(&path, file, asked.group).with_context(|| format!("write {}", file.path))?;
        }
    }
    Ok(())
}

fn write_file(dir: &Path, file: &api::File, group: Option<u32>) -> Result<()> {
    check_relative(&file.path)?;
    let top = paths::open_dir(dir)?;
    let relative = Path::new(&file.path);
    let handle = paths::ensure(&top, relative, Kind::File)?;
    fs::write(paths::through_proc(&handle), &file.content)?;
    let readable = if group.is_some() { 0o440 } else { 0 };
    set_access(
        &paths::through_proc(&handle),
        (file.mode & 0o777) | readable,
        group,
    )
}

fn set_access(path: &Path, mode: u32, group: Option<u32>) -> Result<()> {
    chown(path, None, group)?;
    Ok(fs::set_permissions(path, Permissions::from_mode(mode))?)
}
