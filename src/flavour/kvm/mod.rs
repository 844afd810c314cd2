//! Making a flavour that runs pods on a given kernel.

mod bootable;
mod bzimage;
mod compression;
mod kernel;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use linux::cpio;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use stage1::{GUEST_MODULES, MachineOptions};

use self::bootable::Bootable;
use self::kernel::Kernel;
use super::{DEFAULT, Feature, Flavours, Manifest, is_name};
use crate::support::{disk, text};

const KERNEL: &str = "kernel";
const INITRAMFS: &str = "initramfs";

pub struct Recipe {
    pub name: String,
    pub modules: Option<PathBuf>,
    pub mounts: BTreeMap<String, String>,
    pub kaslr: bool,
    /// The manifest gets them with the flavour's own kernel and initramfs.
    pub options: MachineOptions,
}

pub struct Built {
    pub release: String,
    pub has_decompressor: bool,
}

/// The files go in a directory below `root`, so the flavour outlives the kernel's package.
pub fn build(
    flavours: &Flavours,
    root: &Path,
    Recipe {
        name,
        modules,
        mut mounts,
        kaslr,
        options,
    }: Recipe,
) -> Result<Built> {
    ensure!(
        is_name(&name) && name != DEFAULT,
        "a flavour's name has lower-case letters, digits and dashes, and is not {DEFAULT}"
    );
    let kernel = Kernel::inspect(&options.kernel, modules)?;
    let mut archive = cpio::Archive::default();
    for (place, (name, content)) in kernel.modules_to_load()?.iter().enumerate() {
        archive.add(&format!("{GUEST_MODULES}/{place:03}-{name}"), content);
    }
    let modules = kernel.modules.canonicalize().ok();
    if let Some(modules) = &modules {
        mounts
            .entry(format!("/lib/modules/{}", kernel.release))
            .or_insert_with(|| disk::to_text(modules));
    }

    let dir = root.join("flavours").join(&name);
    let Bootable {
        file,
        has_decompressor,
    } = bootable::prepare(kernel.image, kaslr)
        .with_context(|| format!("prepare the kernel {}", options.kernel.display()))?;
    let _turn = wait_for_other_builds(&root.join("flavours"))?;
    let manifest_path = flavours.manifest_path(&name);
    let options = MachineOptions {
        kernel: dir.join(KERNEL),
        initramfs: dir.join(INITRAMFS),
        modules,
        ..options
    };
    let mut table = toml::Table::from_iter([("engine".into(), "kvm".into())]);
    table.extend(toml::Table::try_from(with_edits(options, &manifest_path))?);
    let manifest = Manifest {
        executable: None,
        features: [Feature::OwnNamespaces, Feature::RecursiveReadOnly].into(),
        mounts,
        options: table,
    };
    let manifest = toml::to_string(&manifest)?;
    let files = [(KERNEL, file), (INITRAMFS, archive.finish())];
    replace_together(&dir, files, || publish(&manifest_path, manifest.as_bytes()))?;
    Ok(Built {
        release: kernel.release,
        has_decompressor,
    })
}

/// Of a manifest for our own stage1, which would know neither the file nor the line.
pub(super) fn check_options(path: &Path, text: &str, options: &toml::Table) -> Result<()> {
    let is_machine = options.get("engine").and_then(toml::Value::as_str) == Some("kvm");
    is_machine
        .then(|| parse_options(path, text))
        .transpose()
        .map(drop)
}

fn parse_options(path: &Path, text: &str) -> Result<MachineOptions> {
    #[derive(serde::Deserialize)]
    struct Typed {
        options: MachineOptions,
    }
    Ok(text::parse_toml::<Typed>(path, text)?.options)
}

/// No flag sets these keys, so what the old manifest says is the admin's choice.
fn with_edits(options: MachineOptions, manifest: &Path) -> MachineOptions {
    let Ok(Ok(old)) = text::read(manifest).map(|text| parse_options(manifest, &text)) else {
        return options;
    };
    let MachineOptions {
        memory_mib,
        cpus,
        boot_timeout_seconds,
        qemu,
        virtiofsd,
        ..
    } = old;
    MachineOptions {
        memory_mib,
        cpus,
        boot_timeout_seconds,
        qemu,
        virtiofsd,
        ..options
    }
}

fn wait_for_other_builds(dir: &Path) -> Result<File> {
    let opened = fs::create_dir_all(dir).and_then(|()| File::open(dir));
    opened
        .and_then(|file| file.lock().map(|()| file))
        .with_context(|| format!("lock {}", dir.display()))
}

/// A kernel boots only with its own modules and manifest, so a build that fails half-way must leave all as they were.
fn replace_together(
    dir: &Path,
    files: [(&str, Vec<u8>); 2],
    write_manifest: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let draft = dir.with_extension("new");
    let exchange = || {
        let exchanged =
            renameat_with(CWD, &draft, CWD, dir, RenameFlags::EXCHANGE).map_err(Into::into);
        exchanged
            .and_then(|()| disk::sync_parent(dir))
            .with_context(|| format!("replace {}", dir.display()))
    };
    let replace = || {
        disk::private_dir(&draft)?;
        files
            .iter()
            .try_for_each(|(name, content)| publish(&draft.join(name), content))?;
        disk::private_dir(dir).and_then(|()| exchange())?;
        write_manifest().or_else(|error| exchange().and(Err(error)))
    };
    let outcome = replace();
    let _ = fs::remove_dir_all(&draft);
    outcome
}

/// QEMU does not run as root.
fn publish(path: &Path, content: &[u8]) -> Result<()> {
    path.parent()
        .map(fs::create_dir_all)
        .transpose()
        .with_context(|| format!("create the directory of {}", path.display()))?;
    disk::save_bytes(path, content)?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o644))
        .with_context(|| format!("make {} readable", path.display()))
}
