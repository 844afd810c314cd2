//! What plugins are told about a pod.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use stage1::{failure, refuse};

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

/// A port of the host that leads to the pod, as the `portMappings` capability spells it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Port {
    pub host_port: u16,
    pub container_port: u16,
    pub protocol: String,
    #[serde(rename = "hostIP")]
    pub host_ip: String,
}

/// `CNI_ARGS`, which has no way to quote.
pub fn args(pod: &PodFacts<'_>) -> Result<String> {
    let mut args = String::from("IgnoreUnknown=1");
    for (key, value) in
        [("NAMESPACE", pod.namespace), ("NAME", pod.name), ("INFRA_CONTAINER_ID", pod.id), ("UID", pod.uid)]
    {
        if value.contains([';', '=', '\0']) {
            refuse!(InvalidArgument, "the pod's {} {value:?} cannot be passed to CNI plugins", key.to_lowercase());
        }
        args += &format!(";K8S_POD_{key}={value}");
    }
    Ok(args)
}

/// Each goes to the plugins that declare the capability of that name.
pub fn capabilities(pod: &PodFacts<'_>, pod_cidrs: &[String]) -> Result<Map<String, Value>> {
    let ranges: Vec<_> = pod_cidrs.iter().map(|cidr| json!([{"subnet": cidr}])).collect();
    let offered = [
        ("io.kubernetes.cri.pod-annotations", Some(json!(pod.annotations))),
        ("portMappings", (!pod.ports.is_empty()).then(|| json!(pod.ports))),
        ("cgroupPath", (!pod.cgroup_parent.is_empty()).then(|| json!(pod.cgroup_parent))),
        ("ipRanges", (!ranges.is_empty()).then(|| json!(ranges))),
        ("bandwidth", bandwidth(pod.annotations)?),
        ("dns", pod.dns.clone()),
    ];
    Ok(offered.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect())
}

fn bandwidth(annotations: &BTreeMap<String, String>) -> Result<Option<Value>> {
    let mut limits = Map::new();
    for direction in ["ingress", "egress"] {
        let key = format!("kubernetes.io/{direction}-bandwidth");
        let Some(text) = annotations.get(&key) else { continue };
        let rate = parse_quantity(text).filter(|rate| (1_000..=10_u64.pow(15)).contains(rate));
        let rate =
            rate.ok_or_else(|| failure!(InvalidArgument, "the annotation {key} must be from 1k to 1P, not {text:?}"))?;
        limits.insert(format!("{direction}Rate"), rate.into());
        // Pods cannot ask for a burst, so they get what other runtimes give.
        limits.insert(format!("{direction}Burst"), u32::MAX.into());
    }
    Ok((!limits.is_empty()).then(|| limits.into()))
}

/// A Kubernetes quantity, such as `1.5M`, `10Mi` or `1e6`, rounded down.
fn parse_quantity(text: &str) -> Option<u64> {
    let (number, suffix) = text.split_at(text.find(|it: char| it.is_ascii_alphabetic()).unwrap_or(text.len()));
    let power =
        |letters: [&str; 5]| letters.iter().zip(1..).find(|(letter, _)| **letter == suffix).map(|(_, power)| power);
    let scale = match (power(["k", "M", "G", "T", "P"]), power(["Ki", "Mi", "Gi", "Ti", "Pi"])) {
        _ if suffix.is_empty() => 1,
        (Some(power), _) => 1000_u128.pow(power),
        (_, Some(power)) => 1024_u128.pow(power),
        _ => 10_u128.checked_pow(suffix.strip_prefix(['e', 'E'])?.parse().ok()?)?,
    };
    crate::support::number::scale_decimal(number, scale)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities() {
        let parsed = ["1500", "1.5M", "10Mi", "2e6", ".5k", "1m", "-1k", "M", "1e99"].map(parse_quantity);
        assert_eq!(
            parsed,
            [Some(1500), Some(1_500_000), Some(10 << 20), Some(2_000_000), Some(500), None, None, None, None]
        );
    }
}
