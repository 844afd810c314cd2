//! Lists the sysctls of a pod or an app. Only those that belong to one of the pod's own namespaces are allowed.

use anyhow::Result;
use oci_spec::runtime::Spec;
use protocol::{Sysctl, bail_with_code};

use crate::request::PodConfig;

/// In a pod with its own network, these let any user listen on low ports and ping.
const NETWORK_DEFAULTS: [(&str, &str); 2] = [
    ("net/ipv4/ip_unprivileged_port_start", "0"),
    ("net/ipv4/ping_group_range", "0 2147483647"),
];

/// The sysctls below `kernel` that belong to the IPC namespace.
const IPC_KEYS: [&str; 11] = [
    "msgmax",
    "msgmnb",
    "msgmni",
    "msg_next_id",
    "sem",
    "sem_next_id",
    "shmall",
    "shmmax",
    "shmmni",
    "shm_next_id",
    "shm_rmid_forced",
];

/// Returns the defaults and the pod's own sysctls, by their paths below `/proc/sys`.
pub fn for_pod(pod: &PodConfig) -> Result<Vec<Sysctl>> {
    let mut sysctls = defaults(pod);
    for (key, value) in &pod.sysctls {
        let path = to_path(key);
        check_allowed(key, &path, pod)?;
        sysctls.retain(|earlier| earlier.path != path);
        sysctls.push(Sysctl {
            path,
            value: value.clone(),
        });
    }
    Ok(sysctls)
}

/// Returns the sysctls that an NRI plugin has put in an app's spec, by their paths.
pub(super) fn for_app(spec: &Spec, pod: &PodConfig) -> Result<Vec<Sysctl>> {
    let mut sysctls = Vec::new();
    let in_spec = spec
        .linux()
        .iter()
        .flat_map(|linux| linux.sysctl())
        .flatten();
    for (key, value) in in_spec {
        let path = to_path(key);
        check_allowed(key, &path, pod)?;
        sysctls.push(Sysctl {
            path,
            value: value.clone(),
        });
    }
    sysctls.sort_by(|first, second| first.path.cmp(&second.path));
    Ok(sysctls)
}

fn defaults(pod: &PodConfig) -> Vec<Sysctl> {
    // The default range of groups would reach beyond the groups of a user namespace.
    let has_all_groups = pod.namespaces.users.is_none() && !linux::users::is_rootless();

    let mut sysctls = Vec::new();
    for (path, value) in NETWORK_DEFAULTS {
        if pod.has_own_network() && (has_all_groups || !path.ends_with("group_range")) {
            sysctls.push(Sysctl {
                path: path.into(),
                value: value.into(),
            });
        }
    }
    sysctls
}

/// Checks that setting the sysctl at `path` cannot change the host. `key` is its name in errors.
fn check_allowed(key: &str, path: &str, pod: &PodConfig) -> Result<()> {
    let parts: Vec<_> = path.split('/').collect();
    if parts.iter().any(|part| matches!(*part, "" | "." | "..")) {
        bail_with_code!(InvalidArgument, "{key:?} is not the name of a sysctl");
    }

    let (namespace, is_own) = match parts[..] {
        ["net", _, ..] => ("network", pod.has_own_network()),
        ["kernel", "domainname" | "hostname"] => ("UTS", pod.has_own_network()),
        ["kernel", name] if IPC_KEYS.contains(&name) => ("IPC", pod.has_own_ipc()),
        ["fs", "mqueue", _] => ("IPC", pod.has_own_ipc()),
        ["user", _] => ("user", pod.namespaces.users.is_some()),
        _ => bail_with_code!(
            InvalidArgument,
            "the sysctl {key} belongs to no namespace, so it would change the host"
        ),
    };
    if !is_own {
        bail_with_code!(
            InvalidArgument,
            "the sysctl {key} would change the host, whose {namespace} namespace the pod uses"
        );
    }
    Ok(())
}

/// Converts a name to a path by the rule of sysctl.d: if the first separator is a dot, dots and
/// slashes change places. So `eth0/100` in a dotted name is the VLAN `eth0.100`.
fn to_path(key: &str) -> String {
    let first_separator = key.chars().find(|letter| matches!(letter, '.' | '/'));
    if first_separator != Some('.') {
        return key.into();
    }
    key.split('/')
        .map(|part| part.replace('.', "/"))
        .collect::<Vec<_>>()
        .join(".")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::request::{Namespaces, Scope};

    fn last_path(key: &str, network: Scope) -> Result<String> {
        let namespaces = Namespaces {
            network,
            ..Namespaces::default()
        };
        let pod = PodConfig {
            sysctls: [(key.into(), "1".into())].into(),
            namespaces,
            ..PodConfig::default()
        };
        Ok(for_pod(&pod)?.pop().unwrap().path)
    }

    #[test]
    fn both_separators() {
        for key in [
            "net.ipv4.conf.eth0/100.rp_filter",
            "net/ipv4/conf/eth0.100/rp_filter",
        ] {
            assert_eq!(
                last_path(key, Scope::Pod).unwrap(),
                "net/ipv4/conf/eth0.100/rp_filter"
            );
        }
    }

    #[test]
    fn nothing_reaches_the_host() {
        for key in [
            "kernel.core_pattern",
            "net/../kernel/core_pattern",
            "net.//.kernel.panic",
            "vm.swappiness",
            "net",
            "user.x",
        ] {
            assert!(last_path(key, Scope::Pod).is_err(), "{key}");
        }
        assert!(last_path("net.ipv4.ip_forward", Scope::Node).is_err());
    }
}
