//! Chooses SELinux labels, from the policy's defaults for containers and what a pod asks for.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use protocol::bail_with_code;
use protocol::error::{Code, ContextWithCode};
use rustix::io::Errno;

use crate::request::{SeLinuxOptions, Security};
use crate::support::{go, text, tree};

const CATEGORIES: u32 = 1024;

/// The host's own directories. Relabelling one of them as a volume would break the host.
const NEVER_RELABELLED: [&str; 21] = [
    "/", "/bin", "/boot", "/dev", "/etc", "/home", "/lib", "/lib64", "/media", "/opt", "/proc",
    "/root", "/run", "/sbin", "/srv", "/sys", "/tmp", "/usr", "/var", "/var/lib", "/var/log",
];

/// The labels for an app's processes and for its files.
#[derive(Debug, PartialEq)]
pub struct Contexts {
    pub process: String,
    pub files: String,
}

/// The state of SELinux on this node.
pub struct SeLinux {
    /// The policy's defaults, or `None` if SELinux is not active.
    defaults: Option<Contexts>,
    /// Whether every unprivileged app gets labels, and not only those that ask.
    labels_all: bool,
}

impl SeLinux {
    /// Finds out whether SELinux is active, and if so reads the policy's defaults.
    pub fn probe(labels_all: bool) -> Result<Self> {
        let is_active = Path::new("/sys/fs/selinux/enforce").exists()
            && Path::new("/etc/selinux/config").exists();
        ensure!(
            is_active || !labels_all,
            "--selinux was given, and SELinux is not active"
        );

        let defaults = if is_active {
            Some(read_defaults()?)
        } else {
            None
        };
        Ok(Self {
            defaults,
            labels_all,
        })
    }

    /// Returns a pod's level, or `None` if SELinux is not active.
    ///
    /// Unless the pod asks for a level, it gets a free pair of categories, which keeps it from
    /// other pods' files. `is_taken` says whether another pod has a level.
    pub fn level_for(
        &self,
        requested: &SeLinuxOptions,
        pod_id: &str,
        is_taken: impl Fn(&str) -> bool,
    ) -> Option<String> {
        self.defaults.as_ref()?;
        let start = u32::from_str_radix(pod_id.get(..5)?, 16).ok()?;
        if !requested.level.is_empty() {
            return Some(requested.level.clone());
        }

        // Try every pair once, from a starting point that the pod's ID gives.
        for index in start..start + CATEGORIES * CATEGORIES {
            let low = index / CATEGORIES % CATEGORIES;
            let high = index % CATEGORIES;
            if low < high {
                let level = format!("s0:c{low},c{high}");
                if !is_taken(&level) {
                    return Some(level);
                }
            }
        }
        None
    }

    /// Returns the label for the files that a pod's apps share.
    pub fn files_label(&self, pod_level: Option<&str>) -> Option<String> {
        let defaults = self.defaults.as_ref()?;
        let level = pod_level?;
        Some(replace_parts(&defaults.files, ["", "", "", level]))
    }

    /// Returns an app's labels, if it gets any. It gets none if SELinux is not active, as labels
    /// mean nothing there.
    pub(super) fn contexts_for(
        &self,
        security: &Security,
        pod_level: Option<&str>,
    ) -> Result<Option<Contexts>> {
        let SeLinuxOptions {
            user,
            role,
            kind,
            level,
        } = &security.selinux;
        let Some(defaults) = &self.defaults else {
            return Ok(None);
        };
        let asks_for_label = security.selinux != SeLinuxOptions::default();
        if security.privileged || !(self.labels_all || asks_for_label) {
            return Ok(None);
        }

        let has_valid_names = [user, role, kind]
            .iter()
            .all(|part| is_alphanumeric_or(part, "_.-"));
        if !has_valid_names || !is_alphanumeric_or(level, ":,.-") {
            bail_with_code!(
                InvalidArgument,
                "{:?} is not an SELinux label",
                format!("{user}:{role}:{kind}:{level}")
            );
        }

        let level = if level.is_empty() {
            pod_level.unwrap_or_default()
        } else {
            level
        };
        Ok(Some(Contexts {
            process: replace_parts(&defaults.process, [user, role, kind, level]),
            files: replace_parts(&defaults.files, [user, "", "", level]),
        }))
    }
}

/// Returns whether `text` has only ASCII letters, digits, and characters from `punctuation`.
fn is_alphanumeric_or(text: &str, punctuation: &str) -> bool {
    text.chars()
        .all(|letter| letter.is_ascii_alphanumeric() || punctuation.contains(letter))
}

/// Sets the label of `path` and of all below it. A filesystem without labels, such as NFS, is left
/// as it is.
pub fn relabel(path: &Path, label: &str) -> Result<()> {
    relabel_tree(path, label).context_with_code(Code::FailedPrecondition, || {
        format!("relabel {}", path.display())
    })
}

fn relabel_tree(path: &Path, label: &str) -> Result<()> {
    let real_path = path.canonicalize()?;
    ensure!(!is_system_directory(&real_path), "it is a system directory");

    match tree::set_attribute(&real_path, "security.selinux", label.as_bytes()) {
        Err(error) if is_unsupported(&error) => {
            go::warn_once(&format!(
                "{} is not relabelled, as its filesystem has no labels",
                path.display()
            ));
            Ok(())
        }
        outcome => outcome,
    }
}

/// Follows links in the list's names too, as `/bin` is a link to `/usr/bin` on most hosts.
fn is_system_directory(real_path: &Path) -> bool {
    NEVER_RELABELLED
        .iter()
        .filter_map(|directory| Path::new(directory).canonicalize().ok())
        .any(|directory| directory == real_path)
}

fn is_unsupported(error: &anyhow::Error) -> bool {
    error.downcast_ref().and_then(Errno::from_io_error) == Some(Errno::NOTSUP)
}

/// Replaces the user, role, type and level of a label. An empty change keeps that part.
fn replace_parts(label: &str, changes: [&str; 4]) -> String {
    let parts: Vec<_> = label
        .splitn(4, ':')
        .zip(changes)
        .map(|(old, new)| if new.is_empty() { old } else { new })
        .collect();
    parts.join(":")
}

fn read_defaults() -> Result<Contexts> {
    let policy = read_setting("/etc/selinux/config", "SELINUXTYPE")?;
    let path = format!("/etc/selinux/{policy}/contexts/lxc_contexts");
    Ok(Contexts {
        process: read_setting(&path, "process")?,
        files: read_setting(&path, "file")?,
    })
}

/// Returns the first value of `key`, without quotes, from a file of `KEY=VALUE` lines.
fn read_setting(path: &str, key: &str) -> Result<String> {
    let text = text::read(Path::new(path)).with_context(|| format!("read {path}"))?;
    let (_, value) = text
        .lines()
        .filter_map(|line| line.split_once('='))
        .find(|(name, _)| name.trim() == key)
        .with_context(|| format!("{path} has no {key}"))?;
    Ok(value.trim().trim_matches('"').to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn active(labels_all: bool) -> SeLinux {
        let process = "system_u:system_r:container_t:s0".into();
        let files = "system_u:object_r:container_file_t:s0".into();
        SeLinux {
            defaults: Some(Contexts { process, files }),
            labels_all,
        }
    }

    fn asking(kind: &str, level: &str) -> Security {
        Security {
            selinux: SeLinuxOptions {
                kind: kind.into(),
                level: level.into(),
                ..SeLinuxOptions::default()
            },
            ..Security::default()
        }
    }

    #[test]
    fn a_system_directory_is_known_behind_its_link() {
        for name in ["/", "/etc", "/bin", "/lib", "/sbin"] {
            let real_path = Path::new(name).canonicalize().unwrap();
            assert!(is_system_directory(&real_path), "{name}");
        }
        assert!(!is_system_directory(Path::new("/var/lib/kubelet")));
    }

    #[test]
    fn what_is_asked_replaces_that_part_of_the_default() {
        let contexts = active(false)
            .contexts_for(&asking("spc_t", ""), Some("s0:c1,c2"))
            .unwrap()
            .unwrap();
        assert_eq!(contexts.process, "system_u:system_r:spc_t:s0:c1,c2");
        assert_eq!(
            contexts.files,
            "system_u:object_r:container_file_t:s0:c1,c2"
        );
        assert_eq!(
            active(false)
                .contexts_for(&asking("", ""), Some("s0"))
                .unwrap(),
            None
        );
        assert!(
            active(true)
                .contexts_for(&asking("", ""), Some("s0"))
                .unwrap()
                .is_some()
        );
        // A label goes into a list of mount options, so it must not be able to add one.
        assert!(
            active(true)
                .contexts_for(&asking("", "s0\",upperdir=/"), None)
                .is_err()
        );
    }

    #[test]
    fn a_filesystem_without_labels_is_no_reason_to_fail() {
        let label = "system_u:object_r:container_file_t:s0";
        assert!(
            tree::set_attribute(
                Path::new("/proc/version"),
                "security.selinux",
                label.as_bytes()
            )
            .is_err()
        );
        relabel(Path::new("/proc/version"), label).unwrap();
        assert!(relabel(Path::new("/proc/absent"), label).is_err());
    }

    #[test]
    fn no_two_pods_get_one_level() {
        let level = |taken: &'static str| {
            active(true)
                .level_for(&SeLinuxOptions::default(), "00405", move |level| {
                    level == taken
                })
                .unwrap()
        };
        assert_eq!([level(""), level("s0:c1,c5")], ["s0:c1,c5", "s0:c1,c6"]);
    }
}
