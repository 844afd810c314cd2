//! Tests that the daemon's spans join kubelet's traces.

use lab::api::*;
use lab::cluster::{Cluster, container};
use lab::collector::{ADDRESS, Collector, Span, attribute};
use lab::request::{app, pod};
use lab::shell::until;
use lab::{Init, Request, call, in_node};
use serde_json::json;

/// Waits for nacelle's first span that has this name.
fn wait_for_span(collector: &Collector, name: &str) -> Span {
    until(&format!("the span {name} has come"), || {
        let mut spans = collector.spans_of("nacelle").into_iter();
        spans.find(|span| span.name == name).ok_or("not yet")
    })
}

#[test]
fn a_call_is_a_child_of_kubelets_span_and_has_its_steps_as_children() {
    in_node(Init::Systemd, |node| {
        let collector = Collector::start();
        node.restart_daemon(&["--tracing-endpoint", ADDRESS]);
        let tracing = json!({"endpoint": ADDRESS, "samplingRatePerMillion": 1_000_000});
        let cluster = Cluster::start(json!({"tracing": tracing}));
        cluster.run(
            "traced",
            json!({"containers": [container("app", "exec sleep 1000")]}),
        );

        for (method, steps) in [
            (
                "RunPodSandbox",
                &[
                    "set up the network",
                    "launch the supervisor",
                    "set up the pod",
                ][..],
            ),
            ("CreateContainer", &["build the spec", "write the bundle"]),
            ("StartContainer", &["start the process"]),
        ] {
            let ours = wait_for_span(&collector, &format!("runtime.v1.RuntimeService/{method}"));
            let parent = until("kubelet has sent the parent", || {
                let mut spans = collector.spans_of("kubelet").into_iter();
                spans
                    .find(|span| span.span_id == ours.parent_span_id)
                    .ok_or("not yet")
            });
            assert_eq!(
                (&parent.trace_id, &parent.name),
                (&ours.trace_id, &ours.name)
            );
            assert!(parent.start_time_unix_nano <= ours.start_time_unix_nano);
            assert_eq!(attribute(&ours.attributes, "nacelle.pod"), "default/traced");

            for name in steps {
                let step = wait_for_span(&collector, name);
                assert_eq!(
                    (&step.trace_id, &step.parent_span_id),
                    (&ours.trace_id, &ours.span_id)
                );
                assert!(step.end_time_unix_nano <= ours.end_time_unix_nano);
            }
        }
    });
}

#[test]
fn only_sampled_calls_are_sent_and_a_missing_collector_harms_none() {
    in_node(Init::Systemd, |node| {
        node.restart_daemon(&["--tracing-endpoint", ADDRESS]);
        let failing_call = |trace: &str, flags: &str| {
            let mut request = Request::new(PodSandboxStatusRequest {
                pod_sandbox_id: "absent".into(),
                verbose: false,
            });
            let header = format!("00-{}-{}-{flags}", trace.repeat(16), "07".repeat(8));
            request
                .metadata_mut()
                .insert("traceparent", header.parse().unwrap());
            call!(node.runtime.pod_sandbox_status(request)).unwrap_err()
        };
        failing_call("01", "01");
        let web = node.run_pod(pod("web").on_host_network());
        assert_eq!(node.output_of(&web, app("app", "echo ran")), "ran");

        let collector = Collector::start();
        failing_call("02", "00");
        node.remove_pod(&web.id);
        let span = until("a span has come", || {
            failing_call("03", "01");
            collector.spans_of("nacelle").pop().ok_or("not yet")
        });
        assert!(span.status.unwrap().message.contains("not found"));
        for span in collector.spans_of("nacelle") {
            assert!(
                [[1; 16], [3; 16]]
                    .iter()
                    .any(|trace| span.trace_id == trace),
                "{span:?}"
            );
        }
    });
}
