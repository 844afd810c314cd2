//! Tests which requests a virtual machine refuses, and how a pod's request sizes its guest.

use lab::api::*;
use lab::node::{assert_refused, nacelle};
use lab::request::{app, idle, pod, volume};
use lab::{Code, Init, flavour, in_node, sh};

use super::{boot, boot_as};

#[test]
fn what_a_machine_cannot_do_is_refused_by_name() {
    in_node(Init::Systemd, |node| {
        let web = boot(node, pod("web").privileged(), "");
        assert_refused(
            node.try_run_pod_as("kvm", pod("host").on_host_network()),
            Code::InvalidArgument,
            &["kvm cannot give it the host's network namespace"],
        );

        let range = vec![IdMapping {
            container_id: 0,
            host_id: 1 << 20,
            length: 65536,
        }];
        let users = UserNamespace {
            mode: NamespaceMode::Pod.into(),
            uids: range.clone(),
            gids: range,
        };
        assert_refused(
            node.try_run_pod_as(
                "kvm",
                pod("mapped").with(|pod| pod.namespaces().userns_options = Some(users)),
            ),
            Code::InvalidArgument,
            &["kvm cannot give it a user namespace"],
        );

        let label = SeLinuxOption {
            level: "s0:c1".into(),
            ..Default::default()
        };
        let gpu = CdiDevice {
            name: "lab.example/gpu=0".into(),
        };
        let device = Device {
            host_path: "/dev/kmsg".into(),
            ..Default::default()
        };
        let propagating = Mount {
            propagation: MountPropagation::PropagationHostToContainer.into(),
            ..volume("/var", "/data")
        };
        for (config, what) in [
            (
                idle("app").in_pid_namespace(NamespaceMode::Node),
                "the host's PID namespace",
            ),
            (
                idle("app").with(|app| app.devices.push(device)),
                "the host's device /dev/kmsg",
            ),
            (
                idle("app").with(|app| app.cdi_devices.push(gpu)),
                "the host's device lab.example/gpu=0",
            ),
            (
                idle("app").with(|app| app.security().apparmor = Some(SecurityProfile::default())),
                "an AppArmor profile",
            ),
            (
                idle("app").with(|app| app.security().selinux_options = Some(label)),
                "an SELinux label",
            ),
            (
                idle("app").mounting(propagating),
                "mount propagation for /data",
            ),
        ] {
            assert_refused(
                node.try_create(&web, config),
                Code::InvalidArgument,
                &[what],
            );
        }

        // One of these flavours has no time to boot, and the other has too little memory.
        sh("cd /etc/nacelle/stage1.d; \
            sed 's/^boot-timeout.*/boot-timeout-seconds = 0/' kvm.toml >no-time.toml; \
            sed 's/^cmdline.*/cmdline = \"mem=1M\"/;\
            s/^boot-timeout.*/boot-timeout-seconds = 5/' kvm.toml >no-memory.toml");
        assert_refused(
            node.try_run_pod_as("no-time", pod("late")),
            Code::DeadlineExceeded,
            &["boot the virtual machine: it is not up after 0 seconds"],
        );

        let status = node.try_run_pod_as("no-memory", pod("late")).unwrap_err();
        assert!(status.message().contains("its console"));
    });
}

#[test]
fn a_guest_gets_all_of_a_long_boot_timeout() {
    in_node(Init::Systemd, |node| {
        // This is longer than the daemon waits for any other answer of a supervisor.
        flavour::build(&nacelle(), "slow", "--accel tcg");
        sh(
            r#"printf '#!/usr/bin/sh\nexec /usr/bin/sleep 1000\n' | install /dev/stdin /run/qemu
              sed -i -e 's/^boot-timeout.*/boot-timeout-seconds = 112/' \
                     -e 's|^qemu.*|qemu = "/run/qemu"|' /etc/nacelle/stage1.d/slow.toml"#,
        );
        assert_refused(
            node.try_run_pod_as("slow", pod("late")),
            Code::DeadlineExceeded,
            &["it is not up after 112 seconds"],
        );
    });
}

#[test]
fn two_flavours_run_side_by_side_and_a_guest_is_sized_by_its_pod() {
    in_node(Init::Systemd, |node| {
        let resources = LinuxContainerResources {
            memory_limit_in_bytes: 1 << 30,
            cpu_quota: 150_000,
            cpu_period: 100_000,
            ..Default::default()
        };
        let large = boot(
            node,
            pod("large").with(|pod| pod.linux().resources = Some(resources)),
            "",
        );
        let plain = boot_as(node, "random", pod("plain"), "--kaslr");

        // The script prints the number of processors, and the memory in whole units of 256 MiB.
        let script = "echo $(nproc) $(awk '/MemTotal/ { print int($2 / 262144) }' /proc/meminfo)";
        assert_eq!(
            [large, plain].map(|pod| node.output_of(&pod, app("app", script))),
            ["2 4", "1 1"]
        );
    });
}
