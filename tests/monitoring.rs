//! Compares kubelet's three monitoring pages, for one pod, under nacelle and under containerd.

use std::collections::{BTreeMap, BTreeSet};

use lab::cluster::{Cluster, container};
use lab::runtime::Runtime;
use lab::shell::{hang_timeout, repository, try_sh, until};
use lab::{Cri, Init, in_node, sh};
use serde_json::{Value, json};

/// What a series measures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum MetricsTarget {
    App,
    /// The process that keeps the pod alive, which is containerd's pause container or nacelle's
    /// supervisor.
    Sandbox,
    Pod,
}

/// What identifies a series under both runtimes.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    name: String,
    target: MetricsTarget,
    /// The series' labels. One whose value differs from run to run is here by its name alone.
    labels: String,
}

/// The values on a page in Prometheus' format.
type Series = BTreeMap<Key, f64>;

/// What kubelet's pages say about the pod `watched`.
struct Pages {
    cadvisor: Series,
    resource: Series,
    /// The pod's entry in the summary, with one path for each figure.
    summary: BTreeMap<String, Value>,
}

/// Returns the series of the pod `watched` on a page in Prometheus' format.
fn parse(page: &str) -> Series {
    page.lines().filter_map(parse_line).collect()
}

/// Parses a line such as `name{key="value"} 1.5`. Returns `None` unless it is about the pod
/// `watched`.
fn parse_line(line: &str) -> Option<(Key, f64)> {
    let (name, rest) = line.split_once('{')?;
    let (labels, rest) = rest.rsplit_once("\"} ")?;
    let value = rest.split(' ').next()?.parse().ok()?;
    let labels: BTreeMap<_, _> = labels
        .split("\",")
        .filter_map(|pair| pair.split_once("=\""))
        .collect();
    if labels.get("pod") != Some(&"watched") {
        return None;
    }

    let is_set = |label| labels.get(label).is_some_and(|value| !value.is_empty());
    let target = if is_set("container") {
        MetricsTarget::App
    } else if is_set("name") {
        MetricsTarget::Sandbox
    } else {
        MetricsTarget::Pod
    };

    let mut comparable = Vec::new();
    for (label, value) in &labels {
        let varies = ["id", "name"].contains(label)
            || (*label == "image" && target == MetricsTarget::Sandbox);
        if varies {
            comparable.push(label.to_string());
        } else {
            comparable.push(format!("{label}={value}"));
        }
    }

    let key = Key {
        name: name.to_owned(),
        target,
        labels: comparable.join(" "),
    };
    Some((key, value))
}

/// Adds each leaf of `value` to `into`, under its path. The items of an array share one path.
fn flatten(value: &Value, path: String, into: &mut BTreeMap<String, Value>) {
    match value {
        Value::Object(fields) => {
            for (key, field) in fields {
                flatten(field, format!("{path}/{key}"), into);
            }
        }
        Value::Array(items) => {
            for item in items {
                flatten(item, path.clone(), into);
            }
        }
        leaf => {
            into.insert(path, leaf.clone());
        }
    }
}

/// Reads kubelet's three pages.
fn scrape(cluster: &Cluster) -> Pages {
    let whole_summary: Value = cluster.scrape("/stats/summary").parse().unwrap();
    let mut summary = BTreeMap::new();
    flatten(&whole_summary["pods"][0], String::new(), &mut summary);
    Pages {
        cadvisor: parse(&cluster.scrape("/metrics/cadvisor")),
        resource: parse(&cluster.scrape("/metrics/resource")),
        summary,
    }
}

/// Returns whether the pages show all that the app has done.
fn is_complete(pages: &Pages) -> bool {
    let mut cpu_seconds = Vec::new();
    let mut bytes_sent = Vec::new();
    for (key, value) in &pages.cadvisor {
        if key.name == "container_cpu_usage_seconds_total" && key.target != MetricsTarget::Sandbox {
            cpu_seconds.push(*value);
        }
        if key.name == "container_network_transmit_bytes_total" {
            bytes_sent.push(*value);
        }
    }

    let has_run = !cpu_seconds.is_empty() && cpu_seconds.iter().all(|seconds| *seconds >= 1.0);
    let has_pinged = bytes_sent.iter().all(|bytes| *bytes > 1e5);

    let figure = |path: &str| pages.summary.get(path).and_then(Value::as_u64).unwrap_or(0);
    has_run
        && has_pinged
        && figure("/containers/rootfs/usedBytes") >= 4 << 20
        && figure("/network/txBytes") >= 1
        && figure("/containers/cpu/usageNanoCores") >= 1
        && figure("/cpu/usageNanoCores") >= 1
}

/// kubelet's cAdvisor gives itself two seconds to connect to the runtime, and never tries again. A
/// kubelet that starts on a busy, emulated host can miss that, with either runtime.
fn restart_kubelet_until_cadvisor_connects(cluster: &Cluster, settings: &Value) {
    until("cAdvisor has connected", || {
        cluster.restart_kubelet(settings.clone());
        let outcome = sh("journalctl --unit kubelet --output cat |
             grep 'Registration of the containerd container factory' | tail -n 1");
        if outcome.ends_with("successfully") {
            Ok(())
        } else {
            Err(outcome)
        }
    });
}

/// Runs the pod `watched` under a new kubelet, returns the pages once they are complete, and
/// removes the pod.
///
/// `from_cri` says whether kubelet takes its statistics from CRI instead of cAdvisor.
fn watch(cluster: &Cluster, cri: &Cri, from_cri: bool) -> Pages {
    let settings = json!({"featureGates": {"PodAndContainerStatsFromCRI": from_cri}});
    restart_kubelet_until_cadvisor_connects(cluster, &settings);
    let script = "dd if=/dev/zero of=/dev/shm/held bs=1M count=16; \
                  dd if=/dev/zero of=/file bs=1M count=4; ping -c 5 -i 0.1 -s 20000 10.88.0.1; \
                  httpd; touch /ready; while :; do :; done";
    let mut app = container("app", script);
    app["resources"] =
        json!({"limits": {"memory": "64Mi", "cpu": "200m"}, "requests": {"cpu": "100m"}});
    app["startupProbe"] = json!({
        "exec": {"command": ["test", "-e", "/ready"]},
        "periodSeconds": 1,
        // On an emulated host, a fifth of a processor does not run a command within the usual second.
        "timeoutSeconds": 60,
        "failureThreshold": 100,
    });
    cluster.run("watched", json!({"containers": [app]}));

    let pages = until("the pages are complete", || {
        let pages = scrape(cluster);
        if is_complete(&pages) {
            Ok(pages)
        } else {
            Err(pages.summary)
        }
    });

    cluster.kubectl("delete pod watched");
    sh("systemctl stop kubelet");
    for pod in cri.pods() {
        cri.remove_pod(&pod.id);
    }
    pages
}

/// Returns the names of containerd's figures that nacelle lacks or gets wrong, each with details.
fn differences(ours: &Pages, theirs: &Pages) -> BTreeSet<(String, String)> {
    let mut differences = BTreeSet::new();
    for (our_series, their_series) in [
        (&ours.cadvisor, &theirs.cadvisor),
        (&ours.resource, &theirs.resource),
    ] {
        for (key, their_value) in their_series {
            let our_value = our_series.get(key);
            if !our_value.is_some_and(|value| agree(key, *value, *their_value)) {
                let details = format!("{key:?}: ours {our_value:?}, theirs {their_value}");
                differences.insert((key.name.clone(), details));
            }
        }
    }

    for (path, their_value) in &theirs.summary {
        let is_decided_by_script =
            path.ends_with("/workingSetBytes") || path.ends_with("/rootfs/usedBytes");
        let agrees = match (ours.summary.get(path), their_value.as_f64()) {
            (Some(ours), Some(theirs)) if is_decided_by_script => {
                (ours.as_f64().unwrap() / theirs - 1.0).abs() < 0.3
            }
            (ours, _) => ours.is_some(),
        };
        if !agrees {
            let details = format!("ours {:?}, theirs {their_value}", ours.summary.get(path));
            differences.insert((path.clone(), details));
        }
    }
    differences
}

#[test]
fn a_default_kubelet_has_all_of_containerds_series_and_the_gate_loses_only_what_is_documented() {
    in_node(Init::Systemd, |node| {
        let cluster = Cluster::start(json!({}));
        let with_gate = watch(&cluster, node, true);
        let by_default = watch(&cluster, node, false);

        node.kill_daemon();
        lab::standins::push_pause(&node.registry);
        let containerd = Runtime::Containerd.start(&lab::node::nacelle());
        let theirs = watch(&cluster, &containerd, false);
        sh("systemctl stop runtime");
        node.start_daemon(&[]);

        assert!(theirs.cadvisor.len() > 100);
        assert!(theirs.resource.len() > 4);
        let missing = differences(&by_default, &theirs);
        assert!(missing.is_empty(), "{missing:#?}");
        // On cgroup v2, a disk has series for whoever has used it. A supervisor writes logs, and a
        // pause container does nothing.
        let is_supervisors_io =
            |key: &Key| key.target == MetricsTarget::Sandbox && key.labels.contains("device=/dev/");
        let extra = by_default
            .cadvisor
            .keys()
            .filter(|key| !theirs.cadvisor.contains_key(key) && !is_supervisors_io(key));
        assert_eq!(Vec::from_iter(extra), Vec::<&Key>::new());

        let manual = std::fs::read_to_string(repository().join("docs/monitoring.md")).unwrap();
        let mut sections = manual.split("\n### ");
        let lost = sections
            .find(|text| text.starts_with("What the gate changes"))
            .unwrap();
        let mut undocumented = differences(&with_gate, &theirs);
        undocumented
            .retain(|(name, _)| !lost.contains(&format!("`{name}`")) && !name.contains("/psi/"));
        assert!(undocumented.is_empty(), "{undocumented:#?}");
    });
}

#[test]
fn metrics_server_answers_kubectl_top() {
    in_node(Init::Systemd, |_| {
        let cluster = Cluster::start(json!({}));
        let mut app = container(
            "app",
            "dd if=/dev/zero of=/dev/shm/held bs=1M count=32; while :; do :; done",
        );
        app["resources"] = json!({"limits": {"cpu": "100m"}});
        cluster.run("busy", json!({"containers": [app]}));
        cluster.add_metrics_server();

        until("kubectl top shows the app's use", || {
            let line = try_sh(&format!(
                "{} top pod busy --containers --no-headers",
                Cluster::KUBECTL
            ))?;
            let ["busy", "app", cpu, memory] = line.split_whitespace().collect::<Vec<_>>()[..]
            else {
                return Err(line);
            };
            let millicpus: u32 = cpu.trim_end_matches('m').parse().unwrap();
            let mib: u32 = memory.trim_end_matches("Mi").parse().unwrap();
            if (10..=120).contains(&millicpus) && (32..=36).contains(&mib) {
                Ok(())
            } else {
                Err(line)
            }
        });
        until("kubectl top shows the node", || {
            try_sh(&format!("{} top node", Cluster::KUBECTL))
        });
    });
}

/// Returns whether two values of a series are as close as they can be expected to be.
///
/// Limits must be equal, and the figures that the app's script decides must be close. The others
/// may differ, because they depend on when they were read, or on the process that keeps the pod
/// alive.
fn agree(key: &Key, ours: f64, theirs: f64) -> bool {
    let within = |share: f64| (ours - theirs).abs() <= share * theirs;
    match key.name.trim_start_matches("container_") {
        "network_transmit_bytes_total" | "network_receive_bytes_total" => within(0.1),
        _ if key.target == MetricsTarget::Sandbox => true,
        "memory_usage_bytes" | "memory_working_set_bytes" | "memory_cache" | "fs_usage_bytes" => {
            within(0.3)
        }
        "last_seen" | "start_time_seconds" | "creation_time_seconds" => {
            // containerd's pod runs second, and a few waits lie between the two.
            (0.0..4.0 * hang_timeout().as_secs_f64()).contains(&(theirs - ours))
        }
        "processes" | "threads" | "sockets" | "oom_events_total" | "memory_failcnt"
        | "fs_limit_bytes"
            if key.target == MetricsTarget::App =>
        {
            within(0.0)
        }
        name => !name.starts_with("spec_") || within(0.0),
    }
}
