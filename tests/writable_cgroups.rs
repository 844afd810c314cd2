//! Tests apps that ask for a cgroup that they can write to. `hack/test` runs these tests on the
//! machine's own cgroups, and again on cgroup v2 in the test VM.

use lab::api::*;
use lab::image::Layer;
use lab::node::{assert_refused, has_cgroup_v2};
use lab::request::{app, idle, number, pod};
use lab::{Code, Init, debian, in_node, sh};
use serde_json::json;

/// Makes a cgroup, moves the shell there, and tries to lift the app's own limit.
const MANAGE: &str = "cd /sys/fs/cgroup; mkdir inner; echo $$ >inner/cgroup.procs
                      echo +memory >cgroup.subtree_control; echo 8388608 >inner/memory.max
                      (echo max >memory.max) 2>/dev/null
                      echo $(cat /proc/self/cgroup inner/memory.max memory.max)";
const MANAGED: &str = "0::/inner 8388608 67108864";

fn in_mode(config: ContainerConfig, mode: CgroupMountMode) -> ContainerConfig {
    config.with(|app| app.security().set_cgroup_mount_mode(mode))
}

fn writable(config: ContainerConfig) -> ContainerConfig {
    in_mode(config, CgroupMountMode::ReadWrite).limited_to_mib(64)
}

#[test]
fn an_app_manages_what_is_below_its_cgroup_or_is_told_why_not() {
    in_node(Init::Systemd, |node| {
        let web = node.run_pod(pod("web").on_host_network().privileged());
        let read_only = in_mode(
            app("app", "mkdir /sys/fs/cgroup/x 2>&1 || true"),
            CgroupMountMode::ReadOnly,
        );
        assert!(
            node.output_of(&web, read_only.clone())
                .contains("Read-only")
        );
        assert_refused(
            node.try_create(&web, read_only.privileged()),
            Code::InvalidArgument,
            &["cannot be read-only"],
        );

        if !has_cgroup_v2() {
            let outcome = node.try_create(&web, writable(idle("app")));
            return assert_refused(outcome, Code::FailedPrecondition, &["nsdelegate"]);
        }
        let on_node = writable(idle("app")).with(|app| {
            let mode = NamespaceMode::Node.into();
            app.namespaces().cgroupns_options = Some(CgroupNamespace { mode });
        });
        assert_refused(
            node.try_create(&web, on_node),
            Code::InvalidArgument,
            &["host's cgroup namespace"],
        );

        let mapped = node.run_pod(pod("mapped").in_user_namespace());
        for (pod, uid) in [(&web, 0), (&web, 1000), (&mapped, 0), (&mapped, 1000)] {
            let config =
                writable(app("app", MANAGE)).with(|app| app.security().run_as_user = number(uid));
            assert_eq!(node.output_of(pod, config.inside(pod)), MANAGED, "{uid}");
        }
    });
}

#[test]
#[ignore = "needs the test VM: cgroup v2"]
fn the_hosts_root_user_cannot_lift_its_limits_or_outlast_its_pod() {
    in_node(Init::Systemd, |node| {
        let web = node.run_host_network_pod();
        let id = node.add(&web, writable(idle("app")));
        node.try_resize_to_mib(&id, 32).unwrap();
        assert_eq!(node.exec(&id, "cat /sys/fs/cgroup/memory.max"), "33554432");

        // No path to the deepest of these can be opened, and the last ones are refused.
        let nest = "cd /sys/fs/cgroup; name=$(printf %0250d 0)
                    for i in $(seq 40); do mkdir $name 2>/dev/null && cd -P $name || break; done; echo $i";
        assert!((17..=32).contains(&node.exec(&id, nest).parse::<u32>().unwrap()));

        // This is the most that the app can do from another cgroup namespace.
        let visible = format!("/proc/{}/root/sys/fs/cgroup", node.pid(&id));
        sh(&format!("echo max >{visible}/memory.max"));
        let _ = node.try_exec(&id, &["tail", "/dev/zero"], 100);
        let events = sh(&format!("cat /sys/fs/cgroup/*/*/{id}/memory.events.local"));
        assert!(!events.contains("\noom 0"), "{events}");
        node.remove_pod(&web.id);
    });
}

#[test]
#[ignore = "needs the test VM: cgroup v2"]
fn systemd_runs_in_a_user_namespace_and_cannot_lift_its_limits() {
    in_node(Init::Systemd, |node| {
        let unit = "[Service]\nExecStart=/bin/sleep 1000\nMemoryMax=32M";
        let files = Layer::default()
            // Without this file it would be a first boot, which asks questions.
            .file("etc/machine-id", "")
            .file("etc/systemd/system/limited.service", unit)
            .symlink(
                "etc/systemd/system/multi-user.target.wants/limited.service",
                "../limited.service",
            )
            .symlink("etc/systemd/system/console-getty.service", "/dev/null");
        let environment = json!(["PATH=/usr/sbin:/usr/bin", "container=other"]);
        let image = debian::image("systemd")
            .layer(files)
            .with("Env", environment);
        node.publish("library/systemd:latest", &image);

        // systemd mounts its own /run. The capability and the mount count only inside the pod's
        // user namespace.
        let mapped = node.run_pod(pod("mapped").in_user_namespace());
        let config = app(
            "systemd",
            "exec /lib/systemd/systemd --unit multi-user.target",
        )
        .with(|app| {
            app.tty = true;
            let security = app.security();
            security
                .capabilities
                .get_or_insert_default()
                .add_capabilities = vec!["SYS_ADMIN".into()];
            let mut unconfined = SecurityProfile::default();
            unconfined.set_profile_type(security_profile::ProfileType::Unconfined);
            security.apparmor = Some(unconfined);
        });
        let id = node.add(
            &mapped,
            writable(config).of_image("systemd").inside(&mapped),
        );
        node.wait_for_output(&id, "Multi-User System");

        let run = |script| node.exec(&id, script);
        assert_eq!(run("systemctl is-active limited"), "active");
        assert_eq!(
            run("cat /sys/fs/cgroup/system.slice/limited.service/memory.max"),
            "33554432"
        );

        // From a namespace further down, only the files' owner protects them.
        let attempts = "cd /sys/fs/cgroup; exec 2>/dev/null
                        echo max >memory.max; chown root memory.max; chmod 666 memory.max
                        unshare --cgroup sh -c 'echo max >memory.max'
                        cat memory.max";
        assert_eq!(run(attempts), "67108864");
    });
}
