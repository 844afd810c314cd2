//! Draws an app's volumes.

use super::Chooser;
use crate::twin::generated::case::{Access, AppChoice, Propagation};
use crate::twin::generated::scratch;

/// Folders and files of the host, each with the destinations where Helm charts commonly mount it.
/// They are only ever mounted read-only.
const HOST_PATHS: [(&str, &[&str]); 13] = [
    ("/", &["/host", "/host", "/rootfs", "/"]),
    ("/dev", &["/dev", "/host/dev"]),
    ("/dev/shm", &["/dev/shm"]),
    ("/dev/null", &["/dev/zero", "/etc/hosts", "/proc/meminfo"]),
    ("/proc", &["/proc", "/host/proc"]),
    ("/proc/sys", &["/host/proc/sys", "/proc/sys"]),
    (
        "/proc/sys/kernel/ns_last_pid",
        &["/proc/sys/kernel/ns_last_pid"],
    ),
    ("/sys", &["/sys", "/host/sys"]),
    ("/sys/fs", &["/sys/fs"]),
    ("/sys/fs/cgroup", &["/sys/fs/cgroup", "/host/sys/fs/cgroup"]),
    ("/sys/kernel", &["/sys/kernel"]),
    ("/etc", &["/etc", "/host/etc"]),
    ("/run", &["/run", "/var/run", "/host/run"]),
];

const DIRECTORY_DESTINATIONS: [&str; 16] = [
    "/data",
    "/data",
    "/data/",
    "/data/a",
    "/data/a/b",
    "/data/b",
    "/data/b/../c",
    "/tmp",
    "/run",
    "/var/run/app",
    "/etc",
    "/dev",
    "/dev/shm",
    "/dev/extra",
    "/sys",
    "/sys/fs/cgroup",
];
const FILE_DESTINATIONS: [&str; 8] = [
    "/data/file",
    "/data/a/file",
    "/etc/hosts",
    "/etc/resolv.conf",
    "/etc/hostname",
    "/etc/passwd",
    "/proc/cpuinfo",
    "/proc/version",
];

impl Chooser {
    /// Draws up to four volumes, and adds those that can be compared and are safe for the node.
    pub(super) fn add_volumes(
        &mut self,
        app: &mut Vec<AppChoice>,
        has_user_namespace: bool,
        is_privileged: bool,
    ) {
        // In a user namespace each volume is idmapped, which the host's kernel filesystems cannot
        // be.
        let may_be_host_path = !has_user_namespace;
        let may_be_bidirectional = is_privileged && !has_user_namespace;
        for _ in 0..self.pick(&[0, 1, 1, 2, 3, 4]) {
            let volume = self.volume(may_be_host_path, may_be_bidirectional);
            if !app
                .iter()
                .any(|earlier| share_a_bidirectional_source(earlier, &volume))
            {
                app.push(volume);
            }
        }
        remove_volumes_that_would_cover_host_paths(app);
    }

    fn volume(&mut self, may_be_host_path: bool, may_be_bidirectional: bool) -> AppChoice {
        let is_host_path = may_be_host_path && self.one_in(2);
        let (source, destinations): (&str, &[&str]) = if is_host_path {
            self.pick(&HOST_PATHS)
        } else if self.one_in(4) {
            (self.pick(&scratch::FILES), &FILE_DESTINATIONS)
        } else {
            (self.pick(&scratch::DIRECTORIES), &DIRECTORY_DESTINATIONS)
        };
        let destination = self.text(destinations);
        let propagation = match self.0.u32(..6) {
            0 | 1 if may_be_bidirectional => Propagation::Bidirectional,
            2 => Propagation::FromHost,
            _ => Propagation::Private,
        };
        let access = match self.0.u32(..6) {
            0 if propagation == Propagation::Private => Access::RecursivelyReadOnly,
            2.. if !is_host_path => Access::Writable,
            _ => Access::ReadOnly,
        };
        AppChoice::Volume {
            source: source.into(),
            destination,
            access,
            propagation,
        }
    }
}

/// Removes each volume that is inside a bidirectional volume of one of the host's own paths. Its
/// mount would propagate to the node, and covering a part of `/run` or `/sys` there would break the
/// node.
fn remove_volumes_that_would_cover_host_paths(app: &mut Vec<AppChoice>) {
    let mut shared = Vec::new();
    for choice in app.iter() {
        if let AppChoice::Volume {
            source,
            destination,
            propagation: Propagation::Bidirectional,
            ..
        } = choice
            && !source.starts_with("/var/twin")
        {
            shared.push((choice.clone(), destination.replace("/var/run", "/run")));
        }
    }
    for (volume, top) in shared {
        app.retain(|other| match other {
            AppChoice::Volume { destination, .. } if *other != volume => {
                !destination.replace("/var/run", "/run").starts_with(&top)
            }
            _ => true,
        });
    }
}

/// Returns whether both choices are volumes of the same directory, and at least one is
/// bidirectional. containerd then copies the mounts inside the first once more for the second, in
/// ways that no rule in the list of differences could describe.
fn share_a_bidirectional_source(first: &AppChoice, second: &AppChoice) -> bool {
    if !is_bidirectional(first) && !is_bidirectional(second) {
        return false;
    }
    resolved_source(first) == resolved_source(second)
}

fn is_bidirectional(choice: &AppChoice) -> bool {
    matches!(
        choice,
        AppChoice::Volume {
            propagation: Propagation::Bidirectional,
            ..
        }
    )
}

/// Returns a volume's source with the scratch directory's symlink resolved, or `None` if the choice
/// is not a volume.
fn resolved_source(choice: &AppChoice) -> Option<String> {
    match choice {
        AppChoice::Volume { source, .. } => Some(source.replace("/link", "/full")),
        _ => None,
    }
}
