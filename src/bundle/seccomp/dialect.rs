//! Reduces a profile with Docker's additions to the OCI form.
//!
//! The additions are `archMap`, and a rule's `name`, `includes` and `excludes`. containerd ignores
//! all four, so one file can mean two things.

use serde::{Deserialize, Serialize};

use super::architectures;
use super::profile::{Profile, Rule, may_permit, permits};
use crate::image::Platform;
use crate::support::go::warn_once;
use crate::support::number::version;

/// How Docker's additions are read.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Dialect {
    /// Honour them only where they take something away
    #[default]
    Strictest,
    /// Ignore them, as containerd does
    Oci,
    /// Honour them all
    Docker,
}

/// Applies or ignores each of Docker's additions, so that afterwards only the keys of the OCI form
/// matter. `file` names the profile in warnings.
pub fn reduce(profile: &mut Profile, dialect: Dialect, capabilities: &[String], file: &str) {
    // The oldest profiles use only `name`. containerd can start no app with such a profile, so
    // reading `name` there gives no app more than it had.
    let names_execve = profile
        .syscalls
        .iter()
        .any(|rule| rule.names.iter().any(|name| name == "execve"));
    let denies_by_default = !may_permit(&profile.default_action);
    let needs_name = denies_by_default && !names_execve;

    for family in std::mem::take(&mut profile.arch_map) {
        if dialect != Dialect::Docker {
            warn_ignored(file, "archMap");
        } else if architectures::is_native(&family.architecture) {
            profile.architectures.extend(family.sub_architectures);
        }
    }

    for rule in &mut profile.syscalls {
        let holds = conditions_hold(rule, capabilities);
        let (reads_name, reads_conditions) = match dialect {
            Dialect::Strictest if permits(&rule.action) => (needs_name, true),
            // A tracer could let through what the default action denies.
            Dialect::Strictest if may_permit(&rule.action) && denies_by_default => {
                (needs_name, false)
            }
            Dialect::Strictest => (holds, false),
            Dialect::Oci => (false, false),
            Dialect::Docker => (true, true),
        };

        if !rule.name.is_empty() {
            if reads_name {
                rule.names.push(rule.name.clone());
            } else {
                warn_ignored(file, &format!("the rule with the name {}", rule.name));
            }
        }
        if !holds {
            if reads_conditions {
                rule.names.clear();
            } else {
                warn_ignored(file, "a rule's includes or excludes");
            }
        }
    }
}

fn warn_ignored(file: &str, key: &str) {
    warn_once(&format!(
        "{file}: {key} is ignored, as containerd does; see seccomp-dialect"
    ));
}

/// Returns whether all that the rule includes holds, and nothing that it excludes.
fn conditions_hold(rule: &Rule, capabilities: &[String]) -> bool {
    let Rule {
        includes, excludes, ..
    } = rule;
    let has_capability = |name: &String| capabilities.contains(name);
    let is_native = |name: &String| *name == Platform::native()[0].architecture;
    let has_kernel = |minimum: &String| {
        version(&rustix::system::uname().release().to_string_lossy()) >= version(minimum)
    };

    let included = includes.caps.iter().all(has_capability)
        && (includes.arches.is_empty() || includes.arches.iter().any(is_native))
        && includes.min_kernel.iter().all(has_kernel);
    let excluded = excludes.caps.iter().any(has_capability)
        || excludes.arches.iter().any(is_native)
        || excludes.min_kernel.iter().any(has_kernel);
    included && !excluded
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::support::go::Reader;

    fn names_left(syscalls: serde_json::Value, dialect: Dialect) -> String {
        let text = json!({"defaultAction": "SCMP_ACT_ERRNO", "syscalls": syscalls});
        let mut profile: Profile = Reader::new("x").json_value(&text).unwrap();
        reduce(&mut profile, dialect, &["CAP_KILL".into()], "x");
        profile
            .syscalls
            .iter()
            .flat_map(|rule| rule.names.clone())
            .collect::<Vec<_>>()
            .join(" ")
    }

    #[test]
    fn by_default_an_addition_only_takes_away() {
        let rules = json!([
            {"names": ["execve"], "action": "SCMP_ACT_ALLOW"},
            {"names": ["mount"], "action": "SCMP_ACT_ALLOW",
             "includes": {"caps": ["CAP_SYS_ADMIN"]}},
            {"names": ["kill"], "action": "SCMP_ACT_KILL", "excludes": {"caps": ["CAP_KILL"]}},
            {"name": "bpf", "action": "SCMP_ACT_ALLOW"},
            {"name": "acct", "action": "SCMP_ACT_KILL"},
        ]);
        assert_eq!(
            names_left(rules.clone(), Dialect::Strictest),
            "execve kill acct"
        );
        assert_eq!(names_left(rules.clone(), Dialect::Oci), "execve mount kill");
        assert_eq!(names_left(rules, Dialect::Docker), "execve bpf acct");
    }

    #[test]
    fn a_rule_that_traces_is_no_permission() {
        let rules = json!([
            {"names": ["execve"], "action": "SCMP_ACT_ALLOW"},
            {"names": ["mount"], "action": "SCMP_ACT_TRACE",
             "includes": {"caps": ["CAP_SYS_ADMIN"]}},
            {"name": "bpf", "action": "SCMP_ACT_TRACE"},
        ]);
        assert_eq!(names_left(rules, Dialect::Strictest), "execve mount");
    }

    #[test]
    fn a_profile_in_the_oldest_form_still_works() {
        assert_eq!(
            names_left(
                json!([{"name": "execve", "action": "SCMP_ACT_ALLOW"}]),
                Dialect::Strictest
            ),
            "execve"
        );
    }
}
