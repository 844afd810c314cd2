//! Builds the arguments that tell plugins about a pod.

use std::collections::BTreeMap;

use anyhow::Result;
use protocol::bail_with_code;
use serde_json::{Map, Value, json};

use super::quantity;
use crate::request::Port;

/// The facts about a pod that plugins may be told.
pub struct PodFacts<'a> {
    pub id: &'a str,
    /// The pod's namespace in Kubernetes.
    pub namespace: &'a str,
    pub name: &'a str,
    pub uid: &'a str,
    pub cgroup_parent: &'a str,
    pub annotations: &'a BTreeMap<String, String>,
    pub ports: &'a [Port],
    /// An object with the keys `servers`, `searches` and `options`.
    pub dns: Option<Value>,
}

/// Returns the value of `CNI_ARGS`. It has no quoting, so a value with a separator is refused.
pub fn args(pod: &PodFacts<'_>) -> Result<String> {
    let mut args = String::from("IgnoreUnknown=1");
    let facts = [
        ("NAMESPACE", pod.namespace),
        ("NAME", pod.name),
        ("INFRA_CONTAINER_ID", pod.id),
        ("UID", pod.uid),
    ];
    for (key, value) in facts {
        if value.contains([';', '=', '\0']) {
            bail_with_code!(
                InvalidArgument,
                "the pod's {} {value:?} cannot be passed to CNI plugins",
                key.to_lowercase()
            );
        }
        args += &format!(";K8S_POD_{key}={value}");
    }
    Ok(args)
}

/// Returns the capability arguments. Each goes to the plugins that declare a capability of that
/// name.
///
/// They are spelt as go-cni spells them, not as the specification does: most keys begin with a
/// capital, and what is empty is null. A plugin written in Go reads either spelling, and a script
/// has only ever been given go-cni's.
pub fn capabilities(pod: &PodFacts<'_>, pod_cidrs: &[String]) -> Result<Map<String, Value>> {
    let mut offered = Map::new();

    let annotations = if pod.annotations.is_empty() {
        Value::Null
    } else {
        json!(pod.annotations)
    };
    offered.insert("io.kubernetes.cri.pod-annotations".into(), annotations);

    if !pod.ports.is_empty() {
        let mappings = pod.ports.iter().map(port_mapping).collect();
        offered.insert("portMappings".into(), mappings);
    }
    if !pod.cgroup_parent.is_empty() {
        offered.insert("cgroupPath".into(), json!(pod.cgroup_parent));
    }
    if !pod_cidrs.is_empty() {
        let ranges = pod_cidrs.iter().map(|cidr| json!([{"subnet": cidr}]));
        offered.insert("ipRanges".into(), ranges.collect());
    }
    if let Some(limits) = bandwidth(pod.annotations)? {
        offered.insert("bandwidth".into(), limits);
    }
    if let Some(settings) = &pod.dns {
        offered.insert("dns".into(), dns(settings));
    }
    Ok(offered)
}

fn port_mapping(port: &Port) -> Value {
    json!({
        "HostPort": port.host_port,
        "ContainerPort": port.container_port,
        "Protocol": port.protocol,
        "HostIP": port.host_ip,
    })
}

fn dns(settings: &Value) -> Value {
    let list = |key: &str| settings[key].as_array().filter(|list| !list.is_empty());
    json!({"Servers": list("servers"), "Searches": list("searches"), "Options": list("options")})
}

fn bandwidth(annotations: &BTreeMap<String, String>) -> Result<Option<Value>> {
    let ingress = rate(annotations, "ingress")?;
    let egress = rate(annotations, "egress")?;
    if ingress.is_none() && egress.is_none() {
        return Ok(None);
    }

    // Pods cannot ask for a burst, so they get what other runtimes give.
    let burst = |rate: Option<u64>| if rate.is_some() { u32::MAX } else { 0 };
    Ok(Some(json!({
        "IngressRate": ingress.unwrap_or(0),
        "IngressBurst": burst(ingress),
        "EgressRate": egress.unwrap_or(0),
        "EgressBurst": burst(egress),
    })))
}

/// Returns the bandwidth that the pod's annotation sets for one direction, in bits a second.
fn rate(annotations: &BTreeMap<String, String>, direction: &str) -> Result<Option<u64>> {
    let key = format!("kubernetes.io/{direction}-bandwidth");
    let Some(text) = annotations.get(&key) else {
        return Ok(None);
    };
    match quantity::parse(text) {
        Some(rate) if (1_000..=10_u64.pow(15)).contains(&rate) => Ok(Some(rate)),
        _ => bail_with_code!(
            InvalidArgument,
            "the annotation {key} must be from 1k to 1P, not {text:?}"
        ),
    }
}
