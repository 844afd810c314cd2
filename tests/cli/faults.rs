//! Tests that `nacelle run` gives a pod what was meant, or says why not.

use std::net::{TcpListener, UdpSocket};

use lab::cli::{self, error_of, json, stdout_of};
use lab::image::{Image, Layer};
use lab::request::{app, volume};
use lab::runtime::set_network;
use lab::shell::{write, write_script};
use lab::{Init, eventually, in_node, leftovers, sh};
use serde_json::json;

#[test]
fn a_path_into_another_app_is_refused_and_not_taken_for_the_hosts() {
    in_node(Init::Systemd, |node| {
        stdout_of("nacelle run -d --name target --network none busybox -- sleep 1000");
        let pid = &json("status target")["apps"][0]["pid"];
        sh(&format!("ln -s /proc/{pid}/root /var/link"));

        let host_pod = node.run_host_network_pod();
        let paths = [
            format!("/proc/{pid}/root"),
            format!("/proc/{pid}/root/etc"),
            format!("/proc/{pid}/cwd"),
            "/var/link/etc".into(),
        ];
        for (index, path) in paths.iter().enumerate() {
            let (code, _, stderr) =
                cli::run(&format!("nacelle run --rm -v {path}:/target busybox true"));
            assert_eq!(code, 2, "{stderr}");
            assert!(stderr.contains("through a link in /proc"), "{stderr}");

            let config = app(&format!("cri{index}"), "true").mounting(volume(path, "/target"));
            let refusal = node.try_add(&host_pod, config).unwrap_err();
            assert!(refusal.message().contains("open the volume"), "{refusal}");
        }

        let missing = format!("/proc/{pid}/root/missing");
        let config = app("missing", "true").mounting(volume(&missing, "/target"));
        let refusal = node.try_add(&host_pod, config).unwrap_err();
        assert!(
            refusal.message().contains("in another mount namespace"),
            "{refusal}"
        );
        assert!(!std::fs::exists(missing).unwrap());

        // A link that does lead to the host's files is followed.
        write("/var/data/file", "content");
        let read =
            "nacelle run --rm --network none -v /proc/1/root/var/data:/data busybox cat /data/file";
        assert_eq!(stdout_of(read), "content");
        stdout_of("nacelle rm target");
    });
}

#[test]
fn a_pod_finds_its_own_name_and_servers_that_it_can_reach() {
    in_node(Init::Systemd, |_| {
        let own = stdout_of("nacelle run --rm --name web busybox -- hostname -i");
        assert!(own.starts_with("10.213.0."), "{own}");

        write(
            "/run/stub.conf",
            "nameserver 127.0.0.53\noptions edns0\nsearch corp.test\n",
        );
        write(
            "/run/systemd/resolve/resolv.conf",
            "nameserver 192.0.2.53\n",
        );
        sh("mount --bind /run/stub.conf /etc/resolv.conf");
        let resolver = |flags| {
            stdout_of(&format!(
                "nacelle run --rm {flags} busybox cat /etc/resolv.conf"
            ))
        };
        assert_eq!(
            resolver(""),
            "search corp.test\nnameserver 192.0.2.53\noptions edns0"
        );
        assert!(resolver("--network host").contains("127.0.0.53"));
    });
}

#[test]
fn a_port_or_a_name_that_is_taken_is_refused() {
    in_node(Init::Systemd, |_| {
        let _servers = (
            TcpListener::bind("127.0.0.1:8081").unwrap(),
            UdpSocket::bind("0.0.0.0:8082").unwrap(),
        );
        stdout_of("nacelle run -d --name db -p 8080:80 busybox -- sleep 1000");
        let refusal = |flags| error_of(&format!("nacelle run --rm {flags} busybox true"));
        assert!(refusal("-p 127.0.0.1:8080:81").contains("8080/tcp is taken by pod cli/db"));
        assert!(refusal("-p 8081:80").contains("taken by a program on the host"));
        assert!(refusal("-p 8082:80/udp").contains("taken by a program on the host"));
        assert!(refusal("-p 8083:80 -p 8083:81").contains("given twice"));
        stdout_of("nacelle run --rm -p 8080:80/udp -p 8082:80 busybox true");

        // The very same request must not take over the pod, and remove it.
        assert!(refusal("--name db -p 8080:80").contains("a pod of that name is running"));
        assert!(error_of("nacelle app add db busybox").contains("`nacelle app rm db/busybox`"));
        stdout_of("nacelle stop -t 0 db");
        let stopped = refusal("--name db");
        assert!(
            stopped.contains("is stopped") && stopped.contains("`nacelle rm db`"),
            "{stopped}"
        );

        stdout_of("nacelle run --empty --name other -p 8080:80");
        assert!(error_of("nacelle start db").contains("taken by pod cli/other"));
        stdout_of("nacelle rm db other");
    });
}

#[test]
fn run_removes_its_pod_after_a_hangup_and_outlasts_the_daemon() {
    in_node(Init::Systemd, |node| {
        let script = "trap \"exit 5\" TERM; touch /cues/up; until [ -e /cues/end ]; do usleep 5000; done; exit 7";
        sh("mkdir /var/cues");
        let run = format!("nacelle run --rm -v /var/cues:/cues busybox -- sh -c '{script}'");
        let hang_up = format!(
            "env --default-signal=HUP {run} &
             until [ -e /var/cues/up ]; do sleep 0.01; done; kill -HUP $!; wait $!"
        );
        assert_eq!(cli::run(&hang_up).0, 5);
        assert_eq!(json("list"), json!([]));

        // The app exits first while the daemon is down, and then after it is back.
        for ends_while_down in [true, false] {
            sh("rm -f /var/cues/*");
            let command = run.clone();
            let running = std::thread::spawn(move || cli::run(&command));
            eventually("the app is up", || sh("ls /var/cues") == "up");
            node.kill_daemon();
            if ends_while_down {
                write("/var/cues/end", "");
            }
            node.start_daemon(&[]);
            write("/var/cues/end", "");

            let (code, _, stderr) = running.join().unwrap();
            assert_eq!(code, 7, "{stderr}");
            assert!(stderr.contains("the daemon has gone"), "{stderr}");
            leftovers::assert_none();
        }
    });
}

#[test]
fn an_empty_entry_point_is_left_out_and_a_memory_limit_is_named() {
    in_node(Init::Systemd, |node| {
        let image = Image::busybox()
            .with("Entrypoint", json!(["false"]))
            .with("Cmd", json!(["echo", "own"]));
        node.publish("lab/entry:latest", &image);
        let run = "nacelle run --rm --network none --entrypoint '' lab/entry";
        assert_eq!(stdout_of(&format!("{run} echo given")), "given");
        assert_eq!(stdout_of(run), "own");

        let (code, _, stderr) =
            cli::run("nacelle run --rm -m 16m busybox dd if=/dev/zero of=/dev/null bs=64M");
        assert_eq!(code, 137);
        assert_eq!(
            stderr,
            "nacelle: the app ran out of memory at its limit of 16 MiB\n"
        );
    });
}

#[test]
fn low_ulimits_bind_only_the_app() {
    in_node(Init::Systemd, |node| {
        let mut image = Image::busybox().with("Volumes", json!({"/data": {}}));
        for index in 0..40 {
            image = image.layer(Layer::default().file(&format!("data/{index}"), [0; 2048]));
        }
        node.publish("lab/deep:latest", &image);
        let flags = "--ulimit nofile=32 --ulimit fsize=1024";
        assert_eq!(
            stdout_of(&format!(
                "nacelle run --rm {flags} lab/deep -- ls /data | wc -l"
            )),
            "40"
        );
    });
}

#[test]
fn a_signal_removes_a_detached_pod_whose_network_is_being_made() {
    in_node(Init::Systemd, |node| {
        let slow = "if [ $CNI_COMMAND = ADD ]; then touch /var/begun; \
                    until [ -e /var/go ]; do sleep 0.05; done; fi; exec /usr/lib/cni/ptp";
        write_script("/var/cni/slow", slow);
        node.restart_daemon(&["--cni-bin-dir", "/var/cni", "--cni-bin-dir", "/usr/lib/cni"]);
        let ipam = json!({"type": "host-local", "subnet": "10.99.0.0/24"});
        set_network(&[json!({"type": "slow", "ipam": ipam})]);
        let interrupt = "rm -f /var/begun /var/go /var/errors; \
                         nacelle run -d --name slow --network cluster busybox 2>/var/errors & \
                         until [ -e /var/begun ]; do sleep 0.05; done; kill $!; \
                         until grep -q interrupted /var/errors; do sleep 0.05; done";

        assert_eq!(
            cli::run(&format!("{interrupt}; touch /var/go; wait $!")).0,
            1
        );
        let errors = sh("cat /var/errors");
        assert!(errors.contains("the pod has been removed"), "{errors}");
        leftovers::wait_for_none();

        // A second signal does not wait for the plugin.
        assert_eq!(cli::run(&format!("{interrupt}; kill $!; wait $!")).0, 1);
        let errors = sh("cat /var/errors");
        assert!(errors.contains("nacelle rm slow"), "{errors}");
        write("/var/go", "");
        eventually("the pod is ready", || {
            cli::run("nacelle list").1.contains(" ready ")
        });
        stdout_of("nacelle rm slow");
    });
}

#[test]
fn a_signal_removes_a_detached_pod_whose_app_is_starting() {
    in_node(Init::Systemd, |node| {
        let wait = "touch /var/begun; until [ -e /var/go ]; do sleep 0.05; done";
        let hook = json!({"path": "/bin/sh", "args": ["sh", "-c", wait], "env": ["PATH=/usr/bin"]});
        let file = json!({
            "version": "1.0.0", "hook": hook, "stages": ["createRuntime"], "when": {"always": true},
        });
        write("/var/hooks/slow.json", file.to_string());
        node.restart_daemon(&["--hooks-dir", "/var/hooks"]);

        let script = "nacelle run -d --restart always --network none busybox sleep 1000 & \
                      until [ -e /var/begun ]; do sleep 0.05; done; \
                      kill $!; sleep 1; touch /var/go; wait $!";
        let (code, _, stderr) = cli::run(script);
        assert_eq!(code, 1, "{stderr}");
        assert!(stderr.contains("the pod has been removed"), "{stderr}");
        leftovers::wait_for_none();
    });
}

#[test]
fn an_export_that_would_fill_the_disk_is_refused() {
    in_node(Init::Systemd, |_| {
        stdout_of("nacelle run --name holes busybox -- truncate -s 8000G /sparse");
        let error = error_of("nacelle image export --app holes lab/holes:1 /var/holes.tar");
        assert!(
            error.contains("/sparse") && error.contains("do not fit"),
            "{error}"
        );
        stdout_of("nacelle rm holes");
    });
}
