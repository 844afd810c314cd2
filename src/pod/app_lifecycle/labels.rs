//! Gives an app's volumes the SELinux label with which it may use them.

use std::path::Path;

use anyhow::Result;
use oci_spec::runtime::Spec;
use protocol::{bundle, oci};

use crate::bundle::{pod_file, selinux};
use crate::pod::{App, Pod};
use crate::request::{AppConfig, Volume, real_path};
use crate::support::text;

impl App {
    /// Labels a part of a volume that has just been mounted, if it asks for that. This blocks.
    pub fn relabel_sub_path(&self, volume: &Volume) -> Result<()> {
        let spec: Spec = text::read_json(&self.bundle().join(bundle::CONFIG))?;
        match oci::mount_label(&spec) {
            Some(label) if volume.relabel => relabel_volume(volume, label),
            _ => Ok(()),
        }
    }
}

/// Sets an SELinux label on the volumes that ask for it, and on the pod's files for `/etc`.
pub(super) fn relabel_files(pod: &Pod, config: &AppConfig, label: &str) -> Result<()> {
    for volume in &config.volumes {
        // A part of a volume is there only once the app is about to start.
        let is_sub_path = Path::new(&volume.host_path).starts_with(pod.sub_paths_dir());
        if volume.relabel && volume.image.is_none() && !is_sub_path {
            relabel_volume(volume, label)?;
        }
    }
    for name in pod_file::ALL {
        selinux::relabel(&pod.dir.join(name), label)?;
    }
    Ok(())
}

fn relabel_volume(volume: &Volume, label: &str) -> Result<()> {
    let path = Path::new(&volume.host_path);
    // Otherwise a path into another app would relabel the host's files of the same name.
    if path.exists() {
        real_path(path)?;
    }
    if !volume.shares_label {
        return selinux::relabel(path, label);
    }
    let without_level: Vec<_> = label.split(':').take(3).collect();
    selinux::relabel(path, &format!("{}:s0", without_level.join(":")))
}
