//! Tests what Kubernetes 1.38 has added to CRI: ulimits, cgroup namespaces and isolated pods.
//! `writable_cgroups` has the rest.

use lab::api::*;
use lab::node::{assert_refused, has_cgroup_v2};
use lab::request::{app, idle, number, pod};
use lab::runtime::CNI_CONFIG;
use lab::{Code, Init, call, in_node, sh};

fn with_ulimits(config: ContainerConfig, limits: &[(&str, i64, i64)]) -> ContainerConfig {
    let ulimit = |&(name, soft, hard): &(&str, i64, i64)| Ulimit {
        name: name.into(),
        soft: number(soft),
        hard: number(hard),
    };
    config.with(|app| app.security().ulimits = limits.iter().map(ulimit).collect())
}

#[test]
fn each_addition_is_advertised_by_its_flag() {
    in_node(Init::Systemd, |node| {
        lab::flavour::build(&node.program, "kvm", "--accel tcg");
        let status = call!(node.runtime.status(StatusRequest::default())).unwrap();
        let features = status.features.unwrap();
        assert!(
            features.container_ulimits
                && features.cgroup_mount_mode
                && features.pod_network_isolated
        );
        assert!(!features.seccomp_profile_oci);
        for handler in status.runtime_handlers {
            let has_both_modes = handler.features.unwrap().cgroup_namespaces;
            assert_eq!(has_both_modes, handler.name != "kvm", "{}", handler.name);
        }

        let from_registry = idle("app").with(|app| {
            let profile = app.security().seccomp.as_mut().unwrap();
            profile.set_profile_type(security_profile::ProfileType::Oci);
        });
        let outcome = node.try_create(&node.run_host_network_pod(), from_registry);
        assert_refused(
            outcome,
            Code::InvalidArgument,
            &["profiles from a registry"],
        );
    });
}

#[test]
fn an_apps_ulimits_replace_the_nodes_for_it_and_its_commands() {
    in_node(Init::Systemd, |node| {
        node.restart_daemon(&[
            "--default-ulimit",
            "nofile=500",
            "--default-ulimit",
            "core=1024",
        ]);
        let web = node.run_host_network_pod();
        let id = node.add(
            &web,
            with_ulimits(idle("app"), &[("nofile", 100, 200), ("stack", 1 << 20, -1)]),
        );
        for process in ["1", "self"] {
            let script =
                format!("grep -E 'stack|core|open' /proc/{process}/limits | cut -c 27-60 | xargs");
            assert_eq!(
                node.exec(&id, &script),
                "1048576 unlimited 1024 1024 100 200"
            );
        }

        let unlimited = with_ulimits(app("many", "ulimit -n"), &[("nofile", -1, -1)]);
        assert!(node.output_of(&web, unlimited).parse::<u32>().unwrap() > 1000);

        for (limits, cause) in [
            (&[("files", 1, 1)][..], "no such limit"),
            (&[("core", 2, 1)], "above the hard"),
            (&[("core", -1, 1)], "above the hard"),
            (&[("core", -2, 1)], "neither a limit nor -1"),
            (&[("core", 1, 1), ("core", 1, 1)], "given twice"),
            (&[("nofile", 1, i64::MAX)], "fs.nr_open"),
        ] {
            let outcome = node.try_create(&web, with_ulimits(idle("bad"), limits));
            let named = format!("the ulimit {}", limits[0].0);
            assert_refused(outcome, Code::InvalidArgument, &[&named, cause]);
        }
        let half = with_ulimits(idle("bad"), &[("core", 1, 1)])
            .with(|app| app.security().ulimits[0].hard = None);
        assert_refused(
            node.try_create(&web, half),
            Code::InvalidArgument,
            &["both a soft and a hard"],
        );
    });
}

#[test]
fn an_app_chooses_its_cgroup_namespace_whatever_its_privileges() {
    in_node(Init::Systemd, |node| {
        let options = |mode: NamespaceMode| Some(CgroupNamespace { mode: mode.into() });
        let web = node.run_pod(pod("web").on_host_network().privileged());
        let nodes = sh("readlink /proc/1/ns/cgroup");

        for is_privileged in [false, true] {
            let by_default = has_cgroup_v2() && !is_privileged;
            for (asked, has_its_own) in [
                (None, by_default),
                (options(NamespaceMode::Container), true),
                (options(NamespaceMode::Node), false),
            ] {
                let config = idle("app").with(|app| {
                    app.namespaces().cgroupns_options = asked;
                    app.security().privileged = is_privileged;
                });
                let id = node.add(&web, config);
                let seen = node.exec(
                    &id,
                    "readlink /proc/1/ns/cgroup; readlink /proc/self/ns/cgroup",
                );
                let (first, command) = seen.split_once('\n').unwrap();
                assert_eq!((first != nodes, first), (has_its_own, command), "{asked:?}");
                assert_eq!(
                    node.exec(&id, "cat /proc/self/cgroup").contains(&id),
                    !has_its_own
                );
                node.remove(&id);
            }
        }

        for mode in [NamespaceMode::Pod, NamespaceMode::Target] {
            let config = idle("bad").with(|app| app.namespaces().cgroupns_options = options(mode));
            assert_refused(
                node.try_create(&web, config),
                Code::InvalidArgument,
                &["CONTAINER or NODE"],
            );
        }
        let for_pod = pod("bad")
            .with(|pod| pod.namespaces().cgroupns_options = options(NamespaceMode::Container));
        assert_refused(
            node.try_run_pod(for_pod),
            Code::InvalidArgument,
            &["cgroupns_options"],
        );

        let mapped = node.run_pod(pod("mapped").in_user_namespace());
        let on_node = idle("bad")
            .inside(&mapped)
            .with(|app| app.namespaces().cgroupns_options = options(NamespaceMode::Node));
        assert_refused(
            node.try_create(&mapped, on_node),
            Code::InvalidArgument,
            &["user namespace"],
        );
    });
}

#[test]
fn an_isolated_pod_has_only_loopback_and_needs_no_plugin() {
    in_node(Init::Systemd, |node| {
        lab::flavour::build_bootable(&node.program, "kvm", "");
        std::fs::remove_file(CNI_CONFIG).unwrap();
        let isolated = |name| pod(name).with(|pod| pod.set_pod_network(PodNetwork::Isolated));

        for (handler, config) in [
            ("", isolated("plain")),
            ("", isolated("mapped").in_user_namespace()),
            ("kvm", isolated("machine")),
        ] {
            let alone = node.try_run_pod_as(handler, config).unwrap();
            assert_eq!(
                node.pod_status(&alone).network.unwrap(),
                PodSandboxNetworkStatus::default()
            );
            let script = "httpd -h /etc; wget -q -O - 127.0.0.1/hostname; ip -o link show up | cut -d : -f 2";
            let output = node.output_of(&alone, app("app", script).inside(&alone));
            assert_eq!(output, format!("{}\n lo", alone.config.hostname));
        }
        node.restart_daemon(&[]);

        let on_host = node.run_pod(isolated("on-host").on_host_network());
        let namespace = node.output_of(&on_host, app("app", "readlink /proc/self/ns/net"));
        assert_eq!(namespace, sh("readlink /proc/1/ns/net"));

        let with_port = isolated("bad").with(|pod| {
            pod.port_mappings.push(PortMapping {
                host_port: 80,
                ..Default::default()
            });
        });
        assert_refused(
            node.try_run_pod(with_port),
            Code::InvalidArgument,
            &["host port"],
        );
    });
}
