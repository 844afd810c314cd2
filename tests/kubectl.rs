//! What people do with kubectl, through a real API server and kubelet.

use lab::cluster::{Cluster, container};
use lab::shell::{try_sh, until};
use lab::{Init, eventually, in_node, sh};
use serde_json::json;

const KUBECTL: &str = Cluster::KUBECTL;

#[test]
fn logs_exec_attach_cp_port_forward_and_debug() {
    in_node(Init::Systemd, |_| {
        let cluster = Cluster::start(json!({}));
        let mut shell = container(
            "shell",
            "while read line; do echo \"got $line\"; [ $line != bye ] || exit; done",
        );
        (shell["stdin"], shell["stdinOnce"]) = (true.into(), true.into());
        let server = container(
            "server",
            "echo page >/var/www/index.html; exec httpd -f -h /var/www",
        );
        cluster.run(
            "web",
            json!({"containers": [server, shell], "restartPolicy": "Never"}),
        );

        // The API server turns WebSocket into SPDY; without it, SPDY goes all the way.
        for websockets in [true, false] {
            let kubectl = format!(
                "env KUBECTL_REMOTE_COMMAND_WEBSOCKETS={websockets} KUBECTL_PORT_FORWARD_WEBSOCKETS={websockets} {KUBECTL}"
            );
            let in_terminal = format!(
                "stty rows 30 cols 100; {kubectl} exec -it web -c server -- sh -c 'sleep 0.5; tty; stty size; exit 9'"
            );
            let output = sh(&format!(
                "sleep 3 | script --quiet --return --command \"{in_terminal}\" /dev/null || echo \"status $?\""
            ));
            assert!(
                output.contains("/dev/pts/0\r\n30 100\r\n") && output.ends_with("status 9"),
                "{output:?}"
            );

            sh(&format!(
                "head -c 20000000 /dev/urandom >/run/sent; rm -f /run/back
                {kubectl} cp -c server /run/sent web:/tmp/copy; {kubectl} cp -c server web:/tmp/copy /run/back; cmp /run/sent /run/back"
            ));
            sh(&format!(
                "systemd-run --quiet --unit forward-{websockets} --setenv PATH {kubectl} port-forward web 8080:80"
            ));
            assert_eq!(
                until("it forwards", || try_sh(
                    "curl --silent --fail 127.0.0.1:8080"
                )),
                "page"
            );
            sh(&format!("systemctl stop forward-{websockets}"));
        }

        let debug = "debug web --quiet --image busybox --target server --container debugger -- sh -c 'cat /proc/1/comm /proc/1/root/var/www/index.html'";
        cluster.kubectl(debug);
        eventually("the debugger sees its target", || {
            try_sh(&format!("{KUBECTL} logs web -c debugger")).is_ok_and(|log| log == "httpd\npage")
        });

        std::thread::scope(|scope| {
            let follower = scope.spawn(|| cluster.kubectl("logs -f web -c shell"));
            assert_eq!(
                sh(&format!(
                    "(echo hello; sleep 2; echo bye) | {KUBECTL} attach --quiet -i web -c shell"
                )),
                "got hello\ngot bye"
            );
            assert_eq!(follower.join().unwrap(), "got hello\ngot bye");
        });
    });
}

#[test]
fn kubelet_rotates_logs_without_losing_a_line() {
    in_node(Init::Systemd, |_| {
        let cluster = Cluster::start(
            json!({"containerLogMaxSize": "20Ki", "containerLogMaxFiles": 50, "containerLogMonitorInterval": "3s"}),
        );
        let script = "i=0; until [ -e /enough ]; do echo $((i += 1)); usleep 2000; done; echo end; exec sleep 1000";
        cluster.run("chatty", json!({"containers": [container("app", script)]}));
        let dir = "cd /var/log/pods/default_chatty_*/app";
        eventually("it has been rotated thrice", || {
            sh(&format!("{dir}; ls")).lines().count() > 3
        });
        cluster.kubectl("exec chatty -- touch /enough");
        // kubelet may be compressing a file as it is read.
        until("the files hold every line", || {
            let lines = try_sh(&format!(
                "{dir}; zcat --force 0.log.* 0.log | cut -d ' ' -f 4"
            ))?;
            let numbers = lines.strip_suffix("\nend").ok_or("no end")?;
            numbers
                .lines()
                .zip(1..)
                .find(|(line, number)| *line != number.to_string())
                .map_or(Ok(()), |gap| Err(format!("{gap:?}")))
        });
    });
}
