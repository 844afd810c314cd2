//! The `info` of a verbose status. It uses containerd's keys, so that templates for `crictl
//! inspect` keep working.

use protocol::bundle;
use serde_json::{Value, json};

use super::{containers, sandboxes};
use crate::pod::{App, Pod};
use crate::request::{Labels, PodConfig, Volume};
use crate::services::Services;
use crate::support::text;

/// Returns the `info` of a pod.
pub fn pod(pod: &Pod) -> Labels {
    let network = pod.network();
    let pid = pod.supervisor_pid();

    let mut namespaces = Vec::new();
    if let Some(network) = &network {
        namespaces.push(json!({"type": "network", "path": network.namespace()}));
    }
    if let Some(pid) = pid {
        if pod.config.has_own_network() {
            namespaces.push(json!({"type": "uts", "path": format!("/proc/{pid}/ns/uts")}));
        }
        namespaces.push(json!({"type": "ipc", "path": format!("/proc/{pid}/ns/ipc")}));
    }

    wrap(json!({
        "pid": pid.unwrap_or(0),
        "processStatus": if pid.is_some() { "running" } else { "deleted" },
        "netNamespaceClosed": network.is_none() && pod.config.has_own_network(),
        "runtimeHandler": pod.config.handler,
        "failure": pod.exit_reason(),
        "config": pod_config(pod),
        "runtimeSpec": {
            "hostname": pod.config.hostname,
            "linux": {"cgroupsPath": pod.cgroup_path, "namespaces": namespaces},
        },
        "cniResult": network.as_ref().and_then(|network| network.result()).map(cni_result),
    }))
}

/// Returns the `info` of an app.
pub fn app(services: &Services, app: &App) -> Labels {
    let spec_path = app.bundle().join(bundle::CONFIG);
    let mut spec = text::read_json::<Value>(&spec_path).unwrap_or_default();
    let pid = app.status().pid;
    fill_in_namespace_paths(&mut spec, pid);

    let image = services.images.find(app.image_id.hex()).ok().flatten();
    wrap(json!({
        "pid": pid,
        "sandboxID": app.pod.id,
        "runtimeSpec": spec,
        "imageSpec": image.and_then(|listed| listed.image.raw_config().ok()),
        "config": app_config(app),
    }))
}

/// Gives real paths to the namespaces of an app that release 0.1.0 created. Its spec has a word
/// in place of each path.
fn fill_in_namespace_paths(spec: &mut Value, pid: i32) {
    let Some(Value::Array(namespaces)) = spec.pointer_mut("/linux/namespaces") else {
        return;
    };
    for namespace in namespaces {
        if matches!(namespace["path"].as_str(), Some("pod" | "target")) {
            let kind = namespace["type"].as_str().unwrap_or_default();
            let file_name = kind.replace("network", "net");
            namespace["path"] = format!("/proc/{pid}/ns/{file_name}").into();
        }
    }
}

/// Returns the result of CNI ADD with one more key, `Interfaces`, under which containerd lists each
/// interface's addresses.
fn cni_result(result: &Value) -> Value {
    let mut by_name = json!({});
    for interface in result["interfaces"].as_array().into_iter().flatten() {
        let name = interface["name"].as_str().unwrap_or_default();
        by_name[name] =
            json!({"Mac": interface["mac"], "Sandbox": interface["sandbox"], "IPConfigs": []});
    }

    for entry in result["ips"].as_array().into_iter().flatten() {
        let index = entry["interface"]
            .as_u64()
            .and_then(|index| usize::try_from(index).ok());
        let name = index
            .and_then(|index| result["interfaces"][index]["name"].as_str())
            .unwrap_or("eth0");
        let address = entry["address"]
            .as_str()
            .and_then(|cidr| cidr.split('/').next());

        let mut configs = by_name[name]["IPConfigs"]
            .as_array()
            .cloned()
            .unwrap_or_default();
        configs.push(json!({"IP": address, "Gateway": entry["gateway"]}));
        by_name[name]["IPConfigs"] = configs.into();
    }

    let mut shown = result.as_object().cloned().unwrap_or_default();
    shown.insert("Interfaces".into(), by_name);
    shown.into()
}

fn wrap(info: Value) -> Labels {
    [("info".into(), info.to_string())].into()
}

fn pod_config(pod: &Pod) -> Value {
    let PodConfig {
        name,
        hostname,
        log_directory,
        dns,
        ports,
        labels,
        annotations,
        cgroup_parent,
        sysctls,
        namespaces,
        ..
    } = &pod.config;
    let mode = |scope| i32::from(sandboxes::mode(scope));
    let options = json!({
        "network": mode(&namespaces.network),
        "pid": mode(&namespaces.pid),
        "ipc": mode(&namespaces.ipc),
    });

    let mut port_mappings = Vec::new();
    for port in ports {
        port_mappings.push(json!({
            "container_port": port.container_port,
            "host_port": port.host_port,
            "host_ip": port.host_ip,
        }));
    }

    let security = json!({"privileged": pod.config.privileged, "namespace_options": options});
    json!({
        "metadata": name,
        "hostname": hostname,
        "log_directory": log_directory,
        "dns_config": dns,
        "port_mappings": port_mappings,
        "labels": labels,
        "annotations": annotations,
        "linux": {"cgroup_parent": cgroup_parent, "sysctls": sysctls, "security_context": security},
    })
}

fn app_config(app: &App) -> Value {
    let config = &app.config;
    let envs: Vec<_> = config
        .env
        .iter()
        .map(|(key, value)| json!({"key": key, "value": value}))
        .collect();
    let mounts: Vec<_> = config
        .volumes
        .iter()
        .map(|volume| mount(app, volume))
        .collect();

    json!({
        "metadata": config.name,
        "image": {
            "image": config.image.reference,
            "user_specified_image": config.image.as_written,
        },
        "command": config.command,
        "args": config.args,
        "working_dir": config.working_directory,
        "envs": envs,
        "mounts": mounts,
        "labels": config.labels,
        "annotations": config.annotations,
        "log_path": config.log_path,
        "stdin": config.stdin,
        "stdin_once": config.stdin_once,
        "tty": config.terminal,
        "linux": {"resources": resources(app), "security_context": security_context(app)},
    })
}

fn mount(app: &App, volume: &Volume) -> Value {
    let mount = containers::mount(app, volume);
    json!({
        "container_path": mount.container_path,
        "host_path": mount.host_path,
        "readonly": mount.readonly,
        "propagation": mount.propagation,
    })
}

fn resources(app: &App) -> Value {
    let limits = app.resources();
    json!({
        "cpu_period": limits.cpu_period,
        "cpu_quota": limits.cpu_quota,
        "cpu_shares": limits.cpu_shares,
        "cpuset_cpus": limits.cpus,
        "memory_limit_in_bytes": limits.memory,
        "oom_score_adj": limits.oom_score_adj,
        "unified": limits.unified,
    })
}

fn security_context(app: &App) -> Value {
    let security = &app.config.security;
    json!({
        "privileged": security.privileged,
        "run_as_user": {"value": app.identity.uid},
        "capabilities": {
            "add_capabilities": security.add_capabilities,
            "drop_capabilities": security.drop_capabilities,
        },
        "readonly_rootfs": security.readonly_root,
        "no_new_privs": security.no_new_privileges,
        "masked_paths": security.masked_paths,
        "readonly_paths": security.readonly_paths,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_releases_words_are_replaced_with_paths() {
        let mut spec = json!({"linux": {"namespaces": [
            {"type": "mount"},
            {"type": "pid", "path": "target"},
            {"type": "network", "path": "pod"},
            {"type": "ipc", "path": "/proc/10/ns/ipc"},
        ]}});
        fill_in_namespace_paths(&mut spec, 42);

        let expected = json!([
            {"type": "mount"},
            {"type": "pid", "path": "/proc/42/ns/pid"},
            {"type": "network", "path": "/proc/42/ns/net"},
            {"type": "ipc", "path": "/proc/10/ns/ipc"},
        ]);
        assert_eq!(spec["linux"]["namespaces"], expected);
    }
}
