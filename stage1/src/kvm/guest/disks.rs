//! Finds the disks that the host has plugged in, and puts them into apps' specs.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use oci_spec::runtime::{LinuxDevice, LinuxDeviceType, Mount, Spec};
use protocol::error::warn;
use protocol::oci;
use rustix::fs::{CWD, FileType, Mode, chmod, makedev, mknodat};

use super::boot::wait_for_device;
use super::modules;
use crate::kvm::messages::AttachedDisk;

/// A device's major and minor number.
type Number = (i64, i64);

/// The IDs of the apps that use each SCSI target.
#[derive(Default)]
pub struct Disks(BTreeMap<u32, BTreeSet<String>>);

impl Disks {
    /// Finds an app's disks, and puts them in the place of the host's devices in its spec. `dir` is
    /// the app's bundle in the guest.
    pub fn add(
        &mut self,
        app_id: &str,
        disks: &[AttachedDisk],
        spec: &mut Spec,
        dir: &Path,
    ) -> Result<()> {
        let mut numbers = BTreeMap::new();
        for disk in disks {
            self.0.entry(disk.target).or_default().insert(app_id.into());
            let number = find(disk.target).with_context(|| {
                format!(
                    "find the host's device {}:{} in the guest",
                    disk.major, disk.minor
                )
            })?;
            numbers.insert((disk.major.into(), disk.minor.into()), number);
        }
        renumber_rules(spec, &numbers);
        mount_nodes(spec, &numbers, dir)
    }

    /// Removes the disks that only this app has used. The host unplugs them once it hears that the
    /// app has ended, so the kernel must be done with them first.
    pub fn release(&mut self, app_id: &str) {
        self.0.retain(|target, apps| {
            apps.remove(app_id);
            if apps.is_empty()
                && let Ok(device) = device_dir(*target)
                && let Err(error) = fs::write(device.join("delete"), "1").context("remove a disk")
            {
                warn(&error);
            }
            !apps.is_empty()
        });
    }
}

/// Has the kernel look for the disk at `target`, and returns its number.
fn find(target: u32) -> Result<Number> {
    modules::load_driver(modules::DISKS, "virtio_scsi")?;
    let host = wait_for_device(controller)?;
    fs::write(
        format!("/sys/class/scsi_host/host{host}/scan"),
        format!("0 {target} 0"),
    )
    .context("scan the controller")?;

    let device = device_dir(target)?;
    wait_for_device(|| {
        let disk = fs::read_dir(device.join("block"))?
            .next()
            .context("it is no disk")??;
        // The disk is listed before it can be opened.
        fs::File::open(Path::new("/dev").join(disk.file_name()))?;
        let text = fs::read_to_string(disk.path().join("dev"))?;
        let (major, minor) = text.trim().split_once(':').context("it has no number")?;
        Ok((major.parse()?, minor.parse()?))
    })
}

/// Returns the kernel's number for the machine's controller. An app may have added others.
fn controller() -> Result<String> {
    for host in fs::read_dir("/sys/class/scsi_host")?.flatten() {
        let driver = fs::read_to_string(host.path().join("proc_name")).unwrap_or_default();
        if driver.trim() == "virtio_scsi" {
            return Ok(host.file_name().to_string_lossy().replace("host", ""));
        }
    }
    anyhow::bail!("there is no SCSI controller")
}

fn device_dir(target: u32) -> Result<PathBuf> {
    let address = format!("{}:0:{target}:0", controller()?);
    Ok(Path::new("/sys/bus/scsi/devices")
        .join(address)
        .canonicalize()?)
}

/// Replaces the spec's nodes for the disks with mounts of nodes in the bundle `dir`. The file server
/// creates no nodes, and one in a privileged app's `/dev` would outlast the app.
fn mount_nodes(spec: &mut Spec, numbers: &BTreeMap<Number, Number>, dir: &Path) -> Result<()> {
    let mut others = Vec::new();
    let mut mounts = oci::mounts(spec).to_vec();
    for node in oci::devices(spec) {
        let number = numbers.get(&(node.major(), node.minor()));
        let (LinuxDeviceType::B, Some(number)) = (node.typ(), number) else {
            others.push(node.clone());
            continue;
        };
        let source = dir.join(format!("device-{}", mounts.len()));
        create_node(&source, node, *number)
            .with_context(|| format!("create the device {}", node.path().display()))?;
        let mut mount = Mount::default();
        mount
            .set_destination(node.path().clone())
            .set_typ(Some("bind".into()))
            .set_source(Some(source));
        mounts.push(mount);
    }

    spec.set_mounts(Some(mounts));
    if let Some(linux) = spec.linux_mut() {
        linux.set_devices(Some(others));
    }
    Ok(())
}

fn create_node(path: &Path, like: &LinuxDevice, (major, minor): Number) -> Result<()> {
    let number = makedev(major.try_into()?, minor.try_into()?);
    mknodat(CWD, path, FileType::BlockDevice, Mode::empty(), number)?;
    std::os::unix::fs::chown(path, like.uid(), like.gid())?;
    Ok(chmod(
        path,
        Mode::from_raw_mode(like.file_mode().unwrap_or(0o666) & 0o777),
    )?)
}

/// Changes the numbers in the cgroup's rules for the disks.
fn renumber_rules(spec: &mut Spec, numbers: &BTreeMap<Number, Number>) {
    let Some(linux) = spec.linux_mut() else {
        return;
    };
    let Some(resources) = linux.resources_mut() else {
        return;
    };
    for rule in resources.devices_mut().iter_mut().flatten() {
        if rule.typ() == Some(LinuxDeviceType::B)
            && let Some(of_host) = rule.major().zip(rule.minor())
            && let Some((major, minor)) = numbers.get(&of_host)
        {
            rule.set_major(Some(*major)).set_minor(Some(*minor));
        }
    }
}
