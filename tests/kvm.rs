//! Pods in virtual machines. They are emulated, so each test makes the most of one boot.

use lab::api::*;
use lab::client::Pod;
use lab::cluster::{Cluster, container};
use lab::image::{Image, Layer, compile};
use lab::node::{assert_refused, nacelle};
use lab::request::{app, idle, number, pod, volume};
use lab::runtime::{bridge, host_local, portmap, set_network};
use lab::shell::{program, try_sh, until, write};
use lab::{Code, Init, Node, call, eventually, flavour, in_node, sh};
use serde_json::json;

const SERVER: &str = "hostname >/var/www/index.html; exec httpd -f -h /var/www";

fn boot(node: &Node, config: PodSandboxConfig, flags: &str) -> Pod {
    boot_as(node, "kvm", config, flags)
}

fn boot_as(node: &Node, name: &str, config: PodSandboxConfig, flags: &str) -> Pod {
    flavour::build(&nacelle(), name, &format!("--accel tcg {flags}"));
    // Tests run side by side, and so do their machines.
    sh(&format!(
        "sed -i 's/^boot-timeout-seconds.*/boot-timeout-seconds = 105/' /etc/nacelle/stage1.d/{name}.toml"
    ));
    node.try_run_pod_as(name, config).unwrap()
}

fn fetch(address: &str) -> String {
    until("the pod answers", || {
        try_sh(&format!(
            "curl --silent --fail --max-time 5 'http://{address}'"
        ))
    })
}

#[test]
fn under_kubelet_a_machine_and_a_namespace_pod_talk_to_each_other() {
    in_node(Init::Systemd, |node| {
        let cluster = Cluster::start(
            json!({"configMapAndSecretChangeDetectionStrategy": "Get", "syncFrequency": "3s"}),
        );
        flavour::build(&nacelle(), "kvm", "--accel tcg");
        cluster.add_runtime_class("kvm");
        cluster.kubectl("create configmap settings --from-literal colour=red");
        let mut server = container("server", SERVER);
        server["volumeMounts"] = json!([{"name": "settings", "mountPath": "/settings"}]);
        let volumes = json!([{"name": "settings", "configMap": {"name": "settings"}}]);
        let last_words = container("setup", "printf prepared >/dev/termination-log");
        cluster.run(
            "plain",
            json!({"containers": [container("server", SERVER)]}),
        );
        cluster.run("machine", json!({"runtimeClassName": "kvm", "initContainers": [last_words], "containers": [server], "volumes": volumes}));

        for (from, to) in [("plain", "machine"), ("machine", "plain")] {
            let address = cluster.get(&format!("pod {to}"), ".status.podIP");
            assert_eq!(
                until("it answers", || try_sh(&format!(
                    "{} exec {from} -c server -- wget -qO- {address}",
                    Cluster::KUBECTL
                ))),
                to
            );
        }
        assert_eq!(
            cluster.kubectl("exec machine -c server -- uname -r"),
            flavour::release()
        );
        assert_ne!(sh("uname -r"), flavour::release());
        assert_eq!(
            cluster.get(
                "pod machine",
                ".status.initContainerStatuses[0].state.terminated.message"
            ),
            "prepared"
        );
        cluster.kubectl("patch configmap settings --patch '{\"data\": {\"colour\": \"blue\"}}'");
        eventually("the update shows", || {
            cluster.kubectl("exec machine -c server -- cat /settings/colour") == "blue"
        });

        cluster.kubectl(
            "debug machine --quiet --image busybox --target server --container added -- sleep 1000",
        );
        assert_eq!(
            until("the added app runs", || try_sh(&format!(
                "{} exec machine -c added -- cat /proc/1/comm",
                Cluster::KUBECTL
            ))),
            "httpd"
        );
        let added = node
            .apps()
            .into_iter()
            .find(|app| app.metadata.as_ref().unwrap().name == "added")
            .unwrap()
            .id;
        node.remove(&added);
        assert_eq!(
            fetch(&cluster.get("pod machine", ".status.podIP")),
            "machine"
        );
        cluster.kubectl("delete pods plain machine");
    });
}

#[test]
fn apps_behave_as_they_do_in_namespaces() {
    in_node(Init::Systemd, |node| {
        // As kubelet would limit it, with the overhead of our RuntimeClass.
        write(
            "/run/systemd/system/web.slice",
            format!("[Slice]\nMemoryMax={}M\nMemorySwapMax=0\n", 128 + 256),
        );
        let web = boot(
            node,
            pod("web").with(|pod| {
                pod.linux().cgroup_parent = "web.slice".into();
                pod.linux().sysctls = [("net.ipv4.conf.eth0.arp_ignore".into(), "2".into())].into();
                pod.linux().resources = Some(LinuxContainerResources {
                    memory_limit_in_bytes: 128 << 20,
                    ..Default::default()
                });
            }),
            "",
        );
        let id = node.add(
            &web,
            app("app", "seq 50000; echo said >&2; printf tail; exit 7"),
        );
        assert_eq!(
            (
                node.wait_for_exit(&id).exit_code,
                node.log(&id).stderr.as_str()
            ),
            (7, "said\n")
        );
        assert!(node.log(&id).stdout == sh("seq 50000") + "\ntail");
        let script = "id -u; grep Seccomp: /proc/self/status; cat /proc/sys/net/ipv4/conf/eth0/arp_ignore /sys/fs/cgroup/memory.max; tty";
        let config = app("terminal", script)
            .limited_to_mib(32)
            .with(|app| (app.tty, app.security().run_as_user) = (true, number(33)));
        assert_eq!(
            node.output_of(&web, config),
            "33\nSeccomp:\t2\n2\n33554432\n/dev/pts/0"
        );
        assert_refused(
            node.try_add(
                &web,
                idle("absent").with(|app| app.command = vec!["absent".into()]),
            ),
            Code::InvalidArgument,
            &["not found in $PATH"],
        );
        // At its own limit, and at the machine's.
        for config in [
            app("small", "exec dd if=/dev/zero of=/dev/null bs=20M count=1").limited_to_mib(15),
            app("large", "exec dd if=/dev/zero of=/dev/null bs=200M count=1"),
        ] {
            assert_eq!(
                node.wait_for_exit(&node.add(&web, config)).reason,
                "OOMKilled"
            );
        }

        let shell = node.add(
            &web,
            app("shell", "httpd -p 127.0.0.1:80 -h /etc; wc -l")
                .limited_to_mib(64)
                .with(|app| (app.stdin, app.stdin_once) = (true, true)),
        );
        let survivor =
            "echo up; until [ -e /go ]; do sleep 0.1; done; seq 50000 && touch /survived";
        sh(&format!(
            "crictl exec {shell} sh -c '{survivor}' </dev/null >/run/survivor 2>&1 &"
        ));
        until("the command runs", || try_sh("grep up /run/survivor"));
        node.restart_daemon(&[]);
        node.exec(
            &shell,
            "touch /go; until [ -e /survived ]; do sleep 0.1; done",
        );
        sh(&format!(
            "head -c 3000000 /dev/urandom >/run/input; crictl exec -i {shell} cat </run/input | (sleep 1; cmp - /run/input)"
        ));
        assert_refused(
            node.try_exec(&shell, &["sleep", "1000"], 1),
            Code::DeadlineExceeded,
            &["timed out"],
        );
        sh(&format!(
            "systemd-run --quiet \"$(command -v crictl)\" port-forward {} 8080:80",
            web.id
        ));
        assert_eq!(fetch("127.0.0.1:8080/hostname"), "web");
        let linux = Some(LinuxContainerResources {
            memory_limit_in_bytes: 48 << 20,
            ..Default::default()
        });
        call!(
            node.runtime
                .update_container_resources(UpdateContainerResourcesRequest {
                    container_id: shell.clone(),
                    linux,
                    ..Default::default()
                })
        )
        .unwrap();
        eventually("the statistics show the new limit", || {
            let memory = call!(node.runtime.container_stats(ContainerStatsRequest {
                container_id: shell.clone()
            }))
            .unwrap()
            .stats
            .unwrap()
            .memory
            .unwrap();
            memory.working_set_bytes.unwrap().value + memory.available_bytes.unwrap().value
                == 48 << 20
        });
        assert_eq!(sh(&format!("seq 1000 | crictl attach -i {shell}")), "1000");

        let polite = node.add(
            &web,
            app(
                "polite",
                "trap 'exit 3' TERM; echo up; while :; do sleep 0.1; done",
            ),
        );
        node.wait_for_output(&polite, "up\n");
        sh(&format!("systemctl stop nacelle-{}", web.id));
        assert_eq!(node.wait_for_exit(&polite).exit_code, 3);
    });
}

#[test]
fn a_privileged_app_has_all_of_the_guest_and_none_of_the_host() {
    in_node(Init::Systemd, |node| {
        let load_bpf = compile(
            "#include <stdio.h>\n#include <unistd.h>\n#include <sys/syscall.h>\n#include <linux/bpf.h>\nint main(void) {\n\
             struct bpf_insn code[] = {{.code = BPF_ALU64 | BPF_MOV | BPF_K}, {.code = BPF_JMP | BPF_EXIT}};\n\
             union bpf_attr attr = {.prog_type = BPF_PROG_TYPE_TRACEPOINT, .insn_cnt = 2, .insns = (long)code, .license = (long)\"GPL\"};\n\
             puts(syscall(SYS_bpf, BPF_PROG_LOAD, &attr, sizeof attr) < 0 ? \"refused\" : \"loaded\"); }",
        );
        node.publish(
            "library/busybox:latest",
            &Image::busybox().layer(Layer::default().program("bin/load-bpf", load_bpf)),
        );
        write("/var/headers/version.h", "headers\n");
        let web = boot(
            node,
            pod("web").privileged(),
            "--cmdline 'lab.mark=1 loglevel=7' --console-dir /var/consoles --add /var/headers:/usr/src/linux",
        );
        let script = "ip link add type dummy && modprobe veth && grep -c ^dummy /proc/modules; mount -t tracefs tracefs /tmp && cat /tmp/current_tracer; load-bpf; \
                      grep -o lab.mark=1 /proc/cmdline; cat /usr/src/linux/version.h; echo 'said by the app' >/dev/kmsg; ! cat /dev/vport*p1 2>/dev/null";
        assert_eq!(
            node.output_of(&web, app("tester", script).privileged()),
            "1\nnop\nloaded\nlab.mark=1\nheaders"
        );
        eventually("the console is saved", || {
            sh(&format!(
                "grep -c -e 'Linux version' -e 'said by the app' /var/consoles/{}.log",
                web.id
            )) == "2"
        });

        write("/var/data/file", "from the host\n");
        sh(
            "truncate --size 8M /var/disk.img; mkfs.ext4 -q /var/disk.img; mkdir /var/disk; mount -o loop /var/disk.img /var/disk",
        );
        let script = "cat /single; mount -o remount,rw /data; mount -o remount,rw /; touch /data/new /new 2>&1; mknod /disk/node b 8 0 2>&1; echo kept >/disk/file";
        let config = app("writer", script)
            .privileged()
            .with(|app| app.security().readonly_rootfs = true)
            .mounting(volume("/var/data/file", "/single"))
            .mounting(Mount {
                readonly: true,
                ..volume("/var/data", "/data")
            })
            .mounting(volume("/var/disk", "/disk"));
        let id = node.add(&web, config);
        node.wait_for_exit(&id);
        let expected = "from the host\ntouch: /data/new: Read-only file system\ntouch: /new: Read-only file system\nmknod: /disk/node: Operation not permitted\n";
        assert_eq!(
            (
                node.log(&id).stdout.as_str(),
                sh("cat /var/disk/file; umount /var/disk").as_str()
            ),
            (expected, "kept")
        );
        eventually("the volume is let go", || {
            sh("losetup --associated /var/disk.img").is_empty()
        });

        let (qemu, server) = (sh("pgrep qemu-system"), sh("pgrep --newest virtiofsd"));
        assert_eq!(
            sh(&format!(
                "grep -E '^(Uid|CapEff|NoNewPrivs|Seccomp):' /proc/{qemu}/status | cut -f 2 | xargs"
            )),
            format!(
                "{} 0000000000000000 1 2",
                0x7f00_0000 + node.supervisor_pid(&web)
            )
        );
        assert_eq!(
            sh(&format!(
                "echo $(ls /proc/{qemu}/root /proc/{qemu}/root/etc | grep -v ^/)"
            )),
            "dev etc initramfs kernel lib lib64 usr ld.so.cache"
        );
        assert_eq!(
            sh(&format!(
                "cd /proc/{qemu}/root; ! touch new 2>/dev/null && cat kernel initramfs | wc -c"
            )),
            "0"
        );
        assert_eq!(
            sh(&format!(
                "ls /proc/{server}/root; ! touch /proc/{server}/root/new 2>/dev/null; grep Seccomp: /proc/{server}/status"
            )),
            "Seccomp:\t2"
        );

        let bystander = node.add(&web, idle("bystander"));
        let _ = node.try_add(
            &web,
            app("vandal", "echo c >/proc/sysrq-trigger").privileged(),
        );
        let status = node.wait_for_exit(&bystander);
        assert!(
            status.exit_code == 255 && !node.is_ready(&web),
            "{status:?}"
        );
        assert!(
            status.message.contains("the guest has panicked")
                && status.message.contains("sysrq triggered crash"),
            "{}",
            status.message
        );
    });
}

#[test]
fn the_guest_takes_over_a_bridged_network_and_goes_with_its_file_server() {
    in_node(Init::Systemd, |node| {
        let mut network = bridge();
        (network["mtu"], network["ipam"]) =
            (1400.into(), host_local(&["10.88.0.0/16", "fd00:88::/64"]));
        set_network(&[network, portmap()]);
        let web = boot(
            node,
            pod("web").with(|pod| {
                pod.port_mappings = vec![PortMapping {
                    host_port: 8080,
                    container_port: 80,
                    ..Default::default()
                }]
            }),
            "",
        );
        let id = node.add(&web, app("app", SERVER));
        assert_eq!(
            [
                fetch("10.88.0.2"),
                fetch("[fd00:88::2]"),
                fetch("192.0.2.2:8080")
            ],
            ["web"; 3]
        );
        let link = "cat /sys/class/net/eth0/address /sys/class/net/eth0/mtu";
        assert_eq!(
            node.exec(&id, link),
            sh(&format!("ip netns exec nacelle-{} {link}", web.id))
        );

        sh("kill -KILL $(pgrep --newest virtiofsd)");
        assert!(
            node.wait_for_exit(&id)
                .message
                .contains("the file server has ended")
        );
        eventually("QEMU is gone", || try_sh("pgrep qemu-system").is_err());
    });
}

#[test]
fn the_guest_takes_over_a_link_local_gateway_and_goes_with_qemu() {
    in_node(Init::Systemd, |node| {
        // As Calico has it: an address alone, a route to a gateway that does not exist, and a neighbour that stands for it.
        let script = r#"[ $CNI_COMMAND = ADD ] || exit 0
            inside() { ip -netns "${CNI_NETNS##*/}" "$@"; }
            mac=$(jq -r '.prevResult.interfaces[0].mac')
            inside address flush eth0; inside address add 10.89.0.2/32 dev eth0
            inside route add 169.254.1.1 dev eth0 scope link; inside route add default via 169.254.1.1
            inside neighbour add 169.254.1.1 lladdr "$mac" dev eth0 nud permanent
            [ ! -e /run/odd ] || { inside tuntap add odd0 mode tun; inside link set odd0 up; }"#;
        program("/var/cni/calico", script);
        node.restart_daemon(&["--cni-bin-dir", "/var/cni", "--cni-bin-dir", "/usr/lib/cni"]);
        set_network(&[
            json!({"type": "ptp", "ipam": host_local(&["10.89.0.0/24"])}),
            json!({"type": "calico"}),
        ]);
        let web = boot(node, pod("web"), "");
        let id = node.add(&web, app("app", SERVER));
        assert_eq!(fetch("10.89.0.2"), "web");
        assert_eq!(
            node.exec(&id, "echo $(ip -4 route)"),
            "default via 169.254.1.1 dev eth0 169.254.1.1 dev eth0 scope link"
        );
        assert!(node.exec(&id, "ip neigh").contains("PERMANENT"));

        sh("kill -KILL $(pgrep qemu-system); touch /run/odd");
        assert!(node.wait_for_exit(&id).message.contains("ended") && !node.is_ready(&web));
        assert_refused(
            node.try_run_pod_as("kvm", pod("odd")),
            Code::FailedPrecondition,
            &["link odd0 is of the type tun"],
        );
    });
}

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

        sh(
            "cd /etc/nacelle/stage1.d; sed 's/^boot-timeout.*/boot-timeout-seconds = 0/' kvm.toml >hasty.toml; sed 's/^cmdline.*/cmdline = \"mem=1M\"/;s/^boot-timeout.*/boot-timeout-seconds = 5/' kvm.toml >starved.toml",
        );
        assert_refused(
            node.try_run_pod_as("hasty", pod("late")),
            Code::DeadlineExceeded,
            &["boot the virtual machine: it is not up after 0 seconds"],
        );
        assert!(
            node.try_run_pod_as("starved", pod("late"))
                .unwrap_err()
                .message()
                .contains("its console")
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
        // The processors, and the memory in whole 256 MiB.
        let script = "echo $(nproc) $(awk '/MemTotal/ { print int($2 / 262144) }' /proc/meminfo)";
        assert_eq!(
            [large, plain].map(|pod| node.output_of(&pod, app("app", script))),
            ["2 4", "1 1"]
        );
    });
}

/// The test VM offers nested virtualization. Elsewhere /dev/kvm may work, be missing, or hang a guest.
#[test]
fn hardware_acceleration_runs_the_pod_or_fails_clearly_and_never_falls_back() {
    in_node(Init::Systemd, |node| {
        let is_nested = lab::node::is_emulated();
        flavour::build(&nacelle(), "kvm", "");
        sh(&format!(
            "sed -i 's/^boot-timeout.*/boot-timeout-seconds = {}/' /etc/nacelle/stage1.d/kvm.toml",
            if is_nested { 105 } else { 10 }
        ));
        match node.try_run_pod_as("kvm", pod("web")) {
            Ok(web) => {
                assert_eq!(
                    node.output_of(&web, app("app", "uname -r")),
                    flavour::release()
                );
                sh("ls -l /proc/$(pgrep qemu-system)/fd | grep kvm-vcpu");
            }
            Err(status) => {
                let of_qemu = status
                    .message()
                    .split_once("QEMU has ended")
                    .unwrap_or_default()
                    .1;
                let is_clear =
                    status.message().contains("/dev/kvm") || of_qemu.to_lowercase().contains("kvm");
                assert!(!is_nested && is_clear, "{status:?}");
            }
        }
    });
}
