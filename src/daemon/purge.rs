//! Removes the pods, the store and whatever else a daemon has made. It runs in place of a daemon.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::listeners::Listeners;
use super::socket::SocketFile;
use super::{Config, Directories, enter_rootless, open_services, raise_open_file_limit};
use crate::flavour::kvm;
use crate::rootless::Rootless;
use crate::support::tree;
use crate::{network, pod};

/// What nacelle makes in its root. An operator may have put other things there. `format` is last, so
/// that a purge that was interrupted can be repeated.
const IN_ROOT: [&str; 11] = [
    "pods",
    "images",
    "layers",
    "drafts",
    "damaged",
    "volumes",
    "sub-paths",
    "flavours",
    "pod-cidr.json",
    "last-state",
    "format",
];
/// What nacelle makes in its state directory, apart from the sockets that it listens on.
const IN_STATE: [&str; 3] = ["supervisors", "stage1", "config.json"];

/// Returns whether a daemon has used the root. Fails if that daemon had another state directory,
/// since the root is then only the default, and not the one that the user means.
pub fn has_store(config: &Config) -> Result<bool> {
    if let Ok(state) = config.root.join("last-state").read_link() {
        ensure!(
            state == config.state,
            "the store in {} belongs to the daemon with --state {}",
            config.root.display(),
            state.display()
        );
    }
    Ok(config.root.join("format").exists())
}

/// Removes everything, and returns a sentence about each thing that it has left. The process must
/// have only one thread.
pub fn purge(config: &Config) -> Result<Vec<String>> {
    raise_open_file_limit()?;
    let dirs = Directories::claim(&config.root, &config.state)?;
    let rootless = enter_rootless(config)?;
    dirs.prepare()?;

    let runtime = tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .build()?;
    let mut left = runtime.block_on(remove_pods_and_host_state(config, &dirs, &rootless))?;
    drop(runtime);

    let flavours = config.flavours()?;
    for name in kvm::built_names(&config.root)? {
        kvm::remove(&flavours, &config.root, &name)?;
    }
    if let Some(rootless) = rootless {
        rootless.end(&config.state)?;
        tree::remove(&config.root.join("cni"))?;
    }
    remove_entries(&config.root, &IN_ROOT)?;
    remove_entries(&config.state, &IN_STATE)?;
    for dir in [&config.state, &config.root] {
        if let Err(error) = std::fs::remove_dir(dir)
            && dir.exists()
        {
            left.push(format!("left the directory {}: {error}", dir.display()));
        }
    }
    Ok(left)
}

async fn remove_pods_and_host_state(
    config: &Config,
    dirs: &Directories,
    rootless: &Option<Arc<Rootless>>,
) -> Result<Vec<String>> {
    let services = open_services(config, dirs, config.flavours()?, rootless)?;
    pod::recover(services.pods.clone(), services.images.clone()).await?;

    let mut left = Vec::new();
    for pod in services.index.pods() {
        left.extend(services.pods.stop_abandoning_network(&pod).await?);
        services.pods.remove(&pod).await?;
    }

    // A daemon that was killed has left its sockets. Listening replaces those that nobody serves.
    let listeners = Listeners::open(config, rootless.is_some())?;
    listeners.files.iter().try_for_each(SocketFile::remove)?;

    services.launcher.remove_program()?;
    services.launcher.remove_default_parents().await?;
    if rootless.is_none() {
        network::own_bridge::remove().context("remove the command line's network")?;
    }
    Ok(left)
}

fn remove_entries(dir: &Path, names: &[&str]) -> Result<()> {
    for name in names {
        tree::remove(&dir.join(name))?;
    }
    Ok(())
}
