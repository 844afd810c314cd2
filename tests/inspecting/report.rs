//! `report`.

use lab::cli::{self, error_of, stdout_of};
use lab::request::{app, pod};
use lab::shell::write;
use lab::{Init, in_node, sh};

#[test]
fn a_report_describes_the_node_and_has_no_secrets() {
    in_node(Init::Systemd, |node| {
        let secret = "hunter2";
        write(
            "/var/auth.json",
            format!(r#"{{"auths": {{"r.test": {{"identitytoken": "{secret}"}}}}}}"#),
        );
        node.restart_daemon(&["--registry-auth-file", "/var/auth.json"]);
        let pod = node.run_pod(pod("web").with(|pod| {
            pod.annotations.insert("last-applied".into(), secret.into());
        }));
        node.wait_for_exit(&node.add(&pod, app("leaky", &format!("echo {secret}; exit 1"))));
        stdout_of(&format!("nacelle run -e KEY={secret} busybox -- true"));

        assert_eq!(
            stdout_of("nacelle report /var/report.tgz"),
            "wrote /var/report.tgz"
        );
        assert!(error_of("nacelle report /var/report.tgz").contains("File exists"));
        assert!(!sh("tar -xOf /var/report.tgz").contains(secret));
        let part = |name| sh(&format!("tar -xOf /var/report.tgz nacelle-report/{name}"));
        assert!(part("pods.json").contains("leaky exited with 1"));
        assert!(part("events.json").contains("stopped"));
        assert!(part("doctor.json").contains("it answers"));
        assert!(
            !part("problems.txt").contains(".json"),
            "{}",
            part("problems.txt")
        );

        node.kill_daemon();
        assert_eq!(
            cli::run("rm /var/report.tgz; nacelle report /var/report.tgz").0,
            0
        );
        assert!(part("pods.json").contains("leaky"));
        assert!(part("problems.txt").contains("images.json: nacelle: reach the daemon"));
        node.start_daemon(&[]);
        stdout_of("nacelle rm --all");
    });
}
