//! Limits, the device filter, OOM kills and statistics. These run on this machine's cgroups, and again on v2 in the VM.

use lab::api::*;
use lab::node::{assert_refused, has_cgroup_v2};
use lab::request::{app, idle, pod};
use lab::shell::until;
use lab::{Code, Init, Node, call, in_node, sh};

/// Memory, CPU quota and period, CPU shares (a weight on v2), and CPUs, as the app itself reads them.
fn limits(node: &Node, id: &str) -> String {
    let script = "cd /sys/fs/cgroup; [ -e cpu.max ] && echo $(cat memory.max cpu.max cpu.weight cpuset.cpus) || \
                  echo $(cat memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us cpu/cpu.shares cpuset/cpuset.cpus)";
    node.exec(id, script)
}

/// Opens a device that exists on every machine and is not among the harmless, through a node of the app's own making.
const OPEN_KMSG: &str = "rm -f /dev/made; mknod /dev/made c 1 11; for way in '<' '>'; do (eval \"exec 3$way/dev/made\") 2>/dev/null && echo \"$way\"; done; true";

fn with_kmsg(permissions: &str) -> ContainerConfig {
    let device = Device {
        container_path: "/dev/granted".into(),
        host_path: "/dev/kmsg".into(),
        permissions: permissions.into(),
    };
    idle(permissions).with(|app| app.devices = vec![device])
}

#[test]
fn limits_and_device_rules_hold_through_a_resize_and_a_reload() {
    in_node(Init::Systemd, |node| {
        let web = node.quick_pod();
        let asked = LinuxContainerResources {
            memory_limit_in_bytes: 64 << 20,
            cpu_quota: 90_000,
            cpu_period: 100_000,
            cpu_shares: 512,
            cpuset_cpus: "0".into(),
            hugepage_limits: vec![HugepageLimit {
                page_size: "2MB".into(),
                limit: 0,
            }],
            ..Default::default()
        };
        let (limited, plain) = (
            node.add(
                &web,
                with_kmsg("w").with(|app| *app.resources() = asked.clone()),
            ),
            node.add(&web, idle("plain")),
        );
        let shares = if has_cgroup_v2() { 59 } else { 512 };
        assert_eq!(
            limits(node, &limited),
            format!("{} 90000 100000 {shares} 0", 64 << 20)
        );
        assert_eq!(
            [&limited, &plain].map(|id| node.exec(id, OPEN_KMSG)),
            [">", ""]
        );
        assert_eq!(
            node.exec(
                &limited,
                "stat -c %t:%T /dev/granted; head -c 3 /dev/zero | wc -c"
            ),
            "1:b\n3"
        );

        let resize = |id: &str, linux| {
            let request = UpdateContainerResourcesRequest {
                container_id: id.into(),
                linux: Some(linux),
                ..Default::default()
            };
            call!(node.runtime.update_container_resources(request))
        };
        resize(
            &limited,
            LinuxContainerResources {
                memory_limit_in_bytes: 96 << 20,
                cpu_quota: 80_000,
                ..Default::default()
            },
        )
        .unwrap();
        let bad = LinuxContainerResources {
            memory_limit_in_bytes: 32 << 20,
            cpu_shares: 2,
            cpu_quota: 1,
            ..Default::default()
        };
        assert_refused(
            resize(&limited, bad),
            Code::InvalidArgument,
            &["change the limits of app w"],
        );
        sh("systemctl daemon-reload; systemctl daemon-reexec");

        assert_eq!(
            limits(node, &limited),
            format!("{} 80000 100000 {shares} 0", 96 << 20)
        );
        assert_eq!(
            [&limited, &plain].map(|id| node.exec(id, OPEN_KMSG)),
            [">", ""]
        );
        let reported = node.status(&limited).resources.unwrap().linux.unwrap();
        assert_eq!(
            reported,
            LinuxContainerResources {
                memory_limit_in_bytes: 96 << 20,
                cpu_quota: 80_000,
                ..asked
            }
        );

        let unstarted = node
            .try_create(&web, idle("unstarted").limited_to_mib(64))
            .unwrap();
        resize(
            &unstarted,
            LinuxContainerResources {
                memory_limit_in_bytes: 32 << 20,
                ..Default::default()
            },
        )
        .unwrap();
        node.try_start(&unstarted).unwrap();
        assert!(limits(node, &unstarted).starts_with(&format!("{} ", 32 << 20)));
    });
}

#[test]
fn unified_settings_apply_on_v2_and_are_refused_on_v1() {
    in_node(Init::Systemd, |node| {
        let config =
            app("app", "cd /sys/fs/cgroup; echo $(cat memory.high memory.oom.group memory.swap.max hugetlb.2MB.max)")
                .with(|app| {
                    let resources = app.resources();
                    resources.unified =
                        [("memory.high".into(), "41943040".into()), ("memory.oom.group".into(), "1".into())].into();
                    (resources.memory_limit_in_bytes, resources.memory_swap_limit_in_bytes) = (64 << 20, 65 << 20);
                    resources.hugepage_limits = vec![HugepageLimit { page_size: "2MB".into(), limit: 4 << 20 }];
                });
        if has_cgroup_v2() {
            assert_eq!(
                node.output_of(&node.quick_pod(), config),
                "41943040 1 1048576 4194304"
            );
        } else {
            assert_refused(
                node.try_add(&node.quick_pod(), config),
                Code::FailedPrecondition,
                &["memory.high", "cgroup v1"],
            );
        }
    });
}

#[test]
fn an_app_that_runs_out_of_memory_is_oom_killed_every_time() {
    in_node(Init::Systemd, |node| {
        let web = node.quick_pod();
        let glutton = "dd if=/dev/zero of=/dev/null bs=20M count=1";
        for _ in 0..if lab::node::is_emulated() { 5 } else { 100 } {
            let id = node.add(
                &web,
                app("app", &format!("exec {glutton}")).limited_to_mib(15),
            );
            let status = node.wait_for_exit(&id);
            assert_eq!(
                (status.exit_code, status.reason.as_str()),
                (137, "OOMKilled")
            );
            node.remove(&id);
        }

        // The death of a child does not taint a later stop.
        let survivor = node.add(
            &web,
            app("survivor", &format!("{glutton}; echo $?; exec sleep 1000")).limited_to_mib(15),
        );
        node.wait_for_output(&survivor, "137\n");
        node.stop(&survivor, 0);
        assert_eq!(node.status(&survivor).reason, "Error");
    });
}

#[test]
fn an_app_is_killed_before_its_supervisor_at_the_pods_limit() {
    in_node(Init::Systemd, |node| {
        lab::shell::write(
            "/run/systemd/system/small.slice",
            "[Slice]\nMemoryMax=24M\nMemorySwapMax=0\n",
        );
        let web = node.run_pod(
            pod("web")
                .on_host_network()
                .with(|pod| pod.linux().cgroup_parent = "small.slice".into()),
        );
        let id = node.add(
            &web,
            app("app", "exec dd if=/dev/zero of=/dev/null bs=40M count=1"),
        );
        assert_eq!(
            (node.wait_for_exit(&id).reason.as_str(), node.is_ready(&web)),
            ("OOMKilled", true)
        );
    });
}

#[test]
fn statistics_count_what_the_app_did() {
    in_node(Init::Systemd, |node| {
        let script = "dd if=/dev/zero of=/file bs=1M count=3; dd if=/dev/zero of=/dev/shm/held bs=1M count=8; echo ready; while :; do :; done";
        let id = node.add(&node.quick_pod(), app("app", script).limited_to_mib(64));
        node.wait_for_output(&id, "ready\n");
        let read = || {
            call!(
                node.runtime
                    .list_container_stats(ListContainerStatsRequest::default())
            )
            .unwrap()
            .stats
            .remove(0)
        };
        let cpu =
            |stats: &ContainerStats| stats.cpu.unwrap().usage_core_nano_seconds.unwrap().value;
        let first = read();
        let later = until("the layer is measured and time is spent", || {
            let stats = read();
            let layer = stats
                .writable_layer
                .clone()
                .unwrap()
                .used_bytes
                .unwrap()
                .value;
            if (3 << 20..4 << 20).contains(&layer) && cpu(&stats) > cpu(&first) + 100_000_000 {
                Ok(stats)
            } else {
                Err(format!("{stats:?}"))
            }
        });
        let memory = later.memory.unwrap();
        let working_set = memory.working_set_bytes.unwrap().value;
        assert!((8 << 20..20 << 20).contains(&working_set), "{memory:?}");
        assert_eq!(
            working_set + memory.available_bytes.unwrap().value,
            64 << 20
        );
        assert_eq!(later.attributes.unwrap().id, id);
        assert_eq!(
            memory.psi.is_some(),
            has_cgroup_v2() && std::fs::read("/proc/pressure/memory").is_ok()
        );
    });
}
