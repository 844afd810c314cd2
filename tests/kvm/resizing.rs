//! Tests that a resize changes the guest, or else is refused.

use lab::api::*;
use lab::client::Pod;
use lab::cluster::{Cluster, container};
use lab::node::{assert_refused, nacelle};
use lab::request::{BUSYBOX, idle, pod};
use lab::shell::{tool, until, write};
use lab::{Code, Init, Node, Status, call, flavour, in_node, sh};
use serde_json::json;

const MEMORY: &str = "awk '/MemTotal/ { print int($2 / 1024) }' /proc/meminfo";

fn limits(mib: i64, millicpus: i64) -> LinuxContainerResources {
    LinuxContainerResources {
        memory_limit_in_bytes: mib << 20,
        cpu_quota: millicpus * 100,
        cpu_period: 100_000,
        ..Default::default()
    }
}

fn resize(node: &Node, pod: &Pod, mib: i64, millicpus: i64) -> Result<(), Status> {
    let request = UpdatePodSandboxResourcesRequest {
        pod_sandbox_id: pod.id.clone(),
        resources: Some(limits(mib, millicpus)),
        overhead: None,
    };
    call!(node.runtime.update_pod_sandbox_resources(request)).map(drop)
}

/// Runs a pod as kubelet does one whose apps all have limits: in a slice that has a limit too.
fn run_limited(node: &Node, mib: i64) -> Pod {
    write("/run/systemd/system/web.slice", "[Slice]\nMemoryMax=2G\n");
    let config = pod("web").privileged().with(|pod| {
        pod.linux().cgroup_parent = "web.slice".into();
        pod.linux().resources = Some(limits(mib, 1000));
    });
    node.try_run_pod_as("kvm", config).unwrap()
}

fn memory_mib(node: &Node, app: &str) -> i64 {
    node.exec(app, MEMORY).parse().unwrap()
}

/// Checks that the guest has room for `limit`, and not much more than its kernel's margin.
#[track_caller]
fn assert_sized_for(memory_mib: i64, limit: i64) {
    assert!(
        (limit..limit + 150).contains(&memory_mib),
        "{memory_mib} MiB for {limit}"
    );
}

/// Returns how much of the guest's memory the host has had to provide.
fn resident_mib() -> i64 {
    let script = "find /proc/$(pgrep qemu-system)/fd -lname '/memfd:memory-backend*' \
                  -exec stat -L -c %b {} + | awk '{ sum += $1 } END { print int(sum / 2048) }'";
    sh(script).parse().unwrap()
}

#[test]
fn a_guest_grows_and_shrinks_with_its_pod_or_the_resize_is_refused() {
    in_node(Init::Systemd, |node| {
        flavour::build_bootable(&nacelle(), "kvm", "");
        flavour::set_option("kvm", "max-cpus", 2);
        flavour::set_option("kvm", "max-added-memory-mib", 1024);
        let web = run_limited(node, 256);
        let app = node.add(&web, idle("app").limited_to_mib(256));
        let at_boot = memory_mib(node, &app);
        let refused =
            |outcome, phrase| assert_refused(outcome, Code::FailedPrecondition, &[phrase]);

        refused(
            node.try_resize_to_mib(&app, 800),
            "the pod's memory limit of 256 MiB",
        );
        refused(resize(node, &web, 2000, 1000), "max-added-memory-mib");
        refused(
            resize(node, &web, 800, 3000),
            "3 processors, and can have at most 2",
        );
        assert_eq!(memory_mib(node, &app), at_boot);

        resize(node, &web, 800, 1500).unwrap();
        node.try_resize_to_mib(&app, 800).unwrap();
        assert_sized_for(memory_mib(node, &app), 800);
        assert_eq!(node.exec(&app, "nproc"), "2");

        // The new memory holds files, and the file server can reach it.
        let filler = node.add(&web, idle("filler").privileged());
        node.exec(
            &filler,
            "mount -t tmpfs -o size=1g tmpfs /tmp; fallocate -l 500M /tmp/large; \
             cp /bin/busybox /copy; cmp /bin/busybox /copy",
        );
        refused(resize(node, &web, 128, 1000), "can spare only");
        assert_sized_for(memory_mib(node, &app), 800);
        node.remove(&filler);

        // A daemon that has restarted can still resize, even to less than the guest has booted with.
        node.restart_daemon(&[]);
        node.try_resize_to_mib(&app, 64).unwrap();
        // The guest's kernel counts the filler's memory as available only a little later.
        until("the guest shrinks", || resize(node, &web, 64, 500));
        assert_sized_for(memory_mib(node, &app), 64);
        assert!(resident_mib() <= 64 + 150, "{}", resident_mib());
        assert_eq!(node.exec(&app, "nproc"), "1");

        resize(node, &web, 400, 2000).unwrap();
        assert_sized_for(memory_mib(node, &app), 400);
        assert_eq!(node.exec(&app, "nproc"), "2");
    });
}

#[test]
fn a_guest_that_does_not_shrink_keeps_its_size() {
    in_node(Init::Systemd, |node| {
        flavour::build_bootable(&nacelle(), "kvm", "");
        let web = run_limited(node, 256);
        let app = node.add(&web, idle("app").privileged());
        resize(node, &web, 400, 1000).unwrap();
        let before = memory_mib(node, &app);

        // The added memory goes, but without its driver the balloon takes nothing.
        node.exec(&app, "rmmod virtio_balloon");
        assert_refused(
            resize(node, &web, 64, 1000),
            Code::FailedPrecondition,
            &["the guest's memory does not shrink"],
        );
        assert_eq!(memory_mib(node, &app), before);
    });
}

#[test]
fn a_guest_grows_for_an_app_whose_pod_has_no_limit() {
    in_node(Init::Systemd, |node| {
        let web = super::boot(node, pod("web"), "");
        let app = node.add(&web, idle("app").limited_to_mib(64));
        node.try_resize_to_mib(&app, 700).unwrap();
        assert_sized_for(memory_mib(node, &app), 700);

        // kubelet can also resize an app by starting it again.
        node.stop(&app, 0);
        let config = idle("app").limited_to_mib(1000);
        let again = node.add(
            &web,
            config.with(|app| app.metadata.as_mut().unwrap().attempt = 1),
        );
        assert_sized_for(memory_mib(node, &again), 1000);

        // A size that is refused stays refused when kubelet tries it again.
        node.stop(&again, 0);
        for attempt in [2, 3] {
            let config = idle("app").limited_to_mib(1 << 20);
            let config = config.with(|app| app.metadata.as_mut().unwrap().attempt = attempt);
            let refusal = node.try_add(&web, config).unwrap_err();
            assert!(
                refusal.message().contains("max-added-memory-mib"),
                "{refusal}"
            );
        }
        let first = node.add(&web, idle("other").limited_to_mib(1300));
        assert_sized_for(memory_mib(node, &first), 1300);
    });
}

#[test]
fn a_pod_or_a_flavour_of_the_last_release_refuses_to_grow() {
    in_node(Init::Systemd, |node| {
        let released = tool("released").join("nacelle");
        flavour::build_bootable(&released, "kvm", "");
        let web = run_limited(node, 128);
        let refused =
            |outcome, phrase| assert_refused(outcome, Code::FailedPrecondition, &[phrase]);
        refused(resize(node, &web, 800, 1000), "lacks the driver virtio_mem");
        node.remove_pod(&web.id);

        flavour::adapt_file_server_to_release();
        node.program = released;
        node.restart_daemon(&[]);
        node.pull(BUSYBOX);
        let web = run_limited(node, 128);
        node.program = nacelle();
        node.restart_daemon(&[]);
        refused(resize(node, &web, 800, 1000), "resize-pod");
        refused(resize(node, &web, 128, 2000), "resize-pod");
        resize(node, &web, 128, 500).unwrap();
    });
}

#[test]
fn kubelet_resizes_a_guest_in_place() {
    in_node(Init::Systemd, |_| {
        let cluster = Cluster::start(json!({}));
        flavour::build_bootable(&nacelle(), "kvm", "");
        super::add_runtime_class_with_overhead(&cluster);
        let resources = |mib: i64| json!({"limits": {"memory": format!("{mib}Mi")}, "requests": {"memory": "64Mi"}});
        let mut app = container("app", "exec sleep 1000");
        app["resources"] = resources(128);
        cluster.run(
            "machine",
            json!({"runtimeClassName": "kvm", "containers": [app]}),
        );

        for mib in [800, 200] {
            let patch =
                json!({"spec": {"containers": [{"name": "app", "resources": resources(mib)}]}});
            cluster.kubectl(&format!(
                "patch pod machine --subresource resize --patch '{patch}'"
            ));
            let limit = ".status.containerStatuses[0].resources.limits.memory";
            cluster.wait_for("pod machine", limit, &format!("{mib}Mi"));
            lab::eventually("the guest has its new size", || {
                let memory: i64 = cluster.exec("machine", MEMORY).parse().unwrap();
                (mib..mib + 150).contains(&memory)
            });
        }
        assert_eq!(
            cluster.get("pod machine", ".status.containerStatuses[0].restartCount"),
            "0"
        );
    });
}
