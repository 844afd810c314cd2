//! Tests pods under an enforced SELinux policy. These tests use the daemon that the package has
//! installed on a test host, because only a host's own systemd starts it in its domain:
//!
//! ```sh
//! hack/test --host debian13-selinux selinux::
//! ```

use lab::api::{ContainerConfig, Mount, NamespaceMode, SeLinuxOption};
use lab::image::Image;
use lab::node::{assert_refused, is_on_test_host, nacelle};
use lab::request::{app, idle, pod, volume};
use lab::runtime::{Runtime, prepare_node};
use lab::shell::write;
use lab::{Code, Cri, cli, leftovers, sh};

const OWN_LABEL: &str = "tr -d '\\0' </proc/self/attr/current";

/// Runs `test` with the setting `selinux` on or off. The policy must deny nacelle itself nothing.
fn on_enforcing_host(selinux: bool, test: impl FnOnce(&Cri)) {
    assert!(
        is_on_test_host() && sh("getenforce") == "Enforcing",
        "this must run on the host debian13-selinux; see hack/vm"
    );
    prepare_node().push("library/busybox:latest", &Image::busybox());
    write("/etc/nacelle/config.toml", format!("selinux = {selinux}"));
    let cri = Runtime::Nacelle.start(&nacelle());
    cri.pull("busybox");
    test(&cri);

    for pod in cri.pods() {
        cri.remove_pod(&pod.id);
    }
    leftovers::assert_none();
    let denials = "journalctl --grep 'avc: +denied' --output cat | grep nacelle_ | sort -u || true";
    assert_eq!(sh(denials), "");
}

fn label_of(path: &str) -> String {
    sh(&format!("stat --format %C {path}"))
}

/// Returns the last part of a label, such as `s0:c1,c2`.
fn level_of(label: &str) -> &str {
    label.splitn(4, ':').last().unwrap()
}

fn relabelled(host_path: &str) -> Mount {
    Mount {
        selinux_relabel: true,
        ..volume(host_path, "/data")
    }
}

fn at_level(app: ContainerConfig, level: &str) -> ContainerConfig {
    app.with(|app| {
        app.security().selinux_options = Some(SeLinuxOption {
            level: level.into(),
            ..SeLinuxOption::default()
        });
    })
}

#[test]
#[ignore = "needs a kernel that enforces SELinux, which the host debian13-selinux has"]
fn each_process_runs_in_its_domain() {
    on_enforcing_host(true, |cri| {
        let web = cri.run_pod(
            pod("web")
                .privileged()
                .with(|pod| pod.namespaces().set_pid(NamespaceMode::Pod)),
        );
        let confined = cri.add(&web, idle("confined"));
        let label = cri.exec(&confined, OWN_LABEL);
        assert!(
            label.starts_with("system_u:system_r:container_t:s0:c"),
            "{label}"
        );
        assert_eq!(label_of(&format!("/proc/{}", cri.pid(&confined))), label);

        let privileged = cri.output_of(&web, app("privileged", OWN_LABEL).privileged());
        assert_eq!(privileged, "system_u:system_r:spc_t:s0");
        let files = format!("system_u:object_r:container_file_t:{}", level_of(&label));
        let roots = "awk '$5 == \"/\"' /proc/1/mountinfo /proc/self/mountinfo";
        let mounts = cri.output_of(
            &web,
            app("roots", roots)
                .privileged()
                .in_pid_namespace(NamespaceMode::Pod),
        );
        assert_eq!(mounts.matches(&files).count(), 2, "{mounts}");
        for refused in [idle("refused"), idle("refused").privileged()] {
            let outcome = cri.try_create(&web, at_level(refused, "s0,c4,c5"));
            assert_refused(outcome, Code::InvalidArgument, &["policy has no label"]);
        }
        let supervisor = label_of(&format!("/proc/{}", cri.supervisor_pid(&web)));
        assert_eq!(supervisor, "system_u:system_r:nacelle_t:s0");
        assert!(sh("nacelle doctor").contains("enforcing; apps get labels"));
    });
}

#[test]
#[ignore = "needs a kernel that enforces SELinux, which the host debian13-selinux has"]
fn a_volume_is_relabelled_only_if_it_asks() {
    on_enforcing_host(true, |cri| {
        // A secret or a disk is a mount of its own, and may have others below it.
        sh("mount --mkdir -t tmpfs tmpfs /srv/asks; mount --mkdir -t tmpfs tmpfs /srv/asks/deep");
        write("/srv/asks/deep/file", "text");
        write("/srv/plain/file", "text");
        let plain_label = label_of("/srv/plain/file");
        let web = cri.run_pod(pod("web"));
        let both = idle("app")
            .mounting(relabelled("/srv/asks"))
            .mounting(volume("/srv/plain", "/plain"));
        let id = cri.add(&web, both);

        let process = cri.exec(&id, OWN_LABEL);
        assert_eq!(
            label_of("/srv/asks/deep/file"),
            format!("system_u:object_r:container_file_t:{}", level_of(&process))
        );
        assert_eq!(
            cri.exec(&id, "cp /data/deep/file /data && cat /data/file"),
            "text"
        );
        assert_eq!(label_of("/srv/plain/file"), plain_label);
        assert!(
            cri.exec(&id, "cat /plain/file 2>&1 || true")
                .contains("Permission denied")
        );
    });
}

#[test]
#[ignore = "needs a kernel that enforces SELinux, which the host debian13-selinux has"]
fn two_pods_cannot_read_each_others_files() {
    on_enforcing_host(true, |cri| {
        sh("mkdir -p /srv/first");
        let first = cri.run_pod(pod("first"));
        let owner = cri.add(&first, idle("owner").mounting(relabelled("/srv/first")));
        cri.exec(&owner, "echo secret | tee /data/file /dev/shm/file /file");
        let sibling =
            app("sibling", "cat /data/file /dev/shm/file").mounting(volume("/srv/first", "/data"));
        assert_eq!(cri.output_of(&first, sibling), "secret\nsecret");

        // The second pod is root, and has ways to all three files. Only the labels stop it.
        let second =
            cri.run_pod(pod("second").with(|pod| pod.namespaces().set_pid(NamespaceMode::Node)));
        let reader = idle("reader")
            .mounting(volume("/srv/first", "/data"))
            .in_pid_namespace(NamespaceMode::Node);
        let root = format!("/proc/{}/root", cri.pid(&owner));
        let read_all = format!("cat /data/file {root}/dev/shm/file {root}/file 2>&1 || true");
        let stranger = cri.add(&second, reader.clone());
        let refused = cri.exec(&stranger, &read_all);
        assert!(!refused.contains("secret"), "{refused}");
        assert_eq!(refused.matches("Permission denied").count(), 3, "{refused}");

        cri.remove(&stranger);
        let level = level_of(&cri.exec(&owner, OWN_LABEL)).to_owned();
        let peer = cri.add(&second, at_level(reader, &level));
        assert_eq!(cri.exec(&peer, &read_all), "secret\nsecret\nsecret");
    });
}

#[test]
#[ignore = "needs a kernel that enforces SELinux, which the host debian13-selinux has"]
fn with_the_setting_off_pods_run_without_labels() {
    on_enforcing_host(false, |cri| {
        write("/srv/untouched/file", "text");
        let label = label_of("/srv/untouched/file");
        let script = format!("cat /data/file; {OWN_LABEL}");
        let asking =
            at_level(app("app", &script), "s0:c1,c2").mounting(relabelled("/srv/untouched"));
        let output = cri.output_of(&cri.run_pod(pod("web")), asking);
        assert_eq!(output, "textsystem_u:system_r:spc_t:s0");
        assert_eq!(label_of("/srv/untouched/file"), label);
    });
}

#[test]
#[ignore = "needs a kernel that enforces SELinux, which the host debian13-selinux has"]
fn turning_the_setting_on_opens_no_older_pods_volume_to_other_pods() {
    on_enforcing_host(false, |cri| {
        write("/srv/older/file", "secret");
        let older = cri.run_pod(pod("older"));
        write("/etc/nacelle/config.toml", "selinux = true");
        sh("systemctl restart nacelle");
        cri.wait_until_serving();

        let owner = app("owner", "cp /data/file /dev/shm; cat /dev/shm/file")
            .mounting(relabelled("/srv/older"));
        assert_eq!(cri.output_of(&older, owner), "secret");
        let stranger =
            app("stranger", "cat /data/file 2>&1 || true").mounting(volume("/srv/older", "/data"));
        let refused = cri.output_of(&cri.run_pod(pod("newer")), stranger);
        assert!(refused.contains("Permission denied"), "{refused}");
    });
}

#[test]
#[ignore = "needs a kernel that enforces SELinux, which the host debian13-selinux has"]
fn a_program_without_its_label_is_found_and_mended_while_a_pod_runs() {
    on_enforcing_host(false, |cri| {
        cri.run_pod(pod("running"));
        sh("chcon --type bin_t /usr/bin/nacelle-stage1; systemctl restart nacelle");
        assert!(label_of("/run/nacelle/stage1/*/*").contains(":bin_t:"));
        let (code, findings, _) = cli::run("nacelle doctor");
        let remedy = "/usr/share/nacelle/load-selinux-policy /usr/bin";
        sh(&format!("{remedy}; systemctl restart nacelle"));
        assert_eq!(code, 1);
        assert!(findings.contains(remedy), "{findings}");
        assert!(
            findings.contains("nacelle-stage1 has the label system_u:object_r:bin_t:s0"),
            "{findings}"
        );
        sh("nacelle doctor");
        cri.wait_until_serving();
        let supervisor = cri.supervisor_pid(&cri.run_pod(pod("new")));
        assert!(label_of(&format!("/proc/{supervisor}")).contains(":nacelle_t:"));
    });
}

#[test]
#[ignore = "needs a kernel that enforces SELinux, which the host debian13-selinux has"]
fn loading_the_policy_fails_for_programs_that_it_does_not_label() {
    on_enforcing_host(false, |_| {
        let (code, _, error) = cli::run(
            "mkdir /var/elsewhere; cp /usr/bin/nacelle{,-stage1} /var/elsewhere
             /usr/share/nacelle/load-selinux-policy /var/elsewhere",
        );
        assert_eq!(code, 1);
        let complaint = "/var/elsewhere/nacelle did not get a runtime's label";
        assert!(error.contains(complaint), "{error}");
    });
}
