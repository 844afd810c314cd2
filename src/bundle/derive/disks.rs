//! Lists the host's block devices that an app's guest must be given.

use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use oci_spec::runtime::Spec;
use protocol::error::{Code, ContextWithCode};
use protocol::{Disk, oci};

use crate::request::AppConfig;

/// Returns a disk for each of the request's devices that is still in the spec. Whether it is
/// writable comes from the request, since a privileged app's spec allows everything.
pub fn list(app: &AppConfig, spec: &Spec) -> Result<Vec<Disk>> {
    let mut disks: Vec<Disk> = Vec::new();
    for device in &app.devices {
        let metadata = std::fs::metadata(&device.host_path)
            .context_with_code(Code::InvalidArgument, || {
                format!("add the device {}", device.host_path)
            })?;
        let major = rustix::fs::major(metadata.rdev());
        let minor = rustix::fs::minor(metadata.rdev());
        let writable = device.permissions.is_empty() || device.permissions.contains('w');

        let mut nodes = oci::devices(spec).iter();
        if !nodes.any(|node| (node.major(), node.minor()) == (major.into(), minor.into())) {
            continue;
        }
        match disks
            .iter_mut()
            .find(|disk| (disk.major, disk.minor) == (major, minor))
        {
            Some(same) => same.writable |= writable,
            None => disks.push(Disk {
                host_path: device.host_path.clone(),
                major,
                minor,
                writable,
            }),
        }
    }
    Ok(disks)
}
