//! The `[options]` of a virtual machine's manifest.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

const FILE_SERVERS: [&str; 2] = ["/usr/libexec/virtiofsd", "/usr/lib/qemu/virtiofsd"];
/// Where RHEL and its relatives install QEMU.
const QEMU_ON_RHEL: &str = "/usr/libexec/qemu-kvm";
const QEMU_PACKAGE: &str = if cfg!(target_arch = "aarch64") {
    "qemu-system-arm, or qemu-kvm on Fedora and RHEL"
} else {
    "qemu-system-x86, or qemu-kvm on Fedora and RHEL"
};

/// The settings of a flavour's virtual machines.
#[derive(Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Options {
    /// The key that selected this engine. It is accepted here and ignored.
    #[serde(skip_serializing)]
    pub engine: serde::de::IgnoredAny,
    /// The path of the guest's kernel.
    pub kernel: PathBuf,
    /// The path of the flavour's initramfs, to which this program is appended at each boot.
    pub initramfs: PathBuf,
    /// The directory of the modules that the guest loads on demand. It must also be among the
    /// manifest's mounts, so that apps have it.
    pub modules: Option<PathBuf>,
    /// Text to add to the kernel's command line.
    pub cmdline: String,
    /// How QEMU runs the guest's code.
    pub accel: Accelerator,
    /// The guest's memory, for a pod that has no limit of its own.
    pub memory_mib: u64,
    /// The fewest processors that a guest gets.
    pub cpus: u64,
    // The next two are written only if they are set, since earlier releases reject them.
    /// The most memory that a resize may add to what a guest has booted with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_added_memory_mib: Option<u64>,
    /// The most processors that a resize may give a guest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_cpus: Option<u64>,
    /// How long the guest may take to become ready.
    pub boot_timeout_seconds: u64,
    /// The directory in which to save each pod's whole console.
    pub console_dir: Option<PathBuf>,
    /// The path of QEMU.
    pub qemu: PathBuf,
    /// The path of the file server.
    pub virtiofsd: PathBuf,
}

/// How QEMU runs the guest's code.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Accelerator {
    /// Hardware virtualisation, through `/dev/kvm`.
    Kvm,
    /// Emulation, which is not a security boundary.
    Tcg,
}

impl Default for Options {
    fn default() -> Self {
        let usual_qemu = format!("/usr/bin/qemu-system-{}", std::env::consts::ARCH);
        Self {
            engine: serde::de::IgnoredAny,
            modules: None,
            kernel: PathBuf::new(),
            initramfs: PathBuf::new(),
            cmdline: String::new(),
            accel: Accelerator::Kvm,
            memory_mib: 512,
            cpus: 1,
            max_added_memory_mib: None,
            max_cpus: None,
            boot_timeout_seconds: 60,
            console_dir: None,
            qemu: first_installed([&usual_qemu, QEMU_ON_RHEL]),
            virtiofsd: first_installed(FILE_SERVERS),
        }
    }
}

/// Returns the first of `paths` that exists. If none does, it returns the first, for errors to name.
fn first_installed(paths: [&str; 2]) -> PathBuf {
    let installed = paths.into_iter().find(|path| Path::new(path).exists());
    installed.unwrap_or(paths[0]).into()
}

impl Options {
    /// Checks, as far as is possible without booting, that a machine can start with these options.
    pub fn check(&self) -> Result<()> {
        for (key, path) in [("kernel", &self.kernel), ("initramfs", &self.initramfs)] {
            std::fs::metadata(path).with_context(|| format!("find its {key}, {path:?}"))?;
        }
        for (key, path, package) in [
            ("qemu", &self.qemu, QEMU_PACKAGE),
            ("virtiofsd", &self.virtiofsd, "virtiofsd"),
        ] {
            std::fs::metadata(path).with_context(|| {
                format!("find its {key}, {path:?} (install the package {package})")
            })?;
        }
        if self.accel == Accelerator::Kvm {
            std::fs::File::options()
                .read(true)
                .write(true)
                .open("/dev/kvm")
                .context("open /dev/kvm")?;
        }
        Ok(())
    }
}
