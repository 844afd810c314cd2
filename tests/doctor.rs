//! Tests `nacelle doctor`.

use lab::cli::{self, stdout_of};
use lab::node::nacelle;
use lab::rootless::{self, AS_USER};
use lab::runtime::{CNI_CONFIG, bridge, set_network};
use lab::shell::{write, write_script};
use lab::{Init, eventually, flavour, in_node, sh};
use serde_json::{Value, json};

/// Runs the doctor, and returns one check's finding. Only a check that is not "ok" has a remedy.
fn finding(check: &str) -> Value {
    finding_of("nacelle", check)
}

/// Does the same with another command line for nacelle.
fn finding_of(nacelle: &str, check: &str) -> Value {
    let (_, stdout, _) = cli::run(&format!("{nacelle} doctor -o json"));
    let all: Vec<Value> = serde_json::from_str(&stdout).unwrap();
    let found = all.into_iter().find(|it| it["check"] == check).unwrap();
    assert_eq!(found["state"] == "ok", found["remedy"] == "", "{found}");
    found
}

fn state(check: &str) -> Value {
    finding(check)["state"].take()
}

/// Asserts that a check gives a warning, with `words` in its detail or its remedy.
#[track_caller]
fn assert_warns(check: &str, words: &str) {
    let found = finding(check);
    assert_eq!(found["state"], "warning", "{found}");
    assert!(found.to_string().contains(words), "{found}");
}

#[test]
fn each_finding_has_a_remedy() {
    in_node(Init::Systemd, |node| {
        stdout_of("nacelle doctor");
        for check in ["daemon", "kernel", "CNI network", "store", "flavour ns"] {
            assert_eq!(state(check), "ok", "{check}");
        }

        write("/etc/nacelle/stage1.d/lost.toml", "executable = '/absent'");
        std::fs::remove_file(CNI_CONFIG).unwrap();
        node.kill_daemon();
        assert_eq!(
            ["daemon", "CNI network", "flavour lost"].map(state),
            ["failed", "warning", "warning"]
        );
        assert_eq!(cli::run("nacelle doctor").0, 1);
        node.start_daemon(&[]);
    });
}

#[test]
fn a_network_program_that_does_not_run_is_named_with_its_package() {
    in_node(Init::Systemd, |_| {
        write_script("/run/broken", "echo no such table >&2; exit 3");
        for (check, program, package) in [
            ("iptables", "$(command -v iptables)", "package iptables"),
            ("tc", "$(command -v tc)", "package iproute2"),
            (
                "CNI plugins",
                "/usr/lib/cni/host-local",
                "package containernetworking-plugins",
            ),
        ] {
            assert_eq!(state(check), "ok", "{check}");
            sh(&format!("mount --bind /run/broken {program}"));
            assert_warns(check, "no such table");
            assert_warns(check, package);
            sh(&format!("umount $(realpath {program})"));
        }
    });
}

#[test]
fn an_ordinary_user_has_each_program_of_a_rootless_daemon_tried() {
    in_node(Init::Systemd, |_| {
        rootless::add_user(&nacelle(), &[]);
        let try_as_user = || {
            let found = finding_of(&format!("{AS_USER} nacelle"), "rootless");
            eventually("none of the user's processes is left", || {
                sh("pgrep --count --uid tester || true") == "0"
            });
            found
        };
        assert_eq!(try_as_user()["state"], "ok");

        write_script(
            "/run/broken",
            r#"[ "$1" = --version ] || { echo "refused $*" >&2; exit 3; }"#,
        );
        for (program, complaint) in [
            ("unshare", "refused --user"),
            ("newuidmap", " 0 4242 1 1 700000 200000"),
            ("newgidmap", " 0 4242 1 1 700000 200000"),
            ("slirp4netns", "refused --configure"),
        ] {
            sh(&format!("mount --bind /run/broken /usr/bin/{program}"));
            let found = try_as_user().to_string();
            assert!(found.contains(complaint), "{found}");
            assert!(found.contains("packages uidmap and slirp4netns"), "{found}");
            sh(&format!("umount /usr/bin/{program}"));
        }

        write("/etc/subuid", "");
        assert!(try_as_user().to_string().contains("usermod --add-subuids"));
    });
}

#[test]
#[ignore = "needs a kernel with AppArmor, which the test VM has"]
fn a_broken_apparmor_parser_is_named_with_its_package() {
    in_node(Init::Systemd, |_| {
        let detail = finding("AppArmor")["detail"].take();
        assert_eq!(detail, "its parser accepts the default profile");

        write_script(
            "/run/broken",
            "cat >/dev/null; echo syntax error >&2; exit 3",
        );
        sh("mount --bind /run/broken $(command -v apparmor_parser)");
        assert_warns("AppArmor", "syntax error");
        assert_warns("AppArmor", "package apparmor");
    });
}

#[test]
fn the_cluster_networks_plugins_must_exist_and_know_its_version() {
    in_node(Init::Systemd, |node| {
        let mut plugin = bridge();
        plugin["ipam"]["type"] = "absent".into();
        set_network(&[plugin]);
        assert_warns("CNI network", "the CNI plugin absent is not in");

        write_script(
            "/run/cni/old",
            r#"echo '{"supportedVersions": ["0.3.1", "0.4.0"]}'"#,
        );
        write("/etc/nacelle/config.toml", "cni-bin-dir = ['/run/cni']");
        node.restart_daemon(&[]);
        set_network(&[json!({"type": "old"})]);
        assert_warns(
            "CNI network",
            "has version 1.0.0, and the CNI plugin old knows only 0.3.1, 0.4.0",
        );
    });
}

/// Adds the flavour `other`, which is `kvm` with another program for `key`.
fn replace_program(key: &str, program: &str) {
    sh(&format!(
        "cd /etc/nacelle/stage1.d
         sed 's|^{key} = .*|{key} = \"{program}\"|' kvm.toml >other.toml"
    ));
}

/// Writes a script that can run in QEMU's jail, which has no `/bin`.
fn write_jailed_script(path: &str, script: &str) {
    write_script(path, script);
    sh(&format!("sed -i '1s|/bin/sh|/usr/bin/sh|' {path}"));
}

#[test]
fn qemu_and_the_file_server_are_started_as_for_a_pod() {
    in_node(Init::Systemd, |_| {
        flavour::build(&nacelle(), "kvm", "--accel tcg");
        assert_eq!(finding("flavour kvm")["detail"], "can run");

        write_jailed_script("/run/picky", r#"echo "unknown options $*" >&2; exit 1"#);
        replace_program("qemu", "/run/picky");
        assert_warns("flavour other", "/run/picky: unknown options -machine");
        assert_warns("flavour other", "-device virtio-net-pci");

        // A pod's QEMU is not root, and sees little but `/usr`.
        write("/run/firmware", "");
        for need in ["[ -e /run/firmware ]", "[ $(id -u) = 0 ]"] {
            write_jailed_script("/run/needy", need);
            sh("/run/needy");
            replace_program("qemu", "/run/needy");
            assert_warns("flavour other", "/run/needy: exit status: 1");
        }

        for (key, package) in [("qemu", "qemu-system-"), ("virtiofsd", "virtiofsd")] {
            replace_program(key, "/absent");
            assert_warns("flavour other", &format!("install the package {package}"));
        }
        assert_eq!(sh("pgrep -c 'qemu|virtiofsd' || true"), "0");
    });
}

#[test]
fn each_of_the_two_file_servers_gets_only_its_own_options() {
    in_node(Init::Systemd, |_| {
        flavour::build(&nacelle(), "kvm", "--accel tcg");
        replace_program("virtiofsd", "/run/server");
        for (version, own, foreign) in [
            ("virtiofsd version 7.2.0", " -olog_level=err ", " --log"),
            ("virtiofsd 1.13.2", " --log-level=error ", " -o"),
        ] {
            let script =
                format!(r#"[ "$1" != --version ] || exec echo {version}; echo "$*" >&2; exit 1"#);
            write_script("/run/server", &script);
            let detail = finding("flavour other")["detail"].to_string();
            assert!(
                detail.contains(own) && !detail.contains(foreign),
                "{detail}"
            );
        }
    });
}

#[test]
fn qemu_is_found_where_rhel_installs_it() {
    in_node(Init::Systemd, |_| {
        sh("mkdir /var/upper /var/work
            mount -t overlay -o lowerdir=/usr,upperdir=/var/upper,workdir=/var/work overlay /usr
            mv /usr/bin/qemu-system-$(uname -m) /usr/libexec/qemu-kvm");
        flavour::build(&nacelle(), "kvm", "--accel tcg");
        assert_eq!(finding("flavour kvm")["detail"], "can run");
    });
}
