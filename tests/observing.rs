//! What monitors and node agents read: pod statistics, metrics, events, lists as streams, and verbose statuses.

use lab::api::*;
use lab::node::assert_refused;
use lab::request::{app, idle, pod};
use lab::{Code, Init, call, in_node, sh};

#[test]
fn pod_statistics_and_metrics_count_what_the_pod_did() {
    in_node(Init::Systemd, |node| {
        let web =
            node.run_pod(pod("web").with(|pod| pod.linux().cgroup_parent = "web.slice".into()));
        let script = "dd if=/dev/zero of=/dev/shm/held bs=1M count=8; dd if=/dev/zero of=/data/file bs=1M count=2 conv=fsync; \
                      dd if=/dev/zero of=/dev/null bs=40M count=1; ping -c 3 -i 0.1 -s 1000 10.88.0.1; httpd; echo ready; while :; do :; done";
        let config = app("app", script)
            .limited_to_mib(32)
            .mounting(lab::request::volume("/var/data", "/data"));
        let id = node.add(
            &web,
            config.with(|app| {
                (app.resources().cpu_quota, app.resources().cpu_period) = (40_000, 100_000)
            }),
        );
        node.wait_for_output(&id, "ready\n");

        let stats = || {
            call!(
                node.runtime
                    .list_pod_sandbox_stats(ListPodSandboxStatsRequest::default())
            )
            .unwrap()
            .stats
            .remove(0)
            .linux
            .unwrap()
        };
        stats();
        let series = lab::shell::until("it has been throttled for a second", || {
            let metrics = call!(
                node.runtime
                    .list_pod_sandbox_metrics(ListPodSandboxMetricsRequest {})
            )
            .unwrap()
            .pod_metrics
            .remove(0);
            let is_throttled = |it: &Metric| {
                it.name == "container_cpu_cfs_throttled_seconds_total"
                    && it.value.unwrap().value > 0
            };
            if metrics.container_metrics[0]
                .metrics
                .iter()
                .any(is_throttled)
            {
                Ok(metrics)
            } else {
                Err(())
            }
        });
        let stats = stats();
        let network = stats.network.unwrap().default_interface.unwrap();
        assert!(
            network.name == "eth0" && (3000..20_000).contains(&network.tx_bytes.unwrap().value),
            "{network:?}"
        );
        assert!((1..1_000_000_000).contains(&stats.cpu.unwrap().usage_nano_cores.unwrap().value));
        assert!(
            (8 << 20..32 << 20).contains(&stats.memory.unwrap().working_set_bytes.unwrap().value)
        );
        assert_eq!(
            (
                stats.process.unwrap().process_count.unwrap().value,
                stats.containers.len()
            ),
            (3, 1)
        );

        let descriptors = call!(
            node.runtime
                .list_metric_descriptors(ListMetricDescriptorsRequest {})
        )
        .unwrap()
        .descriptors;
        let of_app = &series.container_metrics[0].metrics;
        for metric in series.metrics.iter().chain(of_app) {
            assert_eq!(
                descriptors
                    .iter()
                    .find(|it| it.name == metric.name)
                    .unwrap()
                    .label_keys
                    .len(),
                metric.label_values.len()
            );
        }
        let value = |name: &str| {
            of_app
                .iter()
                .filter(|it| it.name == format!("container_{name}"))
                .map(|it| it.value.unwrap().value)
                .max()
        };
        let exact = [
            "spec_memory_limit_bytes",
            "spec_cpu_quota",
            "spec_cpu_period",
            "processes",
            "threads",
            "sockets",
            "oom_events_total",
        ];
        assert_eq!(
            exact.map(value),
            [32 << 20, 40_000, 100_000, 2, 2, 1, 1].map(Some)
        );
        assert!(
            value("memory_cache") >= Some(8 << 20)
                && value("cpu_cfs_throttled_periods_total") > Some(0)
        );
        // cgroup v1 counts a disk's I/O only once some cgroup has a limit on it.
        if lab::node::is_emulated() {
            assert!(
                value("fs_writes_bytes_total") >= Some(2 << 20)
                    && value("pressure_cpu_waiting_seconds_total").is_some()
            );
        }
        let cgroup = format!("/web.slice/nacelle-{}.service/{id}", web.id);
        assert_eq!(
            of_app[0].label_values,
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

#[test]
fn events_tell_each_change_once_and_in_order() {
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
        for expected in expected {
            let event = node.block_on(events.message()).unwrap().unwrap();
            assert_eq!(
                (&event.container_id, event.container_event_type()),
                expected
            );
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
        let web = node.quick_pod();
        for index in 0..40 {
            let config = idle(&format!("app-{index}"))
                .with(|app| app.annotations = [("large".into(), "x".repeat(500_000))].into());
            node.try_create(&web, config).unwrap();
        }
        call!(
            node.runtime
                .list_containers(ListContainersRequest::default())
        )
        .unwrap_err();
        let (mut batches, mut ids) = (
            call!(
                node.runtime
                    .stream_containers(StreamContainersRequest::default())
            )
            .unwrap(),
            Vec::new(),
        );
        while let Some(batch) = node.block_on(batches.message()).unwrap() {
            assert!(!batch.containers.is_empty());
            ids.extend(batch.containers.into_iter().map(|app| app.id));
        }
        assert!(ids.len() == 40 && ids.is_sorted_by(|a, b| a < b));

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
        assert_eq!(
            first_batch!(runtime.stream_pod_sandboxes, StreamPodSandboxesRequest)
                .unwrap()
                .pod_sandboxes,
            node.pods()
        );
        assert_eq!(
            first_batch!(runtime.stream_container_stats, StreamContainerStatsRequest),
            None
        );
        assert_eq!(
            first_batch!(
                runtime.stream_pod_sandbox_stats,
                StreamPodSandboxStatsRequest
            )
            .unwrap()
            .pod_sandbox_stats
            .len(),
            1
        );
        assert_eq!(
            first_batch!(
                runtime.stream_pod_sandbox_metrics,
                StreamPodSandboxMetricsRequest
            )
            .unwrap()
            .pod_sandbox_metrics
            .len(),
            1
        );
        assert_eq!(
            first_batch!(images.stream_images, StreamImagesRequest)
                .unwrap()
                .images
                .len(),
            1
        );
    });
}

#[test]
fn inspect_templates_for_containerd_work() {
    in_node(Init::Systemd, |node| {
        let web = node.run_pod(pod("web"));
        let id = node.add(&web, idle("app"));
        let template = "{{.info.sandboxID}} {{.info.config.metadata.name}} {{index .info.runtimeSpec.process.args 0}} {{.info.imageSpec.os}}";
        assert_eq!(
            sh(&format!(
                "crictl inspect -o go-template --template '{template}' {id}"
            )),
            format!("{} app sh linux", web.id)
        );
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
        assert_refused(
            call!(
                node.runtime
                    .checkpoint_container(CheckpointContainerRequest::default())
            ),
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
