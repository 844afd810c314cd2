//! The verbs for pods and apps.

use lab::api::Mount;
use lab::cli::{self, json, refusal, said};
use lab::image::{Image, Layer};
use lab::request::{app, idle, pod, volume};
use lab::runtime::{bridge, set_network};
use lab::shell::{program, try_sh, until, write};
use lab::{Init, eventually, flavour, in_node, sh};
use serde_json::json;

#[test]
fn run_passes_on_streams_and_the_exit_code_and_pulls_if_needed() {
    in_node(Init::Systemd, |node| {
        node.remove_image("busybox");
        let ran =
            cli::run("echo in | nacelle run --rm -i busybox -- sh -c 'cat; echo err >&2; exit 7'");
        assert_eq!(ran, (7, "in\n".into(), "err\n".into()));
        assert_eq!(
            said("nacelle run --rm busybox -- seq 300000 | (sleep 1; wc -l)"),
            "300000"
        );
        assert_eq!(json("list"), json!([]));

        write("/var/data/file", "content");
        let flags =
            "-v /var/data:/data:ro -e A=1 -e B -u www-data -w /data --cpus 0.5 --memory 64m";
        let script = "echo $A $B $(id -u) $(cat file); ! touch new 2>/dev/null";
        assert_eq!(
            said(&format!(
                "B=2 nacelle run --name kept {flags} busybox -- sh -c '{script}'"
            )),
            "1 2 33 content"
        );
        let app = &json("status kept")["apps"][0];
        assert_eq!(
            (&app["millicpus"], &app["memory_limit"]),
            (&json!(500), &json!(64 << 20))
        );

        assert!(refusal("nacelle run busybox -- absent").contains("executable file not found"));
        assert!(refusal("nacelle run lab/absent").contains("404 Not Found"));
        assert_eq!(said("nacelle gc --dry-run"), "would remove cli/kept");
        assert_eq!(
            (said("nacelle gc").as_str(), json("list")),
            ("removed cli/kept", json!([]))
        );
    });
}

#[test]
fn run_is_confined_until_a_flag_says_otherwise() {
    in_node(Init::Systemd, |_| {
        let status = |flags: &str| {
            let fields = "grep -E '^(CapEff|NoNewPrivs|Seccomp):' /proc/self/status";
            said(&format!(
                "nacelle run --rm --network host {flags} busybox -- {fields} | cut -f 2 | xargs"
            ))
        };
        assert_eq!(status(""), "00000000000004eb 1 2");
        assert_eq!(
            status("--cap-add NET_RAW --no-seccomp --allow-new-privileges"),
            "00000000000024eb 0 0"
        );
        assert_eq!(
            status("--privileged"),
            format!("{} 0 0", sh("grep CapEff /proc/self/status | cut -f 2"))
        );
    });
}

#[test]
fn a_detached_pod_serves_its_port_and_is_hidden_from_kubelet() {
    in_node(Init::Systemd, |node| {
        let serve = "sh -c 'hostname >/var/www/index.html; exec httpd -f -h /var/www'";
        said(&format!(
            "nacelle run -d --name web -p 8080:80 busybox -- {serve}"
        ));
        assert_eq!(
            until("it answers", || try_sh(
                "curl --silent --fail --max-time 5 192.0.2.2:8080"
            )),
            "web"
        );
        assert_eq!((node.pods(), node.apps()), (vec![], vec![]));
        let row = said("nacelle list | tail -n 1 | xargs");
        assert!(row.starts_with("cli web ready ns 1/1 10.213.0."), "{row}");

        assert_eq!(
            cli::run("echo typed | nacelle enter web -- sh -c 'cat; exit 3'"),
            (3, "typed\n".into(), "".into())
        );
        let confinement = |pid| {
            said(&format!(
                "nacelle enter web -- grep -E '^(Cap|NoNew|Seccomp|Uid|Groups)' /proc/{pid}/status"
            ))
        };
        assert_eq!(confinement("self"), confinement("1"));
        said("nacelle stop --timeout 0 web");
        assert_eq!(json("list")[0]["state"], "stopped");
        said("nacelle rm web");
    });
}

#[test]
fn apps_come_and_go_in_a_running_pod_and_events_tell_of_it() {
    in_node(Init::Systemd, |_| {
        said("nacelle run --empty --name box");
        said(
            "systemd-run --quiet --unit events -p StandardOutput=file:/run/events $(which nacelle) events -o json",
        );
        let events = || {
            sh(
                "jq -r '[.change, .app.name] | join(\" \")' /run/events | { grep one || true; } | xargs",
            )
        };
        eventually("it listens", || {
            said("nacelle app add --name probe --no-start box busybox; nacelle app rm probe");
            !sh("cat /run/events").is_empty()
        });

        said("nacelle app add --name one --no-start box busybox -- sleep 1000");
        said("nacelle app add --name two box busybox -- sleep 1000");
        let states = || said("nacelle app list box -o json | jq -r '.[].state' | xargs");
        assert_eq!(states(), "created running");
        said("nacelle app start box/one");
        assert!(refusal("nacelle enter box true").contains("cli/box/two"));
        said("nacelle app stop --timeout 0 one");
        assert_eq!(states(), "exited running");
        assert_eq!(
            json("inspect two")["spec"]["process"]["args"],
            json!(["sleep", "1000"])
        );
        assert_eq!(
            json("inspect box")["record"]["config"]["name"]["name"],
            "box"
        );
        said("nacelle app rm one");
        eventually("all is told", || {
            events() == "created one started one stopped one removed one"
        });
        said("nacelle rm box");
    });
}

#[test]
fn status_says_why_an_app_died_also_while_the_daemon_is_down() {
    in_node(Init::Systemd, |node| {
        let hog = "printf 'last \\033[2Jwords\\n'; exec dd if=/dev/zero of=/dev/null bs=64M";
        let own = node.quick_pod();
        node.wait_for_exit(&node.add(&own, app("hog", hog).limited_to_mib(16)));
        sh(
            "mkdir -p /run/systemd/system; printf '[Slice]\\nMemoryMax=24M\\nMemorySwapMax=0\\n' >/run/systemd/system/tight.slice",
        );
        let tight = node.run_pod(
            pod("tight")
                .on_host_network()
                .with(|it| it.linux().cgroup_parent = "tight.slice".into()),
        );
        node.wait_for_exit(&node.add(&tight, app("hog", hog).limited_to_mib(200)));

        let status = said("nacelle status lab/quick");
        for phrase in [
            &format!("nacelle-{}.service", own.id),
            "exited with 137",
            "the app's own limit of 16 MiB",
            "| last \\u{1b}[2Jwords",
        ] {
            assert!(status.contains(phrase), "{phrase} in {status}");
        }
        assert!(said(&format!("nacelle status {}", &tight.id[..8])).contains("at the pod's limit"));
        let doubt = refusal("nacelle logs hog");
        assert!(
            doubt.contains("lab/quick/hog") && doubt.contains("lab/tight/hog"),
            "{doubt}"
        );
        for verb in ["stop quick", "rm quick", "app rm quick/hog"] {
            assert!(
                refusal(&format!("nacelle {verb}")).contains("belongs to kubelet; add --force")
            );
        }

        let verbs = [
            "list -o json",
            "status quick -o json | jq .apps",
            "logs quick",
        ];
        let live = verbs.map(|verb| said(&format!("nacelle {verb}")));
        node.kill_daemon();
        for (verb, live) in verbs.iter().zip(live) {
            let (code, stdout, stderr) = cli::run(&format!("nacelle {verb}"));
            assert_eq!((code, stdout.trim()), (0, live.as_str()));
            assert!(stderr.contains("the daemon is down"), "{stderr}");
        }
        node.start_daemon(&[]);
        said("nacelle rm --force quick");
        assert_eq!(node.pods().len(), 1);
    });
}

#[test]
fn logs_interleave_select_and_follow() {
    in_node(Init::Systemd, |node| {
        let (quick, cues) = (node.quick_pod(), || -> Mount {
            volume("/var/cues", "/cues")
        });
        let after = |cue: &str| format!("until [ -e /cues/{cue} ]; do usleep 5000; done");
        let first = node.add(
            &quick,
            app("a", &format!("echo one; {}; echo three", after("go"))).mounting(cues()),
        );
        node.wait_for_output(&first, "one");
        let second = node.add(
            &quick,
            app("b", &format!("echo two; {}; printf four", after("end"))).mounting(cues()),
        );
        node.wait_for_output(&second, "two");
        let since = sh("date --utc +%FT%T.%NZ");
        write("/var/cues/go", "");
        node.wait_for_exit(&first);

        assert_eq!(said("nacelle logs quick"), "a | one\nb | two\na | three");
        assert_eq!(said("nacelle logs --tail 1 quick/a"), "three");
        assert_eq!(
            said(&format!("nacelle logs --since {since} quick")),
            "a | three"
        );
        assert_eq!(
            said("nacelle logs -f b | { read -r line; echo $line; touch /var/cues/end; cat; }"),
            "two\nfour"
        );

        node.wait_for_exit(&node.add(&quick, app("long", "seq 100000")));
        assert_eq!(
            cli::run("nacelle logs long | head -n 1"),
            (141, "1\n".into(), "".into())
        );
    });
}

#[test]
fn on_a_terminal_attach_detaches_by_its_keys_and_top_is_live() {
    in_node(Init::Systemd, |node| {
        let terminal = cli::Terminal::open();
        terminal.type_line("nacelle run -it --name shell busybox; echo left with $?");
        terminal.wait_for("/ #");
        terminal.type_line("stty size");
        terminal.wait_for("30 120");
        terminal.press("C-p C-q");
        terminal.wait_for("left with 0");

        node.add(
            &node.quick_pod(),
            app("spin", "while :; do :; done").with(|it| it.resources().cpu_quota = 20_000),
        );
        let rows = json("top --interval 1s");
        let spin = rows
            .as_array()
            .unwrap()
            .iter()
            .find(|row| row["app"] == "spin")
            .unwrap();
        assert!(
            spin["cpu_percent"].as_f64() > Some(0.0) && spin["memory"].as_u64() > Some(0),
            "{spin}"
        );
        terminal.type_line("nacelle top --interval 200ms; echo top ended");
        terminal.wait_for("THROTTLED");
        terminal.wait_for("  spin");
        terminal.press("C-c");

        terminal.type_line("clear; nacelle attach shell; echo left with $?");
        eventually("it is attached", || {
            terminal.press("Enter");
            terminal.screen().contains("/ #")
        });
        terminal.type_line("exit 5");
        terminal.wait_for("left with 5");
        said("nacelle rm shell");
    });
}

#[test]
fn a_pod_whose_del_can_never_succeed_can_be_abandoned() {
    in_node(Init::Systemd, |node| {
        program(
            "/var/cni/stubborn",
            "[ $CNI_COMMAND = ADD ] || { echo '{\"msg\": \"never\"}'; exit 1; }",
        );
        node.restart_daemon(&["--cni-bin-dir", "/var/cni", "--cni-bin-dir", "/usr/lib/cni"]);
        set_network(&[bridge(), json!({"type": "stubborn"})]);
        let stuck = node.run_pod(pod("stuck"));
        node.add(&stuck, idle("app"));
        let address = node.address(&stuck);

        assert!(refusal("nacelle rm --force stuck").contains("CNI plugin stubborn DEL: never"));
        let (code, _, left) = cli::run("nacelle rm --force --abandon-network stuck");
        assert!(
            code == 0 && left.contains(&format!("the address {address} may still be leased")),
            "{left}"
        );
        assert_eq!(node.pods(), []);
    });
}

/// Shaping only ever makes things slower, so each bound holds on a machine of any speed.
#[test]
fn net_shape_slows_delays_and_drops_in_either_direction() {
    in_node(Init::Systemd, |node| {
        let serve = "head -c 500000 /dev/zero >/var/www/big; nc -ll -p 81 -e wc -c & exec httpd -f -h /var/www";
        let web = node.run_pod(pod("web"));
        node.add(&web, app("server", serve));
        let address = node.address(&web);
        let (download, upload) = (
            format!("curl --silent --fail --max-time 60 {address}/big | wc -c"),
            format!("head -c 500000 /dev/zero | socat -t 60 - TCP:{address}:81"),
        );
        let seconds = |script: &str| {
            let start = std::time::Instant::now();
            assert_eq!(sh(script), "500000");
            start.elapsed().as_secs_f64()
        };
        until("it serves", || try_sh(&format!("{download}; {upload}")));
        let is_shaped = || {
            try_sh(&format!(
                "{{ tc qdisc; tc -n nacelle-{} qdisc; }} | grep 7a:",
                web.id
            ))
            .is_ok()
        };

        for (direction, transfer) in [("out", &download), ("in", &upload)] {
            said(&format!(
                "nacelle net shape web --rate 2mbit --direction {direction}"
            ));
            assert!(seconds(transfer) > 1.7 && is_shaped());
            said("nacelle net shape web --clear");
            assert!(!is_shaped());
        }

        let (code, _, complaint) = cli::run("nacelle net shape web --delay 300ms");
        if code != 0 && !lab::node::is_emulated() {
            return assert!(
                complaint.contains("this kernel has no netem"),
                "{complaint}"
            );
        }
        assert!(
            seconds(&download) > 1.2,
            "a handshake and a request are two round trips"
        );
        said("nacelle net shape web --loss 100% --direction in");
        assert!(try_sh(&download.replace("60", "3")).is_err());
        said("nacelle net shape web --clear");
        seconds(&download);
    });
}

#[test]
fn run_in_a_virtual_machine_exits_as_the_app_does_or_with_the_panic() {
    in_node(Init::Systemd, |node| {
        flavour::build(&lab::node::nacelle(), "kvm", "--accel tcg");
        node.publish(
            "lab/other:latest",
            &Image::busybox().layer(Layer::default().file("mark", "")),
        );
        assert_eq!(
            said("nacelle stage1 list -o json | jq -r '.[].name' | xargs"),
            "kvm ns"
        );
        let ran = cli::run("nacelle run --rm --stage1 kvm lab/other -- sh -c 'uname -r; exit 9'");
        assert_eq!(ran, (9, flavour::release() + "\n", "".into()));
        let crash = "nacelle run --rm --stage1 kvm --privileged busybox -- sh -c 'sleep 1; echo c >/proc/sysrq-trigger'";
        let (code, stdout, stderr) = cli::run(crash);
        assert!(
            code == 255 && stdout.is_empty() && stderr.contains("sysrq triggered crash"),
            "{code} {stderr}"
        );
    });
}
