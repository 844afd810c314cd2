//! kubelet's three monitoring pages, for one pod, under nacelle and under containerd.

use std::collections::{BTreeMap, BTreeSet};

use lab::cluster::{Cluster, container};
use lab::runtime::Runtime;
use lab::shell::{repository, until};
use lab::{Cri, Init, in_node, sh};
use serde_json::{Value, json};

/// By the series' name, whose it is, and its labels. Those that differ from run to run are there by name alone.
type Series = BTreeMap<(String, &'static str, String), f64>;

struct Pages {
    cadvisor: Series,
    resource: Series,
    /// The pod's entry, as one path for each figure.
    summary: BTreeMap<String, Value>,
}

fn parse(page: &str) -> Series {
    let one = |line: &str| {
        let ((name, _), (labels, rest)) = (
            line.split_once('{')?,
            line.split_once('{')?.1.rsplit_once("\"} ")?,
        );
        let labels: BTreeMap<_, _> = labels
            .split("\",")
            .filter_map(|pair| pair.split_once("=\""))
            .collect();
        let is_set = |key| labels.get(key).is_some_and(|value| !value.is_empty());
        let whose = if is_set("container") {
            "app"
        } else if is_set("name") {
            "sandbox"
        } else {
            "pod"
        };
        let varies = |key| ["id", "name"].contains(&key) || (key == "image" && whose == "sandbox");
        let shown: Vec<_> = labels
            .iter()
            .map(|(key, value)| {
                if varies(key) {
                    key.to_string()
                } else {
                    format!("{key}={value}")
                }
            })
            .collect();
        (labels.get("pod") == Some(&"watched")).then_some((
            (name.to_owned(), whose, shown.join(" ")),
            rest.split(' ').next()?.parse().ok()?,
        ))
    };
    page.lines().filter_map(one).collect()
}

fn flatten(value: &Value, path: String, into: &mut BTreeMap<String, Value>) {
    match value {
        Value::Object(fields) => fields
            .iter()
            .for_each(|(key, field)| flatten(field, format!("{path}/{key}"), into)),
        Value::Array(items) => items
            .iter()
            .for_each(|item| flatten(item, path.clone(), into)),
        leaf => drop(into.insert(path, leaf.clone())),
    }
}

/// Waits until the pages have `last_to_come`, a path of the summary.
fn watch(cluster: &Cluster, cri: &Cri, from_cri: bool, last_to_come: &str) -> Pages {
    cluster.restart_kubelet(json!({"featureGates": {"PodAndContainerStatsFromCRI": from_cri}}));
    let script = "dd if=/dev/zero of=/dev/shm/held bs=1M count=16; dd if=/dev/zero of=/file bs=1M count=4; \
                  ping -c 5 -i 0.1 -s 20000 10.88.0.1; httpd; touch /ready; while :; do :; done";
    let mut app = container("app", script);
    app["resources"] =
        json!({"limits": {"memory": "64Mi", "cpu": "200m"}, "requests": {"cpu": "100m"}});
    app["startupProbe"] = json!({"exec": {"command": ["test", "-e", "/ready"]}, "periodSeconds": 1, "failureThreshold": 100});
    cluster.run("watched", json!({"containers": [app]}));
    let pages = until("the pages are complete", || {
        let mut summary = BTreeMap::new();
        flatten(
            &cluster.scrape("/stats/summary").parse::<Value>().unwrap()["pods"][0],
            String::new(),
            &mut summary,
        );
        let pages = Pages {
            cadvisor: parse(&cluster.scrape("/metrics/cadvisor")),
            resource: parse(&cluster.scrape("/metrics/resource")),
            summary,
        };
        let at_least = |path: &str, least| {
            pages
                .summary
                .get(path)
                .and_then(Value::as_u64)
                .is_some_and(|value| value >= least)
        };
        let has_run = pages.cadvisor.iter().filter(|((name, whose, _), _)| {
            name == "container_cpu_usage_seconds_total" && *whose != "sandbox"
        });
        let has_run = has_run.map(|(_, seconds)| *seconds).reduce(f64::min) >= Some(1.0);
        let is_fresh = pages.cadvisor.iter().all(|((name, ..), bytes)| {
            name != "container_network_transmit_bytes_total" || *bytes > 1e5
        });
        let is_complete = has_run
            && is_fresh
            && at_least("/containers/rootfs/usedBytes", 4 << 20)
            && at_least(last_to_come, 1)
            && at_least("/cpu/usageNanoCores", 1);
        if is_complete {
            Ok(pages)
        } else {
            Err(pages.summary)
        }
    });
    cluster.kubectl("delete pod watched");
    sh("systemctl stop kubelet");
    cri.pods().iter().for_each(|pod| cri.remove_pod(&pod.id));
    pages
}

#[test]
fn every_series_of_containerds_is_there_and_right_or_documented_as_lost() {
    in_node(Init::Systemd, |node| {
        let cluster = Cluster::start(json!({}));
        let ours = watch(&cluster, node, true, "/containers/cpu/usageNanoCores");
        let by_default = watch(&cluster, node, false, "/containers/cpu/usageNanoCores");
        node.kill_daemon();
        lab::standins::push_pause(&node.registry);
        let theirs = watch(
            &cluster,
            &Runtime::Containerd.start(&lab::node::nacelle()),
            false,
            "/network/txBytes",
        );
        sh("systemctl stop runtime");
        node.start_daemon(&[]);

        let manual = std::fs::read_to_string(repository().join("docs/monitoring.md")).unwrap();
        let lost = manual
            .split("\n## ")
            .find(|section| section.starts_with("What is lost"))
            .unwrap();
        let is_documented = |name: &str| lost.contains(&format!("`{name}`"));
        let mut complaints = BTreeSet::new();
        assert!(theirs.cadvisor.len() > 100 && theirs.resource.len() > 4);
        for (ours, theirs) in [
            (&ours.cadvisor, &theirs.cadvisor),
            (&ours.resource, &theirs.resource),
            (&by_default.resource, &theirs.resource),
        ] {
            for (key @ (name, whose, _), theirs) in
                theirs.iter().filter(|((name, ..), _)| !is_documented(name))
            {
                if !ours
                    .get(key)
                    .is_some_and(|ours| agree(name, whose, *ours, *theirs))
                {
                    complaints.insert(format!(
                        "{key:?}: ours {:?}, theirs {theirs}",
                        ours.get(key)
                    ));
                }
            }
        }
        let missing = theirs
            .summary
            .keys()
            .filter(|path| !ours.summary.contains_key(*path));
        let missing = missing.filter(|path| !is_documented(path) && !path.contains("/psi/"));
        complaints.extend(missing.cloned());
        assert!(
            complaints.is_empty(),
            "{}",
            Vec::from_iter(complaints).join("\n")
        );

        for path in [
            "/containers/memory/workingSetBytes",
            "/memory/workingSetBytes",
            "/containers/rootfs/usedBytes",
        ] {
            let [ours, by_default, theirs] =
                [&ours, &by_default, &theirs].map(|pages| pages.summary[path].as_f64().unwrap());
            assert!(
                [ours, by_default]
                    .iter()
                    .all(|ours| (ours / theirs - 1.0).abs() < 0.3),
                "{path}: {ours} {by_default} {theirs}"
            );
        }
        // This is why the gate is recommended.
        assert!(
            by_default
                .cadvisor
                .keys()
                .all(|(_, whose, _)| *whose == "pod")
                && !by_default.summary.contains_key("/network/txBytes")
        );
    });
}

/// Limits are the same, and what the app's script decides is close. The rest depends on when it was read, or on what
/// keeps the pod alive.
fn agree(name: &str, whose: &str, ours: f64, theirs: f64) -> bool {
    let within = |share: f64| (ours - theirs).abs() <= share * theirs;
    match name.trim_start_matches("container_") {
        "network_transmit_bytes_total" | "network_receive_bytes_total" => within(0.1),
        _ if whose == "sandbox" => true,
        "memory_usage_bytes" | "memory_working_set_bytes" | "memory_cache" | "fs_usage_bytes" => {
            within(0.3)
        }
        "last_seen" | "start_time_seconds" | "creation_time_seconds" => {
            (0.0..600.0).contains(&(theirs - ours))
        }
        "processes" | "threads" | "sockets" | "oom_events_total" | "memory_failcnt"
        | "fs_limit_bytes"
            if whose == "app" =>
        {
            within(0.0)
        }
        name => !name.starts_with("spec_") || within(0.0),
    }
}
