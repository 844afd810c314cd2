//! Chooses SELinux labels, from the policy's defaults for containers and what a pod asks for.

use std::path::Path;
use std::sync::{Arc, Weak};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use protocol::bail_with_code;
use protocol::error::{Code, ContextWithCode};
use rustix::io::Errno;

use crate::request::{SeLinuxOptions, Security};
use crate::support::{go, text, tree};

const CATEGORIES: u64 = 1024;
/// How many levels there are, since each is a pair of different categories.
const PAIRS: u64 = CATEGORIES * (CATEGORIES - 1) / 2;

/// The host's own directories. Relabelling one of them as a volume would break the host.
const NEVER_RELABELLED: [&str; 21] = [
    "/", "/bin", "/boot", "/dev", "/etc", "/home", "/lib", "/lib64", "/media", "/opt", "/proc",
    "/root", "/run", "/sbin", "/srv", "/sys", "/tmp", "/usr", "/var", "/var/lib", "/var/log",
];

/// The labels for an app's processes and for its files.
#[derive(Debug, PartialEq)]
pub struct Contexts {
    /// A privileged app has none, so the policy starts it in its domain for such apps.
    pub process: Option<String>,
    pub files: String,
}

/// The labels that the policy gives an app that asks for nothing else.
struct Defaults {
    process: String,
    files: String,
}

/// The state of SELinux on this node.
pub struct SeLinux {
    /// The policy's defaults, or `None` if apps get no labels.
    defaults: Option<Defaults>,
    /// The levels that have been given out. Each is free again once its pod has dropped it.
    taken: Mutex<Vec<Weak<str>>>,
}

impl SeLinux {
    /// Reads the policy's defaults, if `is_enabled` says that apps are to get labels.
    pub fn probe(is_enabled: bool) -> Result<Self> {
        let defaults = if is_enabled {
            ensure!(
                linux::selinux::is_active(),
                "--selinux was given, and SELinux is not active"
            );
            Some(read_defaults()?)
        } else {
            None
        };
        Ok(Self {
            defaults,
            taken: Mutex::default(),
        })
    }

    /// Returns a pod's level, or `None` if apps get no labels.
    ///
    /// Unless the pod asks for a level, it gets a free pair of categories, which keeps it from
    /// other pods' files. The level is reserved until the last clone of the result is dropped.
    pub fn level_for(&self, requested: &SeLinuxOptions, pod_id: &str) -> Option<Arc<str>> {
        self.defaults.as_ref()?;
        let mut taken = self.taken.lock();
        taken.retain(|level| level.strong_count() > 0);

        let level: Arc<str> = if requested.level.is_empty() {
            first_free_level(pod_id, &taken)?.into()
        } else {
            requested.level.as_str().into()
        };
        taken.push(Arc::downgrade(&level));
        Some(level)
    }

    /// Reserves the level of a pod that an earlier daemon started, until its last clone is dropped.
    pub fn reserve(&self, level: &Arc<str>) {
        self.taken.lock().push(Arc::downgrade(level));
    }

    /// Returns the label for the files that a pod's apps share.
    pub fn files_label(&self, pod_level: Option<&str>) -> Option<String> {
        let defaults = self.defaults.as_ref()?;
        let level = pod_level?;
        Some(replace_parts(&defaults.files, ["", "", "", level]))
    }

    /// Returns an app's labels, if it gets any.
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
            if security.selinux != SeLinuxOptions::default() && linux::selinux::is_active() {
                go::warn_once(
                    "apps' seLinuxOptions are ignored, because the setting selinux is off",
                );
            }
            return Ok(None);
        };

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

        let level = match pod_level {
            _ if !level.is_empty() => level,
            Some(pod_level) => pod_level,
            // The pod is a virtual machine, or was started with the setting off. The policy's own
            // level would not do, because every other pod may read files that have it.
            None => return Ok(None),
        };
        let files = replace_parts(&defaults.files, [user, "", "", level]);
        check_known(&files)?;
        if security.privileged {
            return Ok(Some(Contexts {
                process: None,
                files,
            }));
        }
        let process = replace_parts(&defaults.process, [user, role, kind, level]);
        check_known(&process)?;
        Ok(Some(Contexts {
            process: Some(process),
            files,
        }))
    }
}

fn check_known(label: &str) -> Result<()> {
    if !linux::selinux::is_known(label) {
        bail_with_code!(
            InvalidArgument,
            "this node's SELinux policy has no label {label}"
        );
    }
    Ok(())
}

/// Tries each level once, from a starting point that the pod's random ID gives.
fn first_free_level(pod_id: &str, taken: &[Weak<str>]) -> Option<String> {
    let taken: Vec<Arc<str>> = taken.iter().filter_map(Weak::upgrade).collect();
    let start = u64::from_str_radix(pod_id.get(..16)?, 16).ok()? % PAIRS;
    for offset in 0..PAIRS {
        let level = nth_level((start + offset) % PAIRS);
        if !taken.iter().any(|other| **other == level) {
            return Some(level);
        }
    }
    None
}

/// Returns a level by its place in the series `c0,c1`, `c0,c2`, `c1,c2`, `c0,c3` and so on.
fn nth_level(index: u64) -> String {
    let mut low = index;
    let mut high = 1;
    while low >= high {
        low -= high;
        high += 1;
    }
    format!("s0:c{low},c{high}")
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

    let outcome = tree::set_attribute(&real_path, linux::selinux::ATTRIBUTE, label.as_bytes());
    allow_unsupported(outcome, path)
}

/// Turns the error from a filesystem that has no labels into a warning.
fn allow_unsupported(outcome: Result<()>, path: &Path) -> Result<()> {
    match outcome {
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

fn read_defaults() -> Result<Defaults> {
    let policy = read_setting("/etc/selinux/config", "SELINUXTYPE")?;
    let path = format!("/etc/selinux/{policy}/contexts/lxc_contexts");
    Ok(Defaults {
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

    fn active() -> SeLinux {
        let process = "system_u:system_r:container_t:s0".into();
        let files = "system_u:object_r:container_file_t:s0".into();
        SeLinux {
            defaults: Some(Defaults { process, files }),
            taken: Mutex::default(),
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
        let contexts = active()
            .contexts_for(&asking("spc_t", ""), Some("s0:c1,c2"))
            .unwrap()
            .unwrap();
        assert_eq!(
            contexts.process.unwrap(),
            "system_u:system_r:spc_t:s0:c1,c2"
        );
        assert_eq!(
            contexts.files,
            "system_u:object_r:container_file_t:s0:c1,c2"
        );
        assert!(
            active()
                .contexts_for(&asking("", ""), Some("s0"))
                .unwrap()
                .is_some()
        );
        // A label goes into a list of mount options, so it must not be able to add one.
        assert!(
            active()
                .contexts_for(&asking("", "s0\",upperdir=/"), None)
                .is_err()
        );
    }

    #[test]
    fn with_the_setting_off_not_even_an_app_that_asks_gets_a_label() {
        let off = SeLinux::probe(false).unwrap();
        let security = asking("container_t", "s0:c1,c2");
        assert_eq!(off.level_for(&security.selinux, &"0".repeat(64)), None);
        assert_eq!(off.contexts_for(&security, None).unwrap(), None);
    }

    #[test]
    fn an_app_gets_no_label_if_neither_it_nor_its_pod_has_a_level() {
        for security in [asking("", ""), asking("container_t", "")] {
            assert_eq!(active().contexts_for(&security, None).unwrap(), None);
        }
    }

    #[test]
    fn a_filesystem_without_labels_is_no_reason_to_fail() {
        let label = "system_u:object_r:container_file_t:s0";
        // Only root may try to set a label, so this gets the same error with a user's attribute.
        let file = Path::new("/proc/self/comm");
        let outcome = tree::set_attribute(file, "user.label", label.as_bytes());
        assert!(outcome.is_err());
        allow_unsupported(outcome, file).unwrap();
        assert!(relabel(Path::new("/proc/absent"), label).is_err());
    }

    #[test]
    fn no_two_pods_get_one_level() {
        let selinux = active();
        let level = || {
            selinux
                .level_for(&SeLinuxOptions::default(), &"0".repeat(64))
                .unwrap()
        };
        let recovered = Arc::from("s0:c0,c1");
        selinux.reserve(&recovered);

        let first = level();
        let second = level();
        assert_eq!([&*first, &*second], ["s0:c0,c2", "s0:c1,c2"]);
        drop(first);
        assert_eq!(&*level(), "s0:c0,c2");
    }

    #[test]
    fn ids_that_differ_start_from_different_levels() {
        let levels: std::collections::BTreeSet<_> = (0..2000)
            .map(|number| first_free_level(&format!("{number:016x}"), &[]))
            .collect();
        assert_eq!(levels.len(), 2000);
        assert_eq!(nth_level(PAIRS - 1), "s0:c1022,c1023");
    }
}
