//! Tests `nacelle doctor`.

use lab::cli::{self, stdout_of};
use lab::node::nacelle;
use lab::runtime::{CNI_CONFIG, bridge, set_network};
use lab::shell::{write, write_script};
use lab::{Init, flavour, in_node, sh};
use serde_json::{Value, json};

/// Runs the doctor, and returns one check's finding. Only a check that is not "ok" has a remedy.
fn finding(check: &str) -> Value {
    let (_, stdout, _) = cli::run("nacelle doctor -o json");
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

#[test]
fn qemu_and_the_file_server_are_started_with_a_pods_arguments() {
    in_node(Init::Systemd, |_| {
        flavour::build(&nacelle(), "kvm", "--accel tcg");
        assert_eq!(finding("flavour kvm")["detail"], "can run");

        // Each of these says its version, and rejects what a pod would ask of it.
        write_script(
            "/run/picky",
            r#"[ "$1" = --version ] || { echo "unknown option $1" >&2; exit 1; }"#,
        );
        for (key, program, words) in [
            ("qemu", "/run/picky", "/run/picky: unknown option -machine"),
            (
                "virtiofsd",
                "/run/picky",
                "/run/picky: unknown option --rlimit-nofile",
            ),
            ("qemu", "/absent", "install the package qemu-system-"),
            ("virtiofsd", "/absent", "install the package virtiofsd"),
        ] {
            sh(&format!(
                "cd /etc/nacelle/stage1.d
                 sed 's|^{key} = .*|{key} = \"{program}\"|' kvm.toml >other.toml"
            ));
            assert_warns("flavour other", words);
        }
        assert_eq!(sh("pgrep -c 'qemu|virtiofsd' || true"), "0");
    });
}
