//! Tests what people do with kubectl, through a real API server and kubelet.

use lab::cluster::{Cluster, container};
use lab::node::is_emulated;
use lab::shell::{try_sh, until};
use lab::{Init, eventually, in_node, sh};
use serde_json::json;

const KUBECTL: &str = Cluster::KUBECTL;

/// Checks that an exec gets a terminal of the client's size, and returns its exit code.
fn check_exec_on_a_terminal(kubectl: &str) {
    let in_terminal = format!(
        "stty rows 30 cols 100; \
         {kubectl} exec -it web -c server -- sh -c 'sleep 0.5; tty; stty size; exit 9'"
    );
    let output = sh(&format!(
        "sleep 3 | script --quiet --return --command \"{in_terminal}\" /dev/null || \
         echo \"status $?\""
    ));
    assert!(output.contains("/dev/pts/0\r\n30 100\r\n"), "{output:?}");
    assert!(output.ends_with("status 9"), "{output:?}");
}

/// Checks that a large file is unchanged after a copy into the pod and back.
fn check_copy(kubectl: &str) {
    // With any runtime, Kubernetes loses the end of the output if kubectl is still reading it when
    // its next ping is due (Kubernetes issue 60140). An emulated host needs seconds for what the
    // sockets can hold.
    let bytes = if is_emulated() { 100_000 } else { 20_000_000 };
    sh(&format!(
        "head -c {bytes} /dev/urandom >/run/sent; rm -f /run/back
        {kubectl} cp -c server /run/sent web:/tmp/copy
        {kubectl} cp -c server web:/tmp/copy /run/back
        cmp /run/sent /run/back"
    ));
}

/// Checks that a forwarded port reaches the pod's server. kubectl runs as the systemd unit `unit`.
fn check_port_forward(kubectl: &str, unit: &str) {
    sh(&format!(
        "systemd-run --quiet --unit {unit} --setenv PATH {kubectl} port-forward web 8080:80"
    ));
    let page = until("it forwards", || {
        try_sh("curl --silent --fail 127.0.0.1:8080")
    });
    assert_eq!(page, "page");
    sh(&format!("systemctl stop {unit}"));
}

#[test]
fn logs_exec_attach_cp_port_forward_and_debug() {
    in_node(Init::Systemd, |_| {
        let cluster = Cluster::start(json!({}));
        let mut shell = container(
            "shell",
            "while read line; do echo \"got $line\"; [ $line != bye ] || exit; done",
        );
        shell["stdin"] = true.into();
        shell["stdinOnce"] = true.into();
        let server = container(
            "server",
            "echo page >/var/www/index.html; exec httpd -f -h /var/www",
        );
        cluster.run(
            "web",
            json!({"containers": [server, shell], "restartPolicy": "Never"}),
        );

        // With WebSockets, the API server translates them to SPDY. Without them, kubectl's own SPDY
        // reaches the runtime.
        for websockets in [true, false] {
            let kubectl = format!(
                "env KUBECTL_REMOTE_COMMAND_WEBSOCKETS={websockets} \
                 KUBECTL_PORT_FORWARD_WEBSOCKETS={websockets} {KUBECTL}"
            );
            check_exec_on_a_terminal(&kubectl);
            check_copy(&kubectl);
            check_port_forward(&kubectl, &format!("forward-{websockets}"));
        }

        let debug = "debug web --quiet --image busybox --target server --container debugger -- \
                     sh -c 'cat /proc/1/comm /proc/1/root/var/www/index.html'";
        cluster.kubectl(debug);
        eventually("the debugger sees its target", || {
            try_sh(&format!("{KUBECTL} logs web -c debugger")).is_ok_and(|log| log == "httpd\npage")
        });

        std::thread::scope(|scope| {
            let follower = scope.spawn(|| cluster.kubectl("logs -f web -c shell"));
            let attached = sh(&format!(
                "(echo hello; sleep 2; echo bye) | {KUBECTL} attach --quiet -i web -c shell"
            ));
            assert_eq!(attached, "got hello\ngot bye");
            assert_eq!(follower.join().unwrap(), "got hello\ngot bye");
        });
    });
}

#[test]
fn kubelet_rotates_logs_without_losing_a_line() {
    in_node(Init::Systemd, |_| {
        let cluster = Cluster::start(json!({
            "containerLogMaxSize": "20Ki",
            "containerLogMaxFiles": 50,
            "containerLogMonitorInterval": "3s",
        }));
        let script = "i=0; until [ -e /enough ]; do echo $((i += 1)); usleep 2000; done; \
                      echo end; exec sleep 1000";
        cluster.run("chatty", json!({"containers": [container("app", script)]}));

        let dir = "cd /var/log/pods/default_chatty_*/app";
        eventually("the log has been rotated three times", || {
            sh(&format!("{dir}; ls")).lines().count() > 3
        });
        cluster.kubectl("exec chatty -- touch /enough");

        // kubelet may be compressing a file as it is read.
        until("the files hold every line", || {
            let lines = try_sh(&format!(
                "{dir}; zcat --force 0.log.* 0.log | cut -d ' ' -f 4"
            ))?;
            let numbers = lines.strip_suffix("\nend").ok_or("no end")?;
            for (line, number) in numbers.lines().zip(1..) {
                if line != number.to_string() {
                    return Err(format!("line {number} is {line:?}"));
                }
            }
            Ok(())
        });
    });
}
