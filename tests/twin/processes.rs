//! Compares what a process finds when it starts: its user, capabilities, limits, processors,
//! working directory and files.

use lab::api::*;
use lab::image::{Image, Layer};
use lab::request::{FIRST_HOST_ID, app, idle, number, pod, volume};
use lab::sh;
use lab::shell::write;
use lab::twin::twin;

/// Makes an app run as the user `uid`.
fn as_user(uid: i64, config: ContainerConfig) -> ContainerConfig {
    config.with(|app| app.security().run_as_user = number(uid))
}

/// Returns an app that adds and drops these capabilities, and prints its bounding set.
fn with_capabilities(add: &[&str], drop: &[&str]) -> ContainerConfig {
    let names = |names: &[&str]| names.iter().map(ToString::to_string).collect();
    let asked = Capability {
        add_capabilities: names(add),
        drop_capabilities: names(drop),
        ..Default::default()
    };
    app("capable", "sed -n 's/^CapBnd:\\t0*/0x/p' /proc/self/status")
        .with(|app| app.security().capabilities = Some(asked))
}

#[test]
fn a_misspelled_capability_is_ignored_and_a_prefixed_one_grants_nothing() {
    twin(|side| {
        let pod = side.run_host_network_pod();
        let bounding = |add, drop| side.output_of(&pod, with_capabilities(add, drop));
        side.expect(
            "a misspelled drop",
            bounding(&["KILL"], &["ALL", "NET_RWA"]),
            "0x20",
        );
        side.expect(
            "a prefixed add",
            bounding(&["KILL", "CAP_SYS_ADMIN"], &["ALL"]),
            "0x20",
        );
        side.expect(
            "a prefixed drop",
            bounding(&["KILL", "CHOWN"], &["ALL", "CAP_CHOWN"]),
            "0x20",
        );

        if side.is_nacelle() {
            assert!(
                side.journal()
                    .contains("in pod lab/quick: there is no capability \"CAP_SYS_ADMIN\"")
            );
        }
        side.configure("containerd-quirk = ['ignore-prefixed-drops']", "");
        side.expect(
            "with the quirk",
            bounding(&["KILL", "CHOWN"], &["ALL", "CAP_CHOWN"]),
            "0x21",
        );
    });
}

#[test]
fn a_plain_pod_takes_a_privileged_app_if_the_request_calls_it_privileged() {
    twin(|side| {
        let mut pod = side.run_host_network_pod();
        let debug = app("debug", "mount -t tmpfs tmpfs /tmp && echo mounted").privileged();
        side.expect(
            "as the pod was",
            side.try_create(&pod, debug.clone()).is_ok(),
            false,
        );

        pod.config.security().privileged = true;
        side.expect(
            "as kubectl debug asks",
            side.output_of(&pod, debug),
            "mounted",
        );
    });
}

#[test]
fn an_app_sees_the_hosts_processes_only_through_its_pod() {
    twin(|side| {
        let look = app(
            "look",
            "grep -q systemd /proc/1/comm && echo yes || echo no",
        )
        .in_pid_namespace(NamespaceMode::Node);
        side.expect(
            "in a plain pod",
            side.output_of(&side.run_host_network_pod(), look.clone()),
            "no",
        );

        let host = pod("host")
            .on_host_network()
            .with(|pod| pod.namespaces().pid = NamespaceMode::Node.into());
        side.expect(
            "in a pod that has asked",
            side.output_of(&side.run_pod(host), look),
            "yes",
        );
    });
}

#[test]
fn the_operator_chooses_the_rlimits() {
    twin(|side| {
        side.configure(
            "default-ulimit = ['memlock=65536:131072', 'nofile=1024:4096', 'core=unlimited']",
            "",
        );
        if !side.is_nacelle() {
            side.extend_unit(
                "LimitMEMLOCK=65536:131072\nLimitNOFILE=1024:4096\nLimitCORE=infinity",
            );
        }
        let script = "echo $(ulimit -Sl) $(ulimit -Hl) $(ulimit -Hn) $(ulimit -Sc)";
        let id = side.add(
            &side.run_host_network_pod(),
            app("limited", &format!("{script}; exec sleep 1000")),
        );
        side.wait_for_output(&id, "\n");
        side.expect("app", side.log(&id).stdout, "64 128 4096 unlimited\n");
        side.expect("exec", side.exec(&id, script), "64 128 4096 unlimited");
    });
}

#[test]
fn apps_get_the_processors_that_systemd_keeps_from_its_units() {
    twin(|side| {
        let all = sh("nproc");
        write(
            "/etc/systemd/system.conf.d/affinity.conf",
            "[Manager]\nCPUAffinity=0\n",
        );
        sh("systemctl daemon-reload");
        side.restart();
        assert_eq!(sh("systemd-run --quiet --pipe nproc"), "1");

        let pod = side.run_host_network_pod();
        side.expect("app", side.output_of(&pod, app("count", "nproc")), &all);

        let list = sh("sed -n 's/^Cpus_allowed_list:\\t//p' /proc/self/status");
        let pinned = app("pinned", "nproc").with(|app| app.resources().cpuset_cpus = list);
        side.expect("app with a cpuset", side.output_of(&pod, pinned), &all);
        side.expect(
            "exec",
            side.exec(&side.add(&pod, idle("idle")), "nproc"),
            &all,
        );
    });
}

#[test]
fn the_working_directory_may_be_on_a_volume_that_refuses_root() {
    twin(|side| {
        // The volume acts like NFS with root_squash, because the pod's root has no power over files
        // whose owner is outside its user namespace.
        sh(&format!(
            "install -d -m 070 -o 1 -g {} /var/squashed",
            FIRST_HOST_ID + 1000
        ));

        let pod = side.run_pod(pod("squashed").in_user_namespace());
        // The volume is added last, so that it gets no ID mapping.
        let config = as_user(1000, idle("app"))
            .inside(&pod)
            .mounting(volume("/var/squashed", "/data"))
            .with(|app| {
                app.security().run_as_group = number(1000);
                app.working_dir = "/data".into();
            });
        side.expect(
            "directory",
            side.exec(&side.add(&pod, config), "pwd; readlink /proc/1/cwd"),
            "/data\n/data",
        );
    });
}

#[test]
fn kubelet_names_the_user_and_so_leaves_the_images_group_out() {
    twin(|side| {
        let pod = side.run_host_network_pod();
        let ids = app("ids", "echo $(id -u):$(id -g)");
        side.publish(
            "twin/grouped:1",
            &Image::busybox().with("User", "1003:1004"),
        );
        side.expect(
            "as kubelet asks",
            side.output_of(&pod, as_user(1003, ids.clone()).of_image("twin/grouped:1")),
            "1003:0",
        );
        side.expect(
            "with no user named",
            side.output_of(&pod, ids.clone().of_image("twin/grouped:1")),
            "1003:1004",
        );

        side.publish(
            "twin/no-group:1",
            &Image::busybox().with("User", "1003:nosuch"),
        );
        side.expect(
            "an unknown group",
            side.output_of(&pod, as_user(1003, ids).of_image("twin/no-group:1")),
            "1003:0",
        );
    });
}

#[test]
fn account_files_are_read_leniently_but_never_make_root() {
    twin(|side| {
        let passwd = "root:x:0:0::/root:\nshort:x:1003\nbroken:x:none:5::/:\n";
        side.publish(
            "twin/accounts:1",
            &Image::busybox().layer(Layer::default().file("etc/passwd", passwd)),
        );
        let pod = side.run_host_network_pod();
        let named = |name: &str| {
            let config = app(name, "echo $(id -u):$(id -g) $HOME").of_image("twin/accounts:1");
            config.with(|app| app.security().run_as_username = name.into())
        };

        side.expect(
            "no group ID",
            side.output_of(&pod, named("short")),
            "1003:0 /",
        );
        side.expect(
            "starts with no user ID",
            side.try_create(&pod, named("broken")).is_ok(),
            false,
        );
    });
}

#[test]
fn home_comes_from_the_passwd_file_that_the_app_has_now() {
    twin(|side| {
        write("/var/passwd", "app:x:1000:0::/mounted:\n");
        // A process shows no environment while it executes another program, so this shell stays.
        let shell = app("app", "echo ready; sleep 1000 & wait");
        let id = side.add(
            &side.run_host_network_pod(),
            as_user(1000, shell).mounting(volume("/var/passwd", "/etc/passwd")),
        );
        side.wait_for_output(&id, "ready");
        side.expect(
            "app",
            side.exec(&id, "tr '\\0' '\\n' </proc/1/environ | grep ^HOME="),
            "HOME=/mounted",
        );

        write("/var/passwd", "app:x:1000:0::/changed:\n");
        side.expect("a later exec", side.exec(&id, "echo $HOME"), "/changed");
    });
}

/// The image's `StopSignal` is not the name of any signal.
#[test]
fn a_stop_signal_that_is_none_does_not_keep_an_image_from_running() {
    twin(|side| {
        side.publish(
            "twin/odd-signal:1",
            &Image::busybox().with("StopSignal", "SIGNONE"),
        );
        let script = "trap 'exit 15' TERM; echo ready; sleep 1000 & wait";
        let id = side.add(
            &side.run_host_network_pod(),
            app("app", script).of_image("twin/odd-signal:1"),
        );
        side.wait_for_output(&id, "ready");
        let exit = side.try_stop(&id, 60).map(|()| side.status(&id).exit_code);
        side.expect(
            "exit after a stop with a signal that is none",
            format!("{:?}", exit.ok()),
            "Some(15)",
        );
    });
}

#[test]
fn a_user_that_the_app_drops_to_can_open_its_output() {
    twin(|side| {
        let script =
            "su -s /bin/sh nobody -c 'echo written >/dev/stdout' 2>/dev/null || echo denied";
        side.expect(
            "output after a change of user",
            side.output_of(&side.run_host_network_pod(), app("app", script)),
            "written",
        );
    });
}

#[test]
fn dns_options_may_have_spaces_but_no_line_break() {
    twin(|side| {
        let with_options = |name: &str, options: &[&str]| {
            let dns = DnsConfig {
                options: options.iter().map(ToString::to_string).collect(),
                ..Default::default()
            };
            side.try_run_pod(
                pod(name)
                    .on_host_network()
                    .with(|pod| pod.dns_config = Some(dns)),
            )
        };

        let pod = with_options("spaces", &["ndots:2 timeout:1", "edns0 "]).unwrap();
        let file = side.output_of(&pod, app("app", "sed 's/$/|/' /etc/resolv.conf"));
        side.expect("resolv.conf", file, "options ndots:2 timeout:1 edns0 |");
        side.expect(
            "starts with a line break",
            with_options("broken", &["ndots:2\nnameserver 10.0.0.1"]).is_ok(),
            false,
        );
    });
}

#[test]
#[ignore = "needs the hugetlb controller, which the test VM has"]
fn each_app_has_its_huge_page_limit_unless_the_operator_says_otherwise() {
    twin(|side| {
        let pod = side.run_host_network_pod();
        let is_limited = |name: &str| {
            let limit = HugepageLimit {
                page_size: "2MB".into(),
                limit: 4 << 20,
            };
            let id = side.add(
                &pod,
                idle(name).with(|app| app.resources().hugepage_limits.push(limit)),
            );
            let files =
                format!("find /sys/fs/cgroup -path '*{id}*/hugetlb.2MB.[ml]*' -exec cat {{}} +");
            sh(&files).lines().any(|line| line == "4194304")
        };

        side.expect("huge page limit of an app", is_limited("plain"), true);

        side.configure("containerd-quirk = ['ignore-hugepage-limits']", "");
        side.expect("with the quirk", is_limited("quirky"), false);
    });
}

#[test]
fn a_terminal_has_its_name_and_can_be_closed_and_opened_again() {
    twin(|side| {
        let pod = side.run_host_network_pod();
        let on_terminal =
            |script: &str| side.output_of(&pod, app("app", script).with(|app| app.tty = true));
        side.expect(
            "a terminal's name",
            on_terminal("readlink /proc/self/fd/0"),
            "/dev/pts/0",
        );
        side.expect(
            "no input's name",
            side.output_of(&pod, app("app", "readlink /proc/self/fd/0")),
            "/dev/null",
        );

        // systemd closes and reopens its console like this.
        let reopening =
            "exec </dev/null >/dev/null 2>&1; sleep 1; echo later >/dev/console; sleep 1";
        side.expect("output after a pause", on_terminal(reopening), "later");
    });
}
