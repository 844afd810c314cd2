//! Gives the host's block devices to the guest, as SCSI disks that QEMU emulates.
//!
//! QEMU gets only a descriptor, which is read-only if the volume is. A SCSI disk can be unplugged
//! without the guest's consent, so the guest cannot keep a device that its apps are done with.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use protocol::error::{Code, ContextWithCode, warn};
use protocol::{Disk, bail_with_code};
use rustix::fs::{self, FileType, Mode, OFlags};
use serde_json::json;

use super::monitor::Monitor;
use super::qemu::DISK_CONTROLLER;
use crate::kvm::messages::AttachedDisk;

/// How many targets the controller has.
const MAX_DISKS: u32 = 256;
const CLOSE_INTERVAL: Duration = Duration::from_millis(100);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(60);

/// The disks that the machine has.
#[derive(Default)]
pub struct Disks {
    plugged: Vec<Plugged>,
    /// The disks that have been unplugged and that QEMU still has open, each with the time to give
    /// up at. QEMU first finishes their requests.
    closing: Vec<(String, Instant)>,
    next_close: Option<Instant>,
    last_number: u64,
}

struct Plugged {
    /// QEMU's name both for the disk and for the open device behind it.
    name: String,
    place: AttachedDisk,
    writable: bool,
    /// The IDs of the apps that use it. They share one disk, and so one cache in the guest.
    apps: BTreeSet<String>,
}

/// Opens a device of the host. This can block, so only a helper may call it.
pub fn open(disk: &Disk) -> Result<OwnedFd> {
    open_checked(disk).context_with_code(Code::InvalidArgument, || {
        format!("open the device {}", disk.host_path)
    })
}

fn open_checked(disk: &Disk) -> Result<OwnedFd> {
    let handle = fs::open(
        &disk.host_path,
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    let stat = fs::fstat(&handle)?;
    ensure!(
        FileType::from_raw_mode(stat.st_mode) == FileType::BlockDevice
            && stat.st_rdev == fs::makedev(disk.major, disk.minor),
        "it is no longer the block device {}:{}",
        disk.major,
        disk.minor
    );
    let access = if disk.writable {
        OFlags::RDWR
    } else {
        OFlags::RDONLY
    };
    // The guest has a cache of its own, and a second one would count against the pod's memory.
    let flags = access | OFlags::DIRECT | OFlags::CLOEXEC;
    Ok(fs::open(
        linux::paths::through_proc(&handle),
        flags,
        Mode::empty(),
    )?)
}

impl Disks {
    /// Gives an app a disk, which is plugged in unless the guest has it already.
    pub fn attach(
        &mut self,
        monitor: &mut Monitor,
        app_id: &str,
        disk: &Disk,
        device: &OwnedFd,
    ) -> Result<AttachedDisk> {
        for plugged in &mut self.plugged {
            let is_same = (plugged.place.major, plugged.place.minor) == (disk.major, disk.minor);
            if is_same && plugged.writable == disk.writable {
                plugged.apps.insert(app_id.into());
                return Ok(plugged.place);
            }
        }

        let is_free = |target: &u32| {
            self.plugged
                .iter()
                .all(|other| other.place.target != *target)
        };
        let Some(target) = (0..MAX_DISKS).find(is_free) else {
            bail_with_code!(
                ResourceExhausted,
                "the guest has reached its limit of {MAX_DISKS} disks"
            );
        };
        self.last_number += 1;
        let name = format!("disk{}", self.last_number);
        let block_size = fs::ioctl_blksszget(device).context("read its block size")?;

        hand_over(monitor, &name, device, disk.writable)?;
        let added = monitor.run(
            "device_add",
            json!({
                "driver": "scsi-hd",
                "id": name,
                "drive": name,
                "bus": format!("{DISK_CONTROLLER}.0"),
                "scsi-id": target,
                "lun": 0,
                "logical_block_size": block_size,
                "physical_block_size": block_size,
                // By default, a full thin volume would pause the whole machine.
                "werror": "report",
            }),
        );
        if let Err(error) = added {
            self.close_soon(name);
            return Err(error);
        }

        let place = AttachedDisk {
            major: disk.major,
            minor: disk.minor,
            target,
        };
        self.plugged.push(Plugged {
            name,
            place,
            writable: disk.writable,
            apps: [app_id.into()].into(),
        });
        Ok(place)
    }

    /// Unplugs the disks that only this app has used.
    pub fn release(&mut self, monitor: &mut Monitor, app_id: &str) {
        for mut plugged in std::mem::take(&mut self.plugged) {
            plugged.apps.remove(app_id);
            if !plugged.apps.is_empty() {
                self.plugged.push(plugged);
                continue;
            }
            if let Err(error) = monitor.run("device_del", json!({"id": plugged.name})) {
                warn(&error.context("take a disk from the guest"));
            }
            self.close_soon(plugged.name);
        }
    }

    fn close_soon(&mut self, name: String) {
        self.closing.push((name, Instant::now() + CLOSE_TIMEOUT));
        self.next_close = Some(Instant::now());
    }

    /// Returns when [`Self::close_unplugged`] next has something to do.
    pub fn due(&self) -> Option<Instant> {
        self.next_close
    }

    /// Has QEMU close the devices of the disks that have been unplugged.
    pub fn close_unplugged(&mut self, monitor: &mut Monitor) {
        for (name, deadline) in std::mem::take(&mut self.closing) {
            match monitor.run("blockdev-del", json!({"node-name": name})) {
                Ok(_) => {}
                Err(_) if Instant::now() < deadline => self.closing.push((name, deadline)),
                Err(error) => warn(&error.context("close a device that the guest has had")),
            }
        }
        self.next_close = None;
        if !self.closing.is_empty() {
            self.next_close = Some(Instant::now() + CLOSE_INTERVAL);
        }
    }
}

/// Sends QEMU the open device, which it knows as `name` from then on.
fn hand_over(monitor: &mut Monitor, name: &str, device: &OwnedFd, writable: bool) -> Result<()> {
    let answer = monitor.run_with("add-fd", json!({}), &[device.as_fd()])?;
    let set = answer["fdset-id"]
        .as_u64()
        .context("QEMU gave no number for the device")?;
    let added = monitor.run(
        "blockdev-add",
        json!({
            "driver": "host_device",
            "node-name": name,
            "filename": format!("/dev/fdset/{set}"),
            "read-only": !writable,
            "cache": {"direct": true},
            "discard": "unmap",
            "locking": "off",
        }),
    );
    // QEMU has made a copy of the descriptor by now.
    monitor.run("remove-fd", json!({"fdset-id": set}))?;
    added.map(drop)
}
