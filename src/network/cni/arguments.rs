//! What plugins are told about a pod.

use std::collections::BTreeMap;

use anyhow::Result;
use protocol::bail_with_code;
use serde_json::{Map, Value, json};

use super::quantity;
use crate::request::Port;

pub struct PodFacts<'a> {
    pub id: &'a str,
    pub namespace: &'a str,
    pub name: &'a str,
    pub uid: &'a str,
    pub cgroup_parent: &'a str,
    pub annotations: &'a BTreeMap<String, String>,
    pub ports: &'a [Port],
    /// With the keys `servers`, `searches` and `options`.
    pub dns: Option<Value>,
}

/// `CNI_ARGS`, which has no way to quote.
pub fn args(pod: &PodFacts<'_>) -> Result<String> {
    let mut args = String::from("IgnoreUnknown=1");
    for (key, value) in [
        ("NAMESPACE", pod.namespace),
        ("NAME", pod.name),
        ("INFRA_CONTAINER_ID", pod.id),
        ("UID", pod.uid),
    ] {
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

/// Each goes to the plugins that declare the capability of that name.
///
/// They are spelt as go-cni spells them, which is not as the specification does: most keys begin with a capital, and
/// what is empty is null. A plugin in Go reads either, and a script has only ever met go-cni's.
pub fn capabilities(pod: &PodFacts<'_>, pod_cidrs: &[String]) -> Result<Map<String, Value>> {
    let ranges: Vec<_> = pod_cidrs
        .iter()
        .map(|cidr| json!([{"subnet": cidr}]))
        .collect();
    let annotations = (!pod.annotations.is_empty()).then_some(pod.annotations);
    let offered = [
        (
            "io.kubernetes.cri.pod-annotations",
            Some(json!(annotations)),
        ),
        (
            "portMappings",
            (!pod.ports.is_empty()).then(|| pod.ports.iter().map(port_mapping).collect()),
        ),
        (
            "cgroupPath",
            (!pod.cgroup_parent.is_empty()).then(|| json!(pod.cgroup_parent)),
        ),
        ("ipRanges", (!ranges.is_empty()).then(|| json!(ranges))),
        ("bandwidth", bandwidth(pod.annotations)?),
        ("dns", pod.dns.as_ref().map(dns)),
    ];
    Ok(offered
        .into_iter()
        .filter_map(|(name, value)| Some((name.to_owned(), value?)))
        .collect())
}

fn port_mapping(port: &Port) -> Value {
    json!({"HostPort": port.host_port, "ContainerPort": port.container_port, "Protocol": port.protocol, "HostIP": port.host_ip})
}

fn dns(settings: &Value) -> Value {
    let list = |key: &str| settings[key].as_array().filter(|list| !list.is_empty());
    json!({"Servers": list("servers"), "Searches": list("searches"), "Options": list("options")})
}

fn bandwidth(annotations: &BTreeMap<String, String>) -> Result<Option<Value>> {
    let (ingress, egress) = (rate(annotations, "ingress")?, rate(annotations, "egress")?);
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

/// In bits a second.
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
