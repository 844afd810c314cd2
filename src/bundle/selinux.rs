//! SELinux labels, from the policy's defaults for containers and what a pod asks for.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use protocol::bail_with_code;
use protocol::error::{Code, ContextWithCode};
use rustix::io::Errno;

use crate::request::{SeLinuxOptions, Security};
use crate::support::{go, text, tree};

const CATEGORIES: u32 = 1024;
/// A volume here is the host's own, and relabelling it would break the host.
const NEVER_RELABELLED: &str = "/ /bin /boot /dev /etc /home /lib /lib64 /media /opt /proc /root /run /sbin /srv /sys /tmp /usr /var /var/lib /var/log";

#[derive(Debug, PartialEq)]
pub struct Contexts {
    pub process: String,
    pub files: String,
}

pub struct SeLinux {
    /// The policy's defaults, where SELinux is active.
    defaults: Option<Contexts>,
    labels_all: bool,
}

impl SeLinux {
    pub fn probe(labels_all: bool) -> Result<Self> {
        let is_active = Path::new("/sys/fs/selinux/enforce").exists()
            && Path::new("/etc/selinux/config").exists();
        ensure!(
            is_active || !labels_all,
            "--selinux was given, and SELinux is not active"
        );
        Ok(Self {
            defaults: is_active.then(read_defaults).transpose()?,
            labels_all,
        })
    }

    /// Two categories, which keep the pod from others' files. `is_taken` knows the other pods' levels.
    pub fn level_for(
        &self,
        asked: &SeLinuxOptions,
        pod_id: &str,
        is_taken: impl Fn(&str) -> bool,
    ) -> Option<String> {
        self.defaults.as_ref()?;
        let start = u32::from_str_radix(pod_id.get(..5)?, 16).ok()?;
        let pairs = (start..start + CATEGORIES * CATEGORIES)
            .map(|index| (index / CATEGORIES % CATEGORIES, index % CATEGORIES));
        let mut levels = pairs
            .filter(|(low, high)| low < high)
            .map(|(low, high)| format!("s0:c{low},c{high}"));
        Some(asked.level.clone())
            .filter(|level| !level.is_empty())
            .or_else(|| levels.find(|level| !is_taken(level)))
    }

    /// For what a pod's apps share.
    pub fn files_label(&self, pod_level: Option<&str>) -> Option<String> {
        Some(with(
            &self.defaults.as_ref()?.files,
            ["", "", "", pod_level?],
        ))
    }

    /// Where SELinux is not active, labels mean nothing and there are none.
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
        let is_wanted = !security.privileged
            && (self.labels_all || security.selinux != SeLinuxOptions::default());
        let Some(defaults) = self.defaults.as_ref().filter(|_| is_wanted) else {
            return Ok(None);
        };
        let is_plain = |text: &str, extra: &str| {
            text.chars()
                .all(|it| it.is_ascii_alphanumeric() || extra.contains(it))
        };
        if ![user, role, kind].iter().all(|part| is_plain(part, "_.-")) || !is_plain(level, ":,.-")
        {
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
            process: with(&defaults.process, [user, role, kind, level]),
            files: with(&defaults.files, [user, "", "", level]),
        }))
    }
}

/// Gives `path` and all below it the label. A filesystem without labels, such as NFS, is left as it is.
pub fn relabel(path: &Path, label: &str) -> Result<()> {
    let relabel = || {
        let real = path.canonicalize()?;
        ensure!(
            !NEVER_RELABELLED
                .split(' ')
                .any(|system| real == Path::new(system)),
            "it is a system directory"
        );
        match tree::set_attribute(&real, "security.selinux", label.as_bytes()) {
            Err(error) if is_unsupported(&error) => {
                go::warn_once(&format!(
                    "{} is not relabelled, as its filesystem has no labels",
                    path.display()
                ));
                Ok(())
            }
            outcome => outcome,
        }
    };
    relabel().context_with_code(Code::FailedPrecondition, || {
        format!("relabel {}", path.display())
    })
}

fn is_unsupported(error: &anyhow::Error) -> bool {
    error.downcast_ref().and_then(Errno::from_io_error) == Some(Errno::NOTSUP)
}

fn with(label: &str, changes: [&str; 4]) -> String {
    let parts: Vec<_> = label
        .splitn(4, ':')
        .zip(changes)
        .map(|(old, new)| if new.is_empty() { old } else { new })
        .collect();
    parts.join(":")
}

fn read_defaults() -> Result<Contexts> {
    let setting = |path: &str, key: &str| {
        let text = text::read(Path::new(path)).with_context(|| format!("read {path}"))?;
        let value = text
            .lines()
            .find_map(|line| line.split_once('=').filter(|(name, _)| name.trim() == key));
        value
            .map(|(_, value)| value.trim().trim_matches('"').to_owned())
            .with_context(|| format!("{path} has no {key}"))
    };
    let contexts = format!(
        "/etc/selinux/{}/contexts/lxc_contexts",
        setting("/etc/selinux/config", "SELINUXTYPE")?
    );
    Ok(Contexts {
        process: setting(&contexts, "process")?,
        files: setting(&contexts, "file")?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn active(labels_all: bool) -> SeLinux {
        let (process, files) = (
            "system_u:system_r:container_t:s0".into(),
            "system_u:object_r:container_file_t:s0".into(),
        );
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
        // It goes into a list of mount options.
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
