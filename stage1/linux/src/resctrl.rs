//! Sets an app's share of the processor's cache and memory bandwidth, through the kernel's resctrl
//! filesystem.
//!
//! A CDI device asks for a share with `intelRdt`. A process inherits its groups from its parent.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use oci_spec::runtime::{LinuxIntelRdt, Spec};
use protocol::error::OrAbsent;

const MOUNT_POINT: &str = "/sys/fs/resctrl";

/// Fails unless the resctrl filesystem is mounted.
pub fn expect_mounted() -> Result<()> {
    ensure!(
        is_mounted(),
        "intelRdt needs the resctrl filesystem, which is not mounted at {MOUNT_POINT}"
    );
    Ok(())
}

fn is_mounted() -> bool {
    Path::new(MOUNT_POINT).join("info").exists()
}

/// Puts the calling process in the groups that the spec asks for, if any, and makes them if need
/// be.
pub fn join(spec: &Spec, app_id: &str) -> Result<()> {
    if let Some(linux) = spec.linux()
        && let Some(asked) = linux.intel_rdt()
    {
        join_below(Path::new(MOUNT_POINT), asked, app_id).context("apply intelRdt")?;
    }
    Ok(())
}

/// Removes the groups that are the app's alone. One with a `closID` is the operator's, and stays.
pub fn remove_groups(app_id: &str) -> Result<()> {
    if is_mounted() {
        remove_below(Path::new(MOUNT_POINT), app_id).context("remove its resctrl groups")
    } else {
        Ok(())
    }
}

fn join_below(root: &Path, asked: &LinuxIntelRdt, app_id: &str) -> Result<()> {
    // The closID "/" is the root group.
    let name = asked.clos_id().as_deref().unwrap_or(app_id);
    let group = root.join(name.trim_start_matches('/'));
    let schemata: String = asked
        .schemata()
        .iter()
        .flatten()
        .map(|line| format!("{line}\n"))
        .collect();
    if asked.clos_id().is_some() && schemata.is_empty() {
        ensure!(
            group.is_dir(),
            "{} must exist, as no schemata are given for it",
            group.display()
        );
    }

    enter(&group)?;
    if !schemata.is_empty() {
        let path = group.join("schemata");
        fs::write(&path, &schemata)
            .with_context(|| format!("write {schemata:?} to {}", path.display()))?;
    }
    if *asked.enable_monitoring() == Some(true) {
        enter(&group.join("mon_groups").join(app_id))?;
    }
    Ok(())
}

fn enter(group: &Path) -> Result<()> {
    match fs::create_dir(group) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        created => created.with_context(|| format!("create {}", group.display()))?,
    }
    // The kernel takes 0 to mean the process that writes it.
    fs::write(group.join("tasks"), "0").with_context(|| format!("join {}", group.display()))
}

fn remove_below(root: &Path, app_id: &str) -> std::io::Result<()> {
    fs::remove_dir(root.join(app_id)).or_absent()?;
    fs::remove_dir(root.join("mon_groups").join(app_id)).or_absent()?;
    for entry in fs::read_dir(root)? {
        let group = entry?.path();
        if group.is_dir() {
            fs::remove_dir(group.join("mon_groups").join(app_id)).or_absent()?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn groups_are_made_joined_and_removed() {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path();
        let join = |asked| join_below(root, &serde_json::from_value(asked).unwrap(), "app");
        let read = |path| fs::read_to_string(root.join(path)).unwrap();

        assert!(
            join(json!({"closID": "gold"}))
                .unwrap_err()
                .to_string()
                .contains("gold must exist")
        );
        fs::create_dir_all(root.join("gold/mon_groups")).unwrap();
        join(json!({"closID": "gold", "enableMonitoring": true})).unwrap();
        join(json!({"schemata": ["L3:0=f", "MB:0=20"]})).unwrap();
        assert_eq!(
            ["gold/tasks", "gold/mon_groups/app/tasks", "app/tasks"].map(read),
            ["0"; 3]
        );
        assert_eq!(read("app/schemata"), "L3:0=f\nMB:0=20\n");

        // The kernel's own files do not keep a group from being removed.
        for file in ["gold/mon_groups/app/tasks", "app/tasks", "app/schemata"] {
            fs::remove_file(root.join(file)).unwrap();
        }
        remove_below(root, "app").unwrap();
        assert_eq!(
            ["gold", "gold/mon_groups/app", "app"].map(|path| root.join(path).exists()),
            [true, false, false]
        );
    }
}
