//! Who an app is and what it may do, the same at its start and in an exec.

use lab::api::security_profile::ProfileType;
use lab::api::*;
use lab::client::Pod;
use lab::image::{Image, Layer};
use lab::node::has_cgroup_v2;
use lab::request::{app, idle, number, pod};
use lab::shell::write;
use lab::{Init, Node, eventually, in_node, sh};
use serde_json::json;

/// What `script` prints in an app that `vary` describes, which must be what it prints when exec'd there.
#[track_caller]
fn both_ways(
    node: &Node,
    pod: &Pod,
    script: &str,
    vary: impl FnOnce(&mut ContainerConfig),
) -> String {
    let id = node.add(
        pod,
        app(
            "app",
            &format!("{{ {script}; }} 2>&1; echo END; exec sleep 1000"),
        )
        .with(vary),
    );
    node.wait_for_output(&id, "END\n");
    let output = node.log(&id).stdout.replace("END\n", "").trim().to_owned();
    assert_eq!(
        node.exec(&id, &format!("{{ {script}; }} 2>&1; true")),
        output
    );
    std::fs::remove_file(node.status(&id).log_path).unwrap();
    node.remove(&id);
    output
}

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
        let web = node.quick_pod();
        let ids =
            "echo $(id -u) $(id -g) $(grep Groups /proc/self/status | cut -f 2) $HOME >/dev/stdout";
        assert_eq!(both_ways(node, &web, ids, |_| {}), "0 0 0 10 /root");
        assert_eq!(
            both_ways(node, &web, ids, |app| app.image =
                lab::request::image("lab/web")),
            "33 10 10 /var/www"
        );
        let stranger = |app: &mut ContainerConfig| {
            let security = app.security();
            (
                security.run_as_user,
                security.run_as_group,
                security.supplemental_groups,
            ) = (number(1234), number(5), vec![7]);
        };
        assert_eq!(both_ways(node, &web, ids, stranger), "1234 5 5 7 /");
        let strict = SupplementalGroupsPolicy::Strict.into();
        assert_eq!(
            both_ways(node, &web, ids, |app| app
                .security()
                .supplemental_groups_policy =
                strict),
            "0 0 0 /root"
        );
    });
}

#[test]
fn all_five_capability_sets() {
    in_node(Init::Systemd, |node| {
        let web = node.run_pod(pod("web").on_host_network().privileged());
        // Inheritable, permitted, effective, bounding, ambient.
        let sets =
            "for set in $(grep ^Cap /proc/self/status | cut -f 2); do printf '%x ' 0x$set; done";
        assert_eq!(
            both_ways(node, &web, sets, |_| {}),
            "0 a80425fb a80425fb a80425fb 0"
        );
        let only = |app: &mut ContainerConfig| {
            app.security().capabilities = capabilities(&["net_admin"], &["ALL"], &[])
        };
        assert_eq!(both_ways(node, &web, sets, only), "0 1000 1000 1000 0");
        assert_eq!(
            both_ways(node, &web, sets, |app| app.security().run_as_user =
                number(33)),
            "0 0 0 a80425fb 0"
        );
        let ambient = |app: &mut ContainerConfig| {
            app.security().run_as_user = number(33);
            app.security().capabilities = capabilities(&[], &["ALL"], &["NET_RAW"]);
        };
        assert_eq!(
            both_ways(node, &web, sets, ambient),
            "2000 2000 2000 2000 2000"
        );
        let bounding = "grep CapBnd /proc/self/status";
        assert_eq!(
            both_ways(node, &web, bounding, |app| app.security().privileged = true),
            sh(bounding)
        );
    });
}

#[test]
fn no_new_privileges_disarms_setuid_programs() {
    in_node(Init::Systemd, |node| {
        let euid = lab::image::compile(
            "#include <stdio.h>\n#include <unistd.h>\nint main(void) { printf(\"%d\\n\", geteuid()); }",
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
        let web = node.quick_pod();
        assert_eq!(both_ways(node, &web, "euid", |_| {}), "0");
        assert_eq!(
            both_ways(node, &web, "euid", |app| app.security().no_new_privs = true),
            "33"
        );
    });
}

#[test]
fn seccomp_profiles() {
    in_node(Init::Systemd, |node| {
        let web = node.quick_pod();
        let script = "unshare -U true; mkdir /made && rmdir /made; grep Seccomp: /proc/self/status";
        assert_eq!(
            both_ways(node, &web, script, |_| {}),
            "unshare: unshare(0x10000000): Operation not permitted\nSeccomp:\t2"
        );
        assert_eq!(
            both_ways(node, &web, script, |app| app.security().seccomp = None),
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
        };
        let expected =
            "mkdir: can't create directory '/made': No space left on device\nSeccomp:\t2";
        assert_eq!(
            both_ways(node, &web, script, |app| app.security().seccomp =
                Some(local)),
            expected
        );
    });
}

#[test]
fn masked_and_read_only_paths() {
    in_node(Init::Systemd, |node| {
        let web = node.run_pod(pod("web").privileged());
        let script = "wc -c </proc/version; ls /sys/class | wc -l; \
                      for it in /proc/sys/net/ipv4/ip_forward /sys/fs/cgroup/new /file /etc/hosts; do (echo 1 >$it) 2>/dev/null && echo $it; done";
        let masks = |app: &mut ContainerConfig| {
            app.security().masked_paths = ["/proc/version", "/sys/class", "/absent"]
                .map(Into::into)
                .into()
        };
        assert_eq!(
            both_ways(node, &web, script, masks),
            "0\n0\n/file\n/etc/hosts"
        );
        let read_only = |app: &mut ContainerConfig| {
            masks(app);
            app.security().readonly_rootfs = true;
        };
        assert_eq!(both_ways(node, &web, script, read_only), "0\n0");
        let privileged = |app: &mut ContainerConfig| {
            masks(app);
            app.security().privileged = true;
        };
        assert_eq!(
            both_ways(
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
        let shared = |a: i64, b: i64| {
            let of = |pid, kind| std::fs::read_link(format!("/proc/{pid}/ns/{kind}")).unwrap();
            kinds
                .split(' ')
                .filter(|kind| of(a, *kind) == of(b, *kind))
                .collect::<Vec<_>>()
                .join(" ")
        };
        let pair = |config: PodSandboxConfig, mode: NamespaceMode| {
            let pod = node.run_pod(config.with(|pod| pod.namespaces().pid = mode.into()));
            let [a, b] =
                ["a", "b"].map(|name| node.pid(&node.add(&pod, idle(name).in_pid_namespace(mode))));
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
        assert_eq!(
            shared(node.pid(&target), node.pid(&node.add(&debugged, debugger))),
            "ipc net pid uts"
        );
    });
}

#[test]
fn a_shared_pid_namespace_has_an_init_that_reaps_and_holds_nothing() {
    in_node(Init::Systemd, |node| {
        let web =
            node.run_pod(pod("web").with(|pod| pod.namespaces().pid = NamespaceMode::Pod.into()));
        let spy = idle("spy")
            .in_pid_namespace(NamespaceMode::Pod)
            .with(|app| app.security().capabilities = capabilities(&["SYS_PTRACE"], &[], &[]));
        let spy = node.add(&web, spy);
        assert_eq!(
            node.exec(
                &spy,
                "ls -A /proc/1/root/ /proc/1/fd; grep CapPrm /proc/1/status"
            ),
            "/proc/1/fd:\n0\n1\n2\n\n/proc/1/root/:\nCapPrm:\t0000000000000000"
        );
        assert!(
            node.exec(&spy, "(echo >>/proc/1/exe) 2>&1; true")
                .contains("can't create")
        );

        // An app's end is the end of all that it started.
        node.output_of(
            &web,
            app("parent", "setsid sleep 777 & (true &); sleep 0.1")
                .in_pid_namespace(NamespaceMode::Pod),
        );
        eventually("only the init and the spy are left", || {
            node.exec(&spy, "ps -o stat,args | grep -c -e '^Z' -e '77[7]' || true") == "0"
        });
    });
}

#[test]
fn nothing_is_inherited_from_the_runtime() {
    in_node(Init::Systemd, |node| {
        let script = "echo $(ls /proc/self/fd) $(umask) $(ulimit -s) $(ulimit -c); grep -E 'Sig(Blk|Ign)' /proc/self/status | cut -f 2; echo $(env | cut -d = -f 1 | sort)";
        let output = both_ways(node, &node.quick_pod(), script, |_| {});
        let [basics, blocked, ignored, names] = output.lines().collect::<Vec<_>>()[..] else {
            panic!("{output}")
        };
        assert_eq!(
            (basics, blocked, names),
            (
                "0 1 2 3 0022 8192 0",
                "0000000000000000",
                "HOME HOSTNAME PATH PWD SHLVL"
            )
        );
        // The shell itself ignores SIGQUIT.
        assert_eq!(u64::from_str_radix(ignored, 16).unwrap() & !4, 0);
    });
}

#[test]
fn apparmor_applies_where_the_node_has_it_and_is_refused_elsewhere() {
    in_node(Init::Systemd, |node| {
        let web = node.run_pod(pod("web").privileged());
        let named = |name: &str| {
            Some(SecurityProfile {
                profile_type: ProfileType::Localhost.into(),
                localhost_ref: name.into(),
            })
        };
        let absent = node.try_create(
            &web,
            idle("app").with(|app| app.security().apparmor = named("absent")),
        );
        if !lab::node::is_emulated() {
            return lab::node::assert_refused(
                absent,
                lab::Code::FailedPrecondition,
                &["this node has no AppArmor"],
            );
        }
        lab::node::assert_refused(
            absent,
            lab::Code::InvalidArgument,
            &["\"absent\" is not loaded"],
        );

        let script = "cat /proc/self/attr/current; mount -t tmpfs tmpfs /tmp 2>/dev/null && umount /tmp && echo mounted; \
                      for it in /proc/sys/vm/stat_interval /proc/sys/kernel/shmmni /proc/self/comm /file; do (echo 1 >$it) 2>/dev/null && echo $it; done";
        let mighty = |app: &mut ContainerConfig| {
            app.security().capabilities = capabilities(&["SYS_ADMIN"], &[], &[]);
            app.security().readonly_paths.clear();
        };
        assert_eq!(
            both_ways(node, &web, script, mighty),
            "nacelle-default (enforce)\n/proc/sys/kernel/shmmni\n/proc/self/comm\n/file"
        );
        assert!(
            both_ways(node, &web, script, |app| app.security().privileged = true)
                .starts_with("unconfined\nmounted")
        );
        sh(
            "echo 'profile no-writes flags=(attach_disconnected) { file, signal, deny /** w, }' | apparmor_parser --replace",
        );
        let restricted = |app: &mut ContainerConfig| {
            (app.security().apparmor, app.security().no_new_privs) = (named("no-writes"), true)
        };
        assert_eq!(
            both_ways(
                node,
                &web,
                "cat /proc/self/attr/current; touch /file",
                restricted
            ),
            "no-writes (enforce)\ntouch: /file: Permission denied"
        );

        // A new daemon replaces the profile of an older one.
        sh(
            "echo 'profile nacelle-default flags=(attach_disconnected) { file, network, signal, }' | apparmor_parser --replace",
        );
        node.restart_daemon(&[]);
        let source = "#include <errno.h>\n#include <stdio.h>\n#include <sys/socket.h>\n\
                      int denied(int family) { return socket(family, SOCK_SEQPACKET, 0) < 0 && errno == EACCES; }\n\
                      int main(void) { printf(\"%d %d %d\", denied(AF_ALG), denied(AF_VSOCK), denied(AF_UNIX)); }";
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
