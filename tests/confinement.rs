//! Tests who an app is and what it may do. An exec must be confined like the app's first process.

use lab::api::security_profile::ProfileType;
use lab::api::*;
use lab::client::Pod;
use lab::image::{Image, Layer};
use lab::node::{assert_refused, has_cgroup_v2};
use lab::request::{app, idle, number, pod};
use lab::shell::write;
use lab::{Code, Init, Node, eventually, in_node, sh};
use serde_json::json;

/// Runs `script` as an app whose request `vary` has changed, and again as an exec in that app.
/// Checks that both print the same, and returns that output.
#[track_caller]
fn start_and_exec(
    node: &Node,
    pod: &Pod,
    script: &str,
    vary: impl FnOnce(&mut ContainerConfig),
) -> String {
    let start_script = format!("{{ {script}; }} 2>&1; echo END; exec sleep 1000");
    let id = node.add(pod, app("app", &start_script).with(vary));
    node.wait_for_output(&id, "END\n");
    let output = node.log(&id).stdout.replace("END\n", "").trim().to_owned();

    let exec_output = node.exec(&id, &format!("{{ {script}; }} 2>&1; true"));
    assert_eq!(exec_output, output);

    // The next app has the same name, and would append to this log.
    std::fs::remove_file(node.status(&id).log_path).unwrap();
    node.remove(&id);
    output
}

/// Returns a request to add, drop and make ambient these capabilities.
fn capabilities(add: &[&str], drop: &[&str], ambient: &[&str]) -> Option<Capability> {
    let strings = |names: &[&str]| names.iter().map(|name| name.to_string()).collect();
    Some(Capability {
        add_capabilities: strings(add),
        drop_capabilities: strings(drop),
        add_ambient_capabilities: strings(ambient),
    })
}

#[test]
fn users_and_groups() {
    in_node(Init::Systemd, |node| {
        node.publish(
            "lab/web:latest",
            &Image::busybox().with("User", "www-data:wheel"),
        );
        let web = node.run_host_network_pod();
        let ids =
            "echo $(id -u) $(id -g) $(grep Groups /proc/self/status | cut -f 2) $HOME >/dev/stdout";
        assert_eq!(start_and_exec(node, &web, ids, |_| {}), "0 0 0 10 /root");

        let images_user = |app: &mut ContainerConfig| app.image = lab::request::image("lab/web");
        assert_eq!(
            start_and_exec(node, &web, ids, images_user),
            "33 10 10 /var/www"
        );

        let unlisted_user = |app: &mut ContainerConfig| {
            let security = app.security();
            security.run_as_user = number(1234);
            security.run_as_group = number(5);
            security.supplemental_groups = vec![7];
        };

        assert_eq!(
            start_and_exec(node, &web, ids, unlisted_user),
            "1234 5 5 7 /"
        );

        let strict = |app: &mut ContainerConfig| {
            app.security().supplemental_groups_policy = SupplementalGroupsPolicy::Strict.into();
        };
        assert_eq!(start_and_exec(node, &web, ids, strict), "0 0 0 /root");
    });
}

#[test]
fn all_five_capability_sets() {
    in_node(Init::Systemd, |node| {
        let web = node.run_pod(pod("web").on_host_network().privileged());
        // The script prints the inheritable, permitted, effective, bounding and ambient sets.
        let sets =
            "for set in $(grep ^Cap /proc/self/status | cut -f 2); do printf '%x ' 0x$set; done";
        assert_eq!(
            start_and_exec(node, &web, sets, |_| {}),
            "0 a80425fb a80425fb a80425fb 0"
        );

        let only_net_admin = |app: &mut ContainerConfig| {
            app.security().capabilities = capabilities(&["net_admin"], &["ALL"], &[])
        };
        assert_eq!(
            start_and_exec(node, &web, sets, only_net_admin),
            "0 1000 1000 1000 0"
        );

        let not_root = |app: &mut ContainerConfig| app.security().run_as_user = number(33);
        assert_eq!(
            start_and_exec(node, &web, sets, not_root),
            "0 0 0 a80425fb 0"
        );

        let ambient = |app: &mut ContainerConfig| {
            app.security().run_as_user = number(33);
            app.security().capabilities = capabilities(&[], &["ALL"], &["NET_RAW"]);
        };

        assert_eq!(
            start_and_exec(node, &web, sets, ambient),
            "2000 2000 2000 2000 2000"
        );

        let bounding = "grep CapBnd /proc/self/status";
        assert_eq!(
            start_and_exec(node, &web, bounding, |app| app.security().privileged = true),
            sh(bounding)
        );
    });
}

#[test]
fn no_new_privileges_disarms_setuid_programs() {
    in_node(Init::Systemd, |node| {
        let euid = lab::image::compile(
            "#include <stdio.h>\n#include <unistd.h>\n\
             int main(void) { printf(\"%d\\n\", geteuid()); }",
        );
        let layer = Layer::default().entry(
            lab::image::EntryType::Regular,
            "bin/euid",
            0o4755,
            "",
            &euid,
        );
        node.publish(
            "library/busybox:latest",
            &Image::busybox().layer(layer).with("User", "33"),
        );
        let web = node.run_host_network_pod();
        assert_eq!(start_and_exec(node, &web, "euid", |_| {}), "0");
        assert_eq!(
            start_and_exec(node, &web, "euid", |app| app.security().no_new_privs = true),
            "33"
        );
    });
}

#[test]
fn seccomp_profiles() {
    in_node(Init::Systemd, |node| {
        let web = node.run_host_network_pod();
        let script = "unshare -U true; mkdir /made && rmdir /made; grep Seccomp: /proc/self/status";
        assert_eq!(
            start_and_exec(node, &web, script, |_| {}),
            "unshare: unshare(0x10000000): Operation not permitted\nSeccomp:\t2"
        );
        assert_eq!(
            start_and_exec(node, &web, script, |app| app.security().seccomp = None),
            sh("grep Seccomp: /proc/self/status")
        );

        let rule =
            json!({"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO", "errnoRet": 28});
        write(
            "/var/profile.json",
            json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]}).to_string(),
        );
        let local = SecurityProfile {
            profile_type: ProfileType::Localhost.into(),
            localhost_ref: "/var/profile.json".into(),
            ..Default::default()
        };
        let expected =
            "mkdir: can't create directory '/made': No space left on device\nSeccomp:\t2";
        let with_local = |app: &mut ContainerConfig| app.security().seccomp = Some(local);
        assert_eq!(start_and_exec(node, &web, script, with_local), expected);
    });
}

#[test]
fn masked_and_read_only_paths() {
    in_node(Init::Systemd, |node| {
        let web = node.run_pod(pod("web").privileged());
        // The script prints the sizes of two masked paths, and then the paths that it can write to.
        let script = "wc -c </proc/version; ls /sys/class | wc -l; \
                      for it in /proc/sys/net/ipv4/ip_forward /sys/fs/cgroup/new /file \
                      /etc/hosts; do (echo 1 >$it) 2>/dev/null && echo $it; done";
        let masks = |app: &mut ContainerConfig| {
            app.security().masked_paths = ["/proc/version", "/sys/class", "/absent"]
                .map(Into::into)
                .into()
        };

        assert_eq!(
            start_and_exec(node, &web, script, masks),
            "0\n0\n/file\n/etc/hosts"
        );

        let read_only = |app: &mut ContainerConfig| {
            masks(app);
            app.security().readonly_rootfs = true;
        };

        assert_eq!(start_and_exec(node, &web, script, read_only), "0\n0");

        // A privileged app has neither masked nor read-only paths.
        let privileged = |app: &mut ContainerConfig| {
            masks(app);
            app.security().privileged = true;
        };

        assert_eq!(
            start_and_exec(
                node,
                &web,
                "cat /proc/version; echo 1 >/proc/sys/net/ipv4/ip_forward",
                privileged
            ),
            sh("cat /proc/version")
        );
    });
}

#[test]
fn namespaces_are_the_apps_the_pods_or_the_hosts() {
    in_node(Init::Systemd, |node| {
        // On cgroup v1, apps stay in the host's cgroup namespace.
        let kinds = if has_cgroup_v2() {
            "cgroup ipc mnt net pid uts"
        } else {
            "ipc mnt net pid uts"
        };
        // Returns the kinds of namespace that two processes share.
        let shared = |a: i64, b: i64| {
            let namespace =
                |pid, kind| std::fs::read_link(format!("/proc/{pid}/ns/{kind}")).unwrap();
            let same: Vec<_> = kinds
                .split(' ')
                .filter(|kind| namespace(a, *kind) == namespace(b, *kind))
                .collect();
            same.join(" ")
        };

        // Starts two apps in a pod. Returns what they share with each other, and with the host.
        let pair = |config: PodSandboxConfig, mode: NamespaceMode| {
            let pod = node.run_pod(config.with(|pod| pod.namespaces().pid = mode.into()));
            let a = node.pid(&node.add(&pod, idle("a").in_pid_namespace(mode)));
            let b = node.pid(&node.add(&pod, idle("b").in_pid_namespace(mode)));
            (shared(a, b), shared(a, 1))
        };

        assert_eq!(
            pair(pod("plain"), NamespaceMode::Container),
            ("ipc net uts".into(), "".into())
        );
        assert_eq!(
            pair(pod("shared"), NamespaceMode::Pod),
            ("ipc net pid uts".into(), "".into())
        );

        let on_host = pod("host")
            .on_host_network()
            .with(|pod| pod.namespaces().ipc = NamespaceMode::Node.into());
        assert_eq!(
            pair(on_host, NamespaceMode::Node),
            ("ipc net pid uts".into(), "ipc net pid uts".into())
        );

        let debugged = node.run_pod(pod("debugged"));
        let target = node.add(&debugged, idle("target"));
        let debugger = idle("debugger")
            .in_pid_namespace(NamespaceMode::Target)
            .with(|app| app.namespaces().target_id = target.clone());
        let debugger = node.add(&debugged, debugger);
        assert_eq!(
            shared(node.pid(&target), node.pid(&debugger)),
            "ipc net pid uts"
        );
    });
}

/// An app with `SYS_PTRACE` can inspect the init. So the init must have an empty root, no
/// capabilities, and no descriptors but the standard three.
#[test]
fn a_shared_pid_namespace_has_an_init_that_reaps_and_holds_nothing() {
    in_node(Init::Systemd, |node| {
        let web =
            node.run_pod(pod("web").with(|pod| pod.namespaces().pid = NamespaceMode::Pod.into()));
        // AppArmor's default profile would keep the app from the init.
        let unconfined = SecurityProfile {
            profile_type: ProfileType::Unconfined.into(),
            ..SecurityProfile::default()
        };
        let inspector = idle("inspector")
            .in_pid_namespace(NamespaceMode::Pod)
            .with(|app| app.security().capabilities = capabilities(&["SYS_PTRACE"], &[], &[]))
            .with(|app| app.security().apparmor = Some(unconfined));
        let inspector = node.add(&web, inspector);
        assert_eq!(
            node.exec(
                &inspector,
                "ls -A /proc/1/root/ /proc/1/fd; grep CapPrm /proc/1/status"
            ),
            "/proc/1/fd:\n0\n1\n2\n\n/proc/1/root/:\nCapPrm:\t0000000000000000"
        );
        assert!(
            node.exec(&inspector, "(echo >>/proc/1/exe) 2>&1; true")
                .contains("can't create")
        );

        // When an app exits, all of the processes that it has started are killed and reaped.
        node.output_of(
            &web,
            app("parent", "setsid sleep 777 & (true &); sleep 0.1")
                .in_pid_namespace(NamespaceMode::Pod),
        );
        eventually("only the init and the inspector are left", || {
            node.exec(
                &inspector,
                "ps -o stat,args | grep -c -e '^Z' -e '77[7]' || true",
            ) == "0"
        });
    });
}

#[test]
fn nothing_is_inherited_from_the_runtime() {
    in_node(Init::Systemd, |node| {
        let script = "echo $(ls /proc/self/fd) $(umask) $(ulimit -s) $(ulimit -c); \
                      grep -E 'Sig(Blk|Ign)' /proc/self/status | cut -f 2; \
                      echo $(env | cut -d = -f 1 | sort)";
        let output = start_and_exec(node, &node.run_host_network_pod(), script, |_| {});
        let [basics, blocked, ignored, variables] = output.lines().collect::<Vec<_>>()[..] else {
            panic!("{output}")
        };

        // These are the descriptors (3 belongs to `ls`), the umask, and the stack and core limits.
        assert_eq!(basics, "0 1 2 3 0022 8192 0");
        assert_eq!(blocked, "0000000000000000");
        assert_eq!(variables, "HOME HOSTNAME PATH PWD SHLVL");

        // The shell itself ignores SIGQUIT.
        assert_eq!(u64::from_str_radix(ignored, 16).unwrap() & !4, 0);
    });
}

/// Returns a request for the AppArmor profile that is loaded under `name`.
fn apparmor_profile(name: &str) -> Option<SecurityProfile> {
    Some(SecurityProfile {
        profile_type: ProfileType::Localhost.into(),
        localhost_ref: name.into(),
        ..Default::default()
    })
}

#[test]
fn a_node_without_apparmor_refuses_an_app_that_names_a_profile() {
    in_node(Init::Systemd, |node| {
        // The daemon looks for AppArmor in /sys/module as it starts, so this hides it on any
        // kernel.
        sh("mount -t tmpfs tmpfs /sys/module");
        node.restart_daemon(&[]);
        sh("umount /sys/module");

        let web = node.run_pod(pod("web").privileged());
        let config = idle("app").with(|app| app.security().apparmor = apparmor_profile("absent"));
        assert_refused(
            node.try_create(&web, config),
            Code::FailedPrecondition,
            &["this node has no AppArmor"],
        );
    });
}

#[test]
#[ignore = "needs the test VM: AppArmor, in a kernel whose profiles may be replaced"]
fn apparmor_confines_an_app_by_the_default_profile_or_a_named_one() {
    // AppArmor's profiles belong to the kernel, so this would replace those of a real machine.
    assert!(
        lab::node::is_emulated(),
        "this must run in the test VM; see hack/vm"
    );

    in_node(Init::Systemd, |node| {
        let web = node.run_pod(pod("web").privileged());
        let config = idle("app").with(|app| app.security().apparmor = apparmor_profile("absent"));
        assert_refused(
            node.try_create(&web, config),
            Code::InvalidArgument,
            &["\"absent\" is not loaded"],
        );

        // The script prints its profile, whether it can mount, and the paths that it can write to.
        let script = "cat /proc/self/attr/current; \
                      mount -t tmpfs tmpfs /tmp 2>/dev/null && umount /tmp && echo mounted; \
                      for it in /proc/sys/vm/stat_interval /proc/sys/kernel/shmmni \
                      /proc/self/comm /file; do (echo 1 >$it) 2>/dev/null && echo $it; done";
        let with_sys_admin = |app: &mut ContainerConfig| {
            app.security().capabilities = capabilities(&["SYS_ADMIN"], &[], &[]);
            app.security().readonly_paths.clear();
        };

        assert_eq!(
            start_and_exec(node, &web, script, with_sys_admin),
            "nacelle-default (enforce)\n/proc/sys/kernel/shmmni\n/proc/self/comm\n/file"
        );
        assert!(
            start_and_exec(node, &web, script, |app| app.security().privileged = true)
                .starts_with("unconfined\nmounted")
        );

        sh(
            "echo 'profile no-writes flags=(attach_disconnected) { file, signal, deny /** w, }' \
             | apparmor_parser --replace",
        );
        let restricted = |app: &mut ContainerConfig| {
            app.security().apparmor = apparmor_profile("no-writes");
            app.security().no_new_privs = true;
        };

        assert_eq!(
            start_and_exec(
                node,
                &web,
                "cat /proc/self/attr/current; touch /file",
                restricted
            ),
            "no-writes (enforce)\ntouch: /file: Permission denied"
        );

        // A new daemon replaces an older one's default profile. This old profile allows every
        // socket family, and the current one denies AF_ALG and AF_VSOCK.
        sh(
            "echo 'profile nacelle-default flags=(attach_disconnected) { file, network, signal, \
             }' | apparmor_parser --replace",
        );
        node.restart_daemon(&[]);
        let source = "#include <errno.h>\n#include <stdio.h>\n#include <sys/socket.h>\n\
                      int denied(int family) \
                      { return socket(family, SOCK_SEQPACKET, 0) < 0 && errno == EACCES; }\n\
                      int main(void) { printf(\"%d %d %d\", denied(AF_ALG), denied(AF_VSOCK), \
                      denied(AF_UNIX)); }";
        let sockets = lab::image::Layer::default().program("sockets", lab::image::compile(source));
        node.publish(
            "lab/sockets:latest",
            &lab::image::Image::busybox().layer(sockets),
        );
        let unfiltered = app("sockets", "/sockets")
            .of_image("lab/sockets")
            .with(|app| app.security().seccomp = None);
        assert_eq!(node.output_of(&web, unfiltered), "1 1 0");
    });
}

#[test]
fn a_shared_device_filter_serves_only_apps_with_the_same_devices() {
    in_node(Init::Systemd, |node| {
        let web = node.run_host_network_pod();
        let script = "mknod /dev/copy c 10 229; : </dev/copy && echo opened";
        let create = |name: &str, has_device: bool| {
            let config = app(name, &format!("({script}) 2>&1")).with(|app| {
                app.security()
                    .capabilities
                    .get_or_insert_default()
                    .add_capabilities = vec!["MKNOD".into()];
                app.devices.extend(has_device.then(|| lab::api::Device {
                    container_path: "/dev/given".into(),
                    host_path: "/dev/fuse".into(),
                    permissions: "rwm".into(),
                }));
            });
            (node.try_create(&web, config).unwrap(), has_device)
        };
        let early = [create("a", false), create("b", true), create("c", false)];
        let late = [create("d", true), create("e", false)];

        let check = |node: &lab::Node, (id, has_device): (String, bool)| {
            node.try_start(&id).unwrap();
            node.wait_for_exit(&id);
            let expected = if has_device {
                "opened"
            } else {
                "not permitted"
            };
            let output = node.log(&id).stdout;
            assert!(output.contains(expected), "{output}");
        };
        for created in early {
            check(node, created);
        }
        // The filters go with the daemon that has loaded them.
        node.restart_daemon(&[]);
        for created in late {
            check(node, created);
        }
    });
}
