//! The holder's mount namespace: the host's, but with room where CNI plugins and iptables insist on writing.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use linux::mounts::{self, Options};
use linux::paths::{self, Kind};
use rustix::mount::{MountPropagationFlags as Propagation, mount_bind, mount_change};

use crate::support::disk;

/// It exists once all is done.
const MARK: &str = "/run/.nacelle-rootless";
const CNI_STATE: &str = "/var/lib/cni";

pub fn prepare(root: &Path) -> Result<()> {
    if Path::new(MARK).exists() {
        return Ok(());
    }
    // The host's mounts keep arriving, and ours reach the pods that ask for them.
    mount_change("/", Propagation::DOWNSTREAM | Propagation::REC)?;
    if !Path::new(CNI_STATE).is_dir() {
        make_writable("/var/lib", &[])?;
        fs::create_dir(CNI_STATE)?;
    }
    let leases = root.join("cni");
    disk::private_dir(&leases)?;
    mount_bind(&leases, CNI_STATE).with_context(|| format!("mount {CNI_STATE}"))?;
    make_writable("/run", &["netns", "cni", "xtables.lock"])?;
    mount_change("/", Propagation::SHARED | Propagation::REC)?;
    Ok(fs::write(MARK, "")?)
}

/// Covers `dir` with a tmpfs that has all of its entries, but those named in `ours`.
fn make_writable(dir: &str, ours: &[&str]) -> Result<()> {
    let cover = || -> Result<()> {
        let mut entries = disk::list(Path::new(dir))?;
        entries.retain(|path| !ours.contains(&disk::name(path)));
        let take = |path: &Path| {
            fs::read_link(path).map_err(|_| {
                paths::resolve(paths::open_dir("/")?, path)
                    .map_err(Into::into)
                    .and_then(mounts::copy_tree)
            })
        };
        let taken: Vec<_> = entries.iter().map(|path| take(path)).collect();
        let tmpfs = Options::parse(["mode=755"]).create("tmpfs")?;
        mounts::attach(&tmpfs, paths::open_dir(dir)?)?;
        for (path, taken) in entries.iter().zip(taken) {
            match taken {
                Ok(target) => std::os::unix::fs::symlink(target, path)?,
                Err(Ok(tree)) => mounts::attach(
                    &tree,
                    paths::ensure(&tmpfs, path.strip_prefix(dir)?, Kind::of(&tree)?)?,
                )?,
                // It has just gone, or is closed to this user.
                Err(Err(_)) => {}
            }
        }
        Ok(())
    };
    cover().with_context(|| format!("make {dir} writable"))
}
