//! The `info` of a verbose status, under containerd's keys, so that `crictl inspect` templates carry over.

use protocol::bundle;
use serde_json::{Value, json};

use super::{containers, sandboxes};
use crate::pod::{App, Pod, Pods};
use crate::request::{AppConfig, EnvValue, Labels, PodConfig};
use crate::support::text;

pub fn pod(pod: &Pod) -> Labels {
    let (network, pid) = (pod.network(), pod.supervisor_pid());
    let held = |kind: &str| {
        pid.filter(|_| pod.config.has_own_network() || kind == "ipc")
            .map(|pid| json!({"type": kind, "path": format!("/proc/{pid}/ns/{kind}")}))
    };
    let pinned = network
        .as_ref()
        .map(|network| json!({"type": "network", "path": network.namespace()}));
    let namespaces: Vec<_> = [pinned, held("uts"), held("ipc")]
        .into_iter()
        .flatten()
        .collect();
    wrap(json!({
        "pid": pid.unwrap_or(0),
        "processStatus": if pid.is_some() { "running" } else { "deleted" },
        "netNamespaceClosed": network.is_none() && pod.config.has_own_network(),
        "runtimeHandler": pod.config.handler,
        "failure": pod.last_words(),
        "config": pod_config(pod),
        "runtimeSpec": {"hostname": pod.config.hostname, "linux": {"cgroupsPath": pod.cgroup_path, "namespaces": namespaces}},
        "cniResult": network.as_ref().and_then(|network| network.result()).map(cni_result),
    }))
}

pub fn app(pods: &Pods, app: &App) -> Labels {
    let (mut spec, pid) = (
        text::read_json::<Value>(&app.bundle().join(bundle::CONFIG)).unwrap_or_default(),
        app.status().pid,
    );
    // The stage1 needs no path to find the namespaces that it holds. Others do.
    for namespace in spec["linux"]["namespaces"]
        .as_array_mut()
        .into_iter()
        .flatten()
        .filter(|it| it["path"].is_string())
    {
        let kind = namespace["type"]
            .as_str()
            .unwrap_or_default()
            .replace("network", "net");
        namespace["path"] = format!("/proc/{pid}/ns/{kind}").into();
    }
    let image = pods.images.find(app.record.image_id.hex()).ok().flatten();
    wrap(json!({
        "pid": pid,
        "sandboxID": app.pod.id,
        "runtimeSpec": spec,
        "imageSpec": image.and_then(|listed| listed.image.raw_config().ok()),
        "config": app_config(app),
    }))
}

/// What ADD returned, and beside its keys `Interfaces`, where containerd has each interface's addresses.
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
    let options = json!({"network": mode(&namespaces.network), "pid": mode(&namespaces.pid), "ipc": mode(&namespaces.ipc)});
    let ports: Vec<_> = ports
        .iter()
        .map(|it| json!({"container_port": it.container_port, "host_port": it.host_port, "host_ip": it.host_ip}))
        .collect();
    let security = json!({"privileged": pod.config.privileged, "namespace_options": options});
    json!({
        "metadata": name, "hostname": hostname, "log_directory": log_directory, "dns_config": dns,
        "port_mappings": ports, "labels": labels, "annotations": annotations,
        "linux": {"cgroup_parent": cgroup_parent, "sysctls": sysctls, "security_context": security},
    })
}

fn app_config(app: &App) -> Value {
    let config @ AppConfig { security, .. } = &app.record.config;
    let variable = |(key, value): &(String, EnvValue)| json!({"key": key, "value": value});
    let mount = |volume| {
        let it = containers::mount(app, volume);
        json!({"container_path": it.container_path, "host_path": it.host_path, "readonly": it.readonly, "propagation": it.propagation})
    };
    let limits = app.resources();
    let resources = json!({
        "cpu_period": limits.cpu_period, "cpu_quota": limits.cpu_quota, "cpu_shares": limits.cpu_shares,
        "cpuset_cpus": limits.cpus, "memory_limit_in_bytes": limits.memory, "oom_score_adj": limits.oom_score_adj,
        "unified": limits.unified,
    });
    let security = json!({
        "privileged": security.privileged, "run_as_user": {"value": app.record.identity.uid},
        "capabilities": {"add_capabilities": security.add_capabilities, "drop_capabilities": security.drop_capabilities},
        "readonly_rootfs": security.readonly_root, "no_new_privs": security.no_new_privileges,
        "masked_paths": security.masked_paths, "readonly_paths": security.readonly_paths,
    });
    json!({
        "metadata": config.name, "image": {"image": config.image.reference, "user_specified_image": config.image.as_written},
        "command": config.command, "args": config.args, "working_dir": config.working_directory,
        "envs": config.env.iter().map(variable).collect::<Vec<_>>(),
        "mounts": config.volumes.iter().map(mount).collect::<Vec<_>>(),
        "labels": config.labels, "annotations": config.annotations, "log_path": config.log_path,
        "stdin": config.stdin, "stdin_once": config.stdin_once, "tty": config.terminal,
        "linux": {"resources": resources, "security_context": security},
    })
}
