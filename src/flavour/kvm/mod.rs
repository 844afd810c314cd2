//! Builds a flavour that runs pods in virtual machines, on a given kernel.

mod bootable;
mod bzimage;
mod compression;
mod kernel;
mod removal;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use linux::cpio;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use stage1::{MachineOptions, guest_modules};

use self::bootable::Bootable;
use self::kernel::Kernel;
pub use self::removal::{built_names, remove};
use super::{DEFAULT, Feature, Flavours, Manifest, is_name};
use crate::support::{disk, text};

const KERNEL: &str = "kernel";
const INITRAMFS: &str = "initramfs";

/// What to build a flavour from.
pub struct BuildOptions {
    pub name: String,
    /// The directory of the kernel's modules. The default is `/lib/modules/RELEASE`.
    pub modules: Option<PathBuf>,
    /// Host paths that every app sees read-only, keyed by their paths in the app.
    pub mounts: BTreeMap<String, String>,
    /// Whether to keep the bzImage, so that the kernel can start at a random address.
    pub kaslr: bool,
    /// The manifest's options. `kernel` is the kernel to build from. In the manifest, it and
    /// `initramfs` name the flavour's own files.
    pub options: MachineOptions,
}

/// What a build found out about the kernel.
pub struct Built {
    pub release: String,
    /// Whether the flavour keeps the kernel as a bzImage.
    pub has_decompressor: bool,
}

/// Writes a flavour's kernel, initramfs and manifest. The files are copied to a directory below
/// `root`, so that the flavour outlives the kernel's package.
pub fn build(flavours: &Flavours, root: &Path, build_options: BuildOptions) -> Result<Built> {
    let BuildOptions {
        name,
        modules,
        mut mounts,
        kaslr,
        options,
    } = build_options;
    ensure!(
        is_name(&name) && name != DEFAULT,
        "a flavour's name has lower-case letters, digits and dashes, and is not {DEFAULT}"
    );

    let kernel = Kernel::inspect(&options.kernel, modules)?;
    let initramfs = archive_modules(&kernel)?;
    let modules = kernel.modules.canonicalize().ok();
    if let Some(modules) = &modules {
        mounts
            .entry(format!("/lib/modules/{}", kernel.release))
            .or_insert_with(|| disk::to_text(modules));
    }
    let Bootable {
        file,
        has_decompressor,
    } = bootable::prepare(kernel.image, kaslr)
        .with_context(|| format!("prepare the kernel {}", options.kernel.display()))?;

    let _lock = wait_for_other_builds(&root.join("flavours"))?;
    let dir = root.join("flavours").join(&name);
    let manifest_path = flavours.manifest_path(&name);
    let options = MachineOptions {
        kernel: dir.join(KERNEL),
        initramfs: dir.join(INITRAMFS),
        modules,
        ..options
    };
    let manifest = manifest_text(keep_manual_edits(options, &manifest_path), mounts)?;

    let files = [(KERNEL, file), (INITRAMFS, initramfs.finish())];
    replace_together(&dir, &files, &manifest_path, &manifest)?;
    Ok(Built {
        release: kernel.release,
        has_decompressor,
    })
}

/// Returns an archive of the modules that a guest loads. Those of each directory are numbered in
/// the order to load them.
fn archive_modules(kernel: &Kernel) -> Result<cpio::Archive> {
    let mut archive = cpio::Archive::default();
    for (dir, modules) in [
        (guest_modules::AT_BOOT, kernel.modules_to_load()?),
        (
            guest_modules::MEMORY,
            kernel.later_modules(&["virtio_mem"])?,
        ),
        (
            guest_modules::DISKS,
            kernel.later_modules(&["virtio_scsi", "sd_mod"])?,
        ),
    ] {
        for (index, (name, content)) in modules.iter().enumerate() {
            archive.add(&format!("{dir}/{index:03}-{name}"), content);
        }
    }
    Ok(archive)
}

fn manifest_text(options: MachineOptions, mounts: BTreeMap<String, String>) -> Result<String> {
    let mut table = toml::Table::from_iter([("engine".into(), "kvm".into())]);
    table.extend(toml::Table::try_from(options)?);
    let manifest = Manifest {
        executable: None,
        features: [Feature::OwnNamespaces, Feature::RecursiveReadOnly].into(),
        mounts,
        options: table,
    };
    Ok(toml::to_string(&manifest)?)
}

/// Checks the kvm options in a manifest for nacelle's own stage1. An error from the stage1 itself
/// could name neither the file nor the line.
pub(super) fn check_options(path: &Path, text: &str, options: &toml::Table) -> Result<()> {
    if options.get("engine").and_then(toml::Value::as_str) == Some("kvm") {
        parse_options(path, text)?;
    }
    Ok(())
}

fn parse_options(path: &Path, text: &str) -> Result<MachineOptions> {
    #[derive(serde::Deserialize)]
    struct Typed {
        options: MachineOptions,
    }
    Ok(text::parse_toml::<Typed>(path, text)?.options)
}

/// Copies the keys that no flag sets from the old manifest, since their values there are the
/// administrator's choice.
fn keep_manual_edits(options: MachineOptions, manifest: &Path) -> MachineOptions {
    let Ok(text) = text::read(manifest) else {
        return options;
    };
    let Ok(old) = parse_options(manifest, &text) else {
        return options;
    };
    MachineOptions {
        memory_mib: old.memory_mib,
        cpus: old.cpus,
        max_added_memory_mib: old.max_added_memory_mib,
        max_cpus: old.max_cpus,
        boot_timeout_seconds: old.boot_timeout_seconds,
        qemu: old.qemu,
        virtiofsd: old.virtiofsd,
        ..options
    }
}

/// Creates and locks `dir`. The lock lasts until the returned file is closed.
fn wait_for_other_builds(dir: &Path) -> Result<File> {
    let action = || format!("lock {}", dir.display());
    fs::create_dir_all(dir).with_context(action)?;
    let file = File::open(dir).with_context(action)?;
    file.lock().with_context(action)?;
    Ok(file)
}

/// Replaces the files in `dir` and the manifest, or neither. A kernel boots only with its own
/// modules and manifest, so a build that fails half-way must leave them all as they were.
fn replace_together(
    dir: &Path,
    files: &[(&str, Vec<u8>)],
    manifest_path: &Path,
    manifest: &str,
) -> Result<()> {
    let staging = dir.with_extension("new");
    let outcome = stage_and_exchange(&staging, dir, files, manifest_path, manifest);
    let _ = fs::remove_dir_all(&staging);
    outcome
}

fn stage_and_exchange(
    staging: &Path,
    dir: &Path,
    files: &[(&str, Vec<u8>)],
    manifest_path: &Path,
    manifest: &str,
) -> Result<()> {
    disk::create_private_dir(staging)?;
    for (name, content) in files {
        save_readable(&staging.join(name), content)?;
    }
    disk::create_private_dir(dir)?;
    exchange(staging, dir)?;

    if let Err(error) = save_readable(manifest_path, manifest.as_bytes()) {
        // Put the old files back.
        exchange(staging, dir)?;
        return Err(error);
    }
    Ok(())
}

/// Swaps two directories, atomically and durably.
fn exchange(staging: &Path, dir: &Path) -> Result<()> {
    let action = || format!("replace {}", dir.display());
    renameat_with(CWD, staging, CWD, dir, RenameFlags::EXCHANGE)
        .map_err(io::Error::from)
        .with_context(action)?;
    disk::sync_parent(dir).with_context(action)
}

/// Saves a file that everyone may read, since QEMU does not run as root.
fn save_readable(path: &Path, content: &[u8]) -> Result<()> {
    if let Some(parent) = path.parent() {
        fs::create_dir_all(parent)
            .with_context(|| format!("create the directory of {}", path.display()))?;
    }
    disk::save_bytes(path, content)?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o644))
        .with_context(|| format!("make {} readable", path.display()))
}
