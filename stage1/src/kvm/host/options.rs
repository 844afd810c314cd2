//! The `[options]` of a virtual machine's manifest.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

const FILE_SERVERS: [&str; 2] = ["/usr/libexec/virtiofsd", "/usr/lib/qemu/virtiofsd"];

#[derive(Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Options {
    /// It has chosen these options already.
    #[serde(skip_serializing)]
    pub engine: serde::de::IgnoredAny,
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
    /// Those that the guest loads on demand. Apps must have this directory among the manifest's mounts.
    pub modules: Option<PathBuf>,
    /// Added to the kernel's command line.
    pub cmdline: String,
    pub accel: Accelerator,
    /// For a pod that has no limit of its own.
    pub memory_mib: u64,
    pub cpus: u64,
    pub boot_timeout_seconds: u64,
    /// Where each pod's whole console is saved.
    pub console_dir: Option<PathBuf>,
    pub qemu: PathBuf,
    pub virtiofsd: PathBuf,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Accelerator {
    Kvm,
    /// Emulation, which is no security boundary.
    Tcg,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            engine: serde::de::IgnoredAny,
            modules: None,
            kernel: PathBuf::new(),
            initramfs: PathBuf::new(),
            cmdline: String::new(),
            accel: Accelerator::Kvm,
            memory_mib: 512,
            cpus: 1,
            boot_timeout_seconds: 60,
            console_dir: None,
            qemu: format!("/usr/bin/qemu-system-{}", std::env::consts::ARCH).into(),
            virtiofsd: FILE_SERVERS
                .into_iter()
                .find(|path| Path::new(path).exists())
                .unwrap_or(FILE_SERVERS[0])
                .into(),
        }
    }
}

impl Options {
    /// As far as can be told without booting.
    pub fn check(&self) -> Result<()> {
        for (key, path) in [
            ("kernel", &self.kernel),
            ("initramfs", &self.initramfs),
            ("qemu", &self.qemu),
            ("virtiofsd", &self.virtiofsd),
        ] {
            std::fs::metadata(path).with_context(|| format!("find its {key}, {path:?}"))?;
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
