//! Tests what monitors and node agents read: pod statistics, metrics, events, streamed lists and
//! verbose statuses.

use lab::api::*;
use lab::client::Pod;
use lab::node::{assert_refused, has_cgroup_v2};
use lab::request::{app, idle, pod};
use lab::{Code, Init, Node, call, in_node, sh};

/// Starts a pod whose app uses memory, disk and network, has a child OOM-killed, and then spins
/// under a CPU quota. Returns the pod and the app's ID.
fn start_busy_pod(node: &Node) -> (Pod, String) {
    let web = node.run_pod(pod("web").with(|pod| pod.linux().cgroup_parent = "web.slice".into()));
    let script = "dd if=/dev/zero of=/dev/shm/held bs=1M count=8; \
                  dd if=/dev/zero of=/data/file bs=1M count=2 conv=fsync; \
                  dd if=/dev/zero of=/dev/null bs=40M count=1; \
                  ping -c 3 -i 0.1 -s 1000 10.88.0.1; httpd; echo ready; while :; do :; done";
    let config = app("app", script)
        .limited_to_mib(32)
        .mounting(lab::request::volume("/var/data", "/data"))
        .with(|app| {
            app.resources().cpu_quota = 40_000;
            app.resources().cpu_period = 100_000;
        });
    let id = node.add(&web, config);
    node.wait_for_output(&id, "ready\n");
    (web, id)
}

/// Returns the statistics of the node's only pod.
fn pod_stats(node: &Node) -> LinuxPodSandboxStats {
    let request = ListPodSandboxStatsRequest::default();
    let mut response = call!(node.runtime.list_pod_sandbox_stats(request)).unwrap();
    response.stats.remove(0).linux.unwrap()
}

/// Waits until the only pod's app has been throttled for a second, and returns the pod's metrics.
fn metrics_once_throttled(node: &Node) -> PodSandboxMetrics {
    lab::shell::until("it has been throttled for a second", || {
        let request = ListPodSandboxMetricsRequest {};
        let mut response = call!(node.runtime.list_pod_sandbox_metrics(request)).unwrap();
        let metrics = response.pod_metrics.remove(0);
        if app_metric(&metrics, "cpu_cfs_throttled_seconds_total") > Some(0) {
            Ok(metrics)
        } else {
            Err(())
        }
    })
}

/// Returns the highest value among the first app's series that are named `container_{name}`.
fn app_metric(metrics: &PodSandboxMetrics, name: &str) -> Option<u64> {
    metrics.container_metrics[0]
        .metrics
        .iter()
        .filter(|metric| metric.name == format!("container_{name}"))
        .map(|metric| metric.value.unwrap().value)
        .max()
}

/// Checks that each series has a descriptor, and a value for each of the descriptor's labels.
fn assert_described(node: &Node, metrics: &PodSandboxMetrics) {
    let request = ListMetricDescriptorsRequest {};
    let descriptors = call!(node.runtime.list_metric_descriptors(request))
        .unwrap()
        .descriptors;
    for metric in metrics
        .metrics
        .iter()
        .chain(&metrics.container_metrics[0].metrics)
    {
        let descriptor = descriptors
            .iter()
            .find(|it| it.name == metric.name)
            .unwrap();
        assert_eq!(descriptor.label_keys.len(), metric.label_values.len());
    }
}

/// kubelet crashes on a network's usage that has no default interface.
#[test]
fn pod_statistics_have_a_default_interface_or_no_network() {
    in_node(Init::Systemd, |node| {
        let default_interface = || {
            let network = pod_stats(node).network;
            network.map(|network| network.default_interface.unwrap().name)
        };

        // This is how a pod looks while its network is torn down.
        let web = node.run_pod(pod("web"));
        let supervisor = node.supervisor_pid(&web);
        sh(&format!("nsenter -n -t {supervisor} ip link delete eth0"));
        assert_eq!(default_interface(), None);
        node.remove_pod(&web.id);

        // Most real nodes have no eth0.
        sh("ip link set eth0 down; ip link set eth0 name ens5; ip link delete cni0");
        node.run_host_network_pod();
        assert!(default_interface().is_some());
        sh("ip link set ens5 name eth0");
    });
}

#[test]
fn pod_statistics_and_metrics_count_what_the_pod_did() {
    in_node(Init::Systemd, |node| {
        let (web, id) = start_busy_pod(node);

        // The CPU rate is measured between two readings.
        pod_stats(node);
        let metrics = metrics_once_throttled(node);
        let stats = pod_stats(node);

        let network = stats.network.unwrap().default_interface.unwrap();
        assert_eq!(network.name, "eth0");
        assert!(
            (3000..20_000).contains(&network.tx_bytes.unwrap().value),
            "{network:?}"
        );

        let nano_cores = stats.cpu.unwrap().usage_nano_cores.unwrap().value;
        assert!((1..1_000_000_000).contains(&nano_cores));

        let working_set = stats.memory.unwrap().working_set_bytes.unwrap().value;
        assert!((8 << 20..32 << 20).contains(&working_set));
        assert_eq!(stats.process.unwrap().process_count.unwrap().value, 3);
        assert_eq!(stats.containers.len(), 1);

        assert_described(node, &metrics);

        for (name, expected) in [
            ("spec_memory_limit_bytes", 32 << 20),
            ("spec_cpu_quota", 40_000),
            ("spec_cpu_period", 100_000),
            ("processes", 2),
            ("threads", 2),
            ("sockets", 1),
            ("oom_events_total", 1),
        ] {
            assert_eq!(app_metric(&metrics, name), Some(expected), "{name}");
        }

        assert!(app_metric(&metrics, "memory_cache") >= Some(8 << 20));
        assert!(app_metric(&metrics, "cpu_cfs_throttled_periods_total") > Some(0));

        let cgroup = format!("/web.slice/{}/{id}", web.unit());
        assert_eq!(
            metrics.container_metrics[0].metrics[0].label_values,
            [
                "app",
                &cgroup,
                "docker.io/library/busybox:latest",
                &id,
                "lab",
                "web"
            ]
        );
    });
}

/// cgroup v1 has no pressure figures, and counts a disk's I/O only once some cgroup has a limit on
/// that disk.
#[test]
#[ignore = "needs cgroup v2 with pressure figures, which the test VM has"]
fn pod_statistics_include_disk_writes_and_pressure() {
    assert!(has_cgroup_v2(), "this needs cgroup v2");

    in_node(Init::Systemd, |node| {
        start_busy_pod(node);
        let metrics = metrics_once_throttled(node);

        assert!(app_metric(&metrics, "fs_writes_bytes_total") >= Some(2 << 20));
        assert!(app_metric(&metrics, "pressure_cpu_waiting_seconds_total").is_some());
    });
}

#[test]
fn events_report_each_change_once_and_in_order() {
    in_node(Init::Systemd, |node| {
        let mut events = call!(node.runtime.get_container_events(GetEventsRequest {})).unwrap();
        let web = node.run_pod(pod("web"));
        let id = node.add(&web, app("app", "exit 3"));
        node.wait_for_exit(&id);
        node.remove_pod(&web.id);

        use ContainerEventType::*;
        let expected = [
            (&web.id, ContainerCreatedEvent),
            (&web.id, ContainerStartedEvent),
            (&id, ContainerCreatedEvent),
            (&id, ContainerStartedEvent),
            (&id, ContainerStoppedEvent),
            (&web.id, ContainerStoppedEvent),
            (&id, ContainerDeletedEvent),
            (&web.id, ContainerDeletedEvent),
        ];
        for (expected_id, expected_type) in expected {
            let event = node.block_on(events.message()).unwrap().unwrap();
            assert_eq!(&event.container_id, expected_id);
            assert_eq!(event.container_event_type(), expected_type);
            assert_eq!(
                event.pod_sandbox_status.unwrap().metadata.unwrap().uid,
                "uid-web"
            );
        }
    });
}

#[test]
fn a_list_too_long_for_one_message_comes_as_a_stream() {
    in_node(Init::Systemd, |node| {
        let web = node.run_host_network_pod();
        for index in 0..40 {
            let config = idle(&format!("app-{index}"))
                .with(|app| app.annotations = [("large".into(), "x".repeat(500_000))].into());
            node.try_create(&web, config).unwrap();
        }

        let request = ListContainersRequest::default();
        call!(node.runtime.list_containers(request)).unwrap_err();

        let request = StreamContainersRequest::default();
        let mut batches = call!(node.runtime.stream_containers(request)).unwrap();
        let mut ids = Vec::new();
        while let Some(batch) = node.block_on(batches.message()).unwrap() {
            assert!(!batch.containers.is_empty());
            ids.extend(batch.containers.into_iter().map(|app| app.id));
        }
        assert_eq!(ids.len(), 40);
        assert!(ids.is_sorted_by(|a, b| a < b));

        // The other streamed lists work too. The macro returns the first message of a stream, or
        // `None` if the stream is empty.
        macro_rules! first_batch {
            ($service:ident.$method:ident, $request:ident) => {
                node.block_on(
                    call!(node.$service.$method($request::default()))
                        .unwrap()
                        .message(),
                )
                .unwrap()
            };
        }

        let pods = first_batch!(runtime.stream_pod_sandboxes, StreamPodSandboxesRequest);
        assert_eq!(pods.unwrap().pod_sandboxes, node.pods());

        let app_stats = first_batch!(runtime.stream_container_stats, StreamContainerStatsRequest);
        assert_eq!(app_stats, None);

        let stats = first_batch!(
            runtime.stream_pod_sandbox_stats,
            StreamPodSandboxStatsRequest
        );
        assert_eq!(stats.unwrap().pod_sandbox_stats.len(), 1);

        let metrics = first_batch!(
            runtime.stream_pod_sandbox_metrics,
            StreamPodSandboxMetricsRequest
        );
        assert_eq!(metrics.unwrap().pod_sandbox_metrics.len(), 1);

        let images = first_batch!(images.stream_images, StreamImagesRequest);
        assert_eq!(images.unwrap().images.len(), 1);
    });
}

/// Scripts that were written for containerd read these fields of `crictl inspect`.
#[test]
fn inspect_templates_for_containerd_work() {
    in_node(Init::Systemd, |node| {
        let web = node.run_pod(pod("web"));
        let id = node.add(&web, idle("app"));
        let template = "{{.info.sandboxID}} {{.info.config.metadata.name}} \
                        {{index .info.runtimeSpec.process.args 0}} {{.info.imageSpec.os}}";
        assert_eq!(
            sh(&format!(
                "crictl inspect -o go-template --template '{template}' {id}"
            )),
            format!("{} app sh linux", web.id)
        );

        // These are the usual ways to enter a pod's network with nsenter.
        let network = ".info.runtimeSpec.linux.namespaces[] | select(.type == \"network\").path";
        for enter in [
            format!("-n -t $(crictl inspect -o go-template --template '{{{{.info.pid}}}}' {id})"),
            format!("-n -t $(crictl inspectp {} | jq .info.pid)", web.id),
            format!("--net=$(crictl inspect {id} | jq -r '{network}')"),
            format!("--net=$(crictl inspectp {} | jq -r '{network}')", web.id),
        ] {
            assert!(sh(&format!("nsenter {enter} ip address")).contains(&node.address(&web)));
        }
    });
}

#[test]
fn checkpoints_are_unimplemented() {
    in_node(Init::None, |node| {
        let request = CheckpointContainerRequest::default();
        assert_refused(
            call!(node.runtime.checkpoint_container(request)),
            Code::Unimplemented,
            &["checkpoints"],
        );
        assert_refused(
            call!(node.runtime.checkpoint_pod(CheckpointPodRequest::default())),
            Code::Unimplemented,
            &["checkpoints"],
        );
        assert_refused(
            call!(node.runtime.restore_pod(RestorePodRequest::default())),
            Code::Unimplemented,
            &["checkpoints"],
        );
    });
}
