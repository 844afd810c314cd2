//! Tests limits, the device filter, OOM kills and statistics. `hack/test` runs these tests on the
//! machine's own cgroups, and again on cgroup v2 in the test VM.

use lab::api::*;
use lab::node::{assert_refused, has_cgroup_v2};
use lab::request::{app, idle, pod};
use lab::shell::until;
use lab::{Code, Init, Node, call, in_node, sh};

/// Returns the limits that the app reads in its own cgroup: its memory, its CPU quota and period,
/// its CPU shares (a weight on v2), and its CPUs.
fn limits(node: &Node, id: &str) -> String {
    let script = "cd /sys/fs/cgroup; \
                  [ -e cpu.max ] && echo $(cat memory.max cpu.max cpu.weight cpuset.cpus) || \
                  echo $(cat memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us \
                  cpu/cpu.cfs_period_us cpu/cpu.shares cpuset/cpuset.cpus)";
    node.exec(id, script)
}

/// A script that makes a device node for `/dev/kmsg`, and prints `<` if it can open the node for
/// reading and `>` if it can for writing. Every machine has that device, and no app may use it by
/// default.
const OPEN_KMSG: &str = "rm -f /dev/made; mknod /dev/made c 1 11; for way in '<' '>'; \
                         do (eval \"exec 3$way/dev/made\") 2>/dev/null && echo \"$way\"; done; \
                         true";

/// Returns an idle app that is granted `/dev/kmsg`. The app is named after the permissions.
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
        let web = node.run_host_network_pod();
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
        let config = with_kmsg("w").with(|app| *app.resources() = asked.clone());
        let limited = node.add(&web, config);
        let plain = node.add(&web, idle("plain"));

        // On cgroup v2, 512 shares become a weight of 59.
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

        let good = LinuxContainerResources {
            memory_limit_in_bytes: 96 << 20,
            cpu_quota: 80_000,
            ..Default::default()
        };
        node.try_resize(&limited, good).unwrap();

        // The kernel refuses this quota, so the request's other limits must not stay either.
        let bad = LinuxContainerResources {
            memory_limit_in_bytes: 32 << 20,
            cpu_shares: 2,
            cpu_quota: 1,
            ..Default::default()
        };
        assert_refused(
            node.try_resize(&limited, bad),
            Code::InvalidArgument,
            &["change the limits of app w"],
        );

        // systemd writes its units' limits again when it reloads, and must not touch the app's.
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

        // An app that is resized before it starts gets the new limit.
        let unstarted = node
            .try_create(&web, idle("unstarted").limited_to_mib(64))
            .unwrap();
        let smaller = LinuxContainerResources {
            memory_limit_in_bytes: 32 << 20,
            ..Default::default()
        };
        node.try_resize(&unstarted, smaller).unwrap();
        node.try_start(&unstarted).unwrap();
        assert!(limits(node, &unstarted).starts_with(&format!("{} ", 32 << 20)));
    });
}

/// Returns an app that has settings in CRI's `unified` field, and prints its cgroup's files.
fn with_unified_settings() -> ContainerConfig {
    let script = "cd /sys/fs/cgroup; \
                  echo $(cat memory.high memory.oom.group memory.swap.max hugetlb.2MB.max)";
    app("app", script).with(|app| {
        let resources = app.resources();
        resources.unified = [
            ("memory.high".into(), "41943040".into()),
            ("memory.oom.group".into(), "1".into()),
        ]
        .into();
        resources.memory_limit_in_bytes = 64 << 20;
        resources.memory_swap_limit_in_bytes = 65 << 20;
        resources.hugepage_limits = vec![HugepageLimit {
            page_size: "2MB".into(),
            limit: 4 << 20,
        }];
    })
}

#[test]
#[ignore = "needs cgroup v2, which the test VM has"]
fn unified_settings_apply() {
    assert!(has_cgroup_v2(), "this needs cgroup v2");

    in_node(Init::Systemd, |node| {
        let output = node.output_of(&node.run_host_network_pod(), with_unified_settings());
        assert_eq!(output, "41943040 1 1048576 4194304");
    });
}

#[test]
fn unified_settings_are_accepted_on_v2_and_refused_on_v1() {
    in_node(Init::Systemd, |node| {
        let added = node.try_add(&node.run_host_network_pod(), with_unified_settings());
        if has_cgroup_v2() {
            added.unwrap();
        } else {
            assert_refused(
                added,
                Code::FailedPrecondition,
                &["memory.high", "cgroup v1"],
            );
        }
    });
}

#[test]
fn an_app_that_runs_out_of_memory_is_oom_killed_every_time() {
    in_node(Init::Systemd, |node| {
        let web = node.run_host_network_pod();
        let use_20_mib = "dd if=/dev/zero of=/dev/null bs=20M count=1";
        let rounds = if lab::node::is_emulated() { 5 } else { 100 };
        for _ in 0..rounds {
            let config = app("app", &format!("exec {use_20_mib}")).limited_to_mib(15);
            let id = node.add(&web, config);
            let status = node.wait_for_exit(&id);
            assert_eq!(status.exit_code, 137);
            assert_eq!(status.reason, "OOMKilled");
            node.remove(&id);
        }

        // An app that outlives the OOM kill of a child is not reported as OOM-killed when it is
        // stopped later.
        let script = format!("{use_20_mib}; echo $?; exec sleep 1000");
        let survivor = node.add(&web, app("survivor", &script).limited_to_mib(15));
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
        assert_eq!(node.wait_for_exit(&id).reason, "OOMKilled");
        assert!(node.is_ready(&web));
    });
}

#[test]
fn statistics_count_what_the_app_did() {
    in_node(Init::Systemd, |node| {
        let script = "dd if=/dev/zero of=/file bs=1M count=3; \
                      dd if=/dev/zero of=/dev/shm/held bs=1M count=8; echo ready; while :; do :; \
                      done";
        let id = node.add(
            &node.run_host_network_pod(),
            app("app", script).limited_to_mib(64),
        );
        node.wait_for_output(&id, "ready\n");

        let read = || {
            let request = ListContainerStatsRequest::default();
            let mut response = call!(node.runtime.list_container_stats(request)).unwrap();
            response.stats.remove(0)
        };

        let cpu =
            |stats: &ContainerStats| stats.cpu.unwrap().usage_core_nano_seconds.unwrap().value;
        let first = read();
        let later = until("the layer is measured and time is spent", || {
            let stats = read();
            let layer = stats.writable_layer.as_ref().unwrap();
            let is_measured = (3 << 20..4 << 20).contains(&layer.used_bytes.unwrap().value);
            if is_measured && cpu(&stats) > cpu(&first) + 100_000_000 {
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

        let has_pressure = has_cgroup_v2() && std::fs::read("/proc/pressure/memory").is_ok();
        assert_eq!(memory.psi.is_some(), has_pressure);
    });
}

#[test]
fn a_frozen_app_can_be_stopped_and_so_can_its_pod() {
    in_node(Init::Systemd, |node| {
        let web = node.run_host_network_pod();
        let add_frozen = |name: &str| {
            let id = node.add(&web, idle(name));
            let (tree, command) = if has_cgroup_v2() {
                ("/sys/fs/cgroup", "echo 1 >cgroup.freeze")
            } else {
                ("/sys/fs/cgroup/freezer", "echo FROZEN >freezer.state")
            };
            sh(&format!("cd {tree}/nacelle.slice/*/{id}; {command}"));
            id
        };

        let first = add_frozen("first");
        node.stop(&first, 0);
        assert_eq!(node.status(&first).exit_code, 137);

        let second = add_frozen("second");
        node.try_stop_pod(&web.id).unwrap();
        assert_eq!(
            node.status(&second).state(),
            ContainerState::ContainerExited
        );
    });
}
