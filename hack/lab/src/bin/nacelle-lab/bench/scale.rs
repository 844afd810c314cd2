//! Measures whether the cost of each pod grows with the number of pods.

use lab::api::PodSandboxConfig;
use lab::runtime::{host_local, set_network};
use lab::{Cri, request, sh};
use serde_json::json;

use super::memory::settled_pss_kib;
use super::work::{in_parallel, repeat, row, start_pod, time_of, timed};
use super::{Column, Rows};

#[derive(Clone, Copy)]
enum Network {
    Host,
    Ptp,
}

impl Network {
    fn name(self) -> &'static str {
        match self {
            Self::Host => "host network",
            Self::Ptp => "ptp",
        }
    }

    fn pod(self, index: usize) -> PodSandboxConfig {
        let pod = request::pod(&format!("pod-{index}"));
        match self {
            Self::Host => pod.on_host_network(),
            Self::Ptp => pod,
        }
    }
}

/// Returns a column for 1,100 pods, and one for 110 to compare it with.
pub fn measure(cri: &Cri) -> Vec<Column> {
    // The network uses the ptp plugin, because a bridge takes only 1,023 ports.
    set_network(&[json!({"type": "ptp", "ipam": host_local(&["10.89.0.0/16"])})]);
    let few = column(cri, 110);
    let many = column(cri, 1100);
    vec![many, few]
}

fn column(cri: &Cri, count: usize) -> Column {
    let mut rows = costs_per_pod(cri, count, Network::Host);
    rows.extend(costs_per_pod(cri, count, Network::Ptp));
    (format!("{count} pods"), rows)
}

/// Starts `count` pods under a fresh daemon, measures them, and removes them.
fn costs_per_pod(cri: &Cri, count: usize, network: Network) -> Rows {
    sh("systemctl restart runtime");
    cri.wait_until_serving();
    let per_pod = |total: f64| total / count as f64;

    let pss_before = settled_pss_kib();
    let (start, pods) = timed(|| in_parallel(count, |index| start_pod(cri, network.pod(index))));
    let memory = per_pod(settled_pss_kib() - pss_before);
    let relist = repeat(|_| {
        let millis = time_of(|| assert_eq!(cri.pods().len() + cri.apps().len(), 2 * count));
        per_pod(1000.0 * millis)
    });
    let list = format!("'{}' list >/dev/null", lab::node::nacelle().display());
    let by_cli = repeat(|_| per_pod(1000.0 * time_of(|| drop(sh(&list)))));
    in_parallel(count, |index| cri.remove_pod(&pods[index].id));

    let network = network.name();
    vec![
        row(&format!("{network}: start, per pod (ms)"), [per_pod(start)]),
        row(&format!("{network}: PSS per pod (KiB)"), [memory]),
        row(&format!("{network}: relist, per pod (µs)"), relist),
        row(&format!("{network}: nacelle list, per pod (µs)"), by_cli),
    ]
}
