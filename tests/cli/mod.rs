//! Tests the command line's verbs for pods and apps.

mod faults;
mod flags;
mod manifests;
mod net_shape;
mod starting;

use lab::cli::{self, error_of, json, stdout_of};
use lab::image::{Image, Layer};
use lab::request::{app, idle, pod, volume};
use lab::runtime::{bridge, set_network};
use lab::shell::{try_sh, until, write, write_script};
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
            stdout_of("nacelle run --rm busybox -- seq 300000 | (sleep 1; wc -l)"),
            "300000"
        );
        assert_eq!(json("list"), json!([]));

        write("/var/data/file", "content");
        let flags =
            "-v /var/data:/data:ro -e A=1 -e B -u www-data -w /data --cpus 0.5 --memory 64m";
        let script = "echo $A $B $(id -u) $(cat file); ! touch new 2>/dev/null";
        assert_eq!(
            stdout_of(&format!(
                "B=2 nacelle run --name kept {flags} busybox -- sh -c '{script}'"
            )),
            "1 2 33 content"
        );

        let app = &json("status kept")["apps"][0];
        assert_eq!(app["millicpus"], json!(500));
        assert_eq!(app["memory_limit"], json!(64 << 20));

        assert!(error_of("nacelle run busybox -- absent").contains("executable file not found"));
        assert!(error_of("nacelle run lab/absent").contains("404 Not Found"));
        assert_eq!(stdout_of("nacelle gc --dry-run"), "would remove cli/kept");
        assert_eq!(stdout_of("nacelle gc"), "removed cli/kept");
        assert_eq!(json("list"), json!([]));
    });
}

#[test]
fn run_is_confined_until_a_flag_says_otherwise() {
    in_node(Init::Systemd, |_| {
        // Returns the app's effective capabilities, its no-new-privileges flag and its seccomp
        // mode.
        let confinement = |flags: &str| {
            let fields = "grep -E '^(CapEff|NoNewPrivs|Seccomp):' /proc/self/status";
            stdout_of(&format!(
                "nacelle run --rm --network host {flags} busybox -- {fields} | cut -f 2 | xargs"
            ))
        };

        assert_eq!(confinement(""), "00000000000004eb 1 2");
        assert_eq!(
            confinement("--cap-add NET_RAW --no-seccomp --allow-new-privileges"),
            "00000000000024eb 0 0"
        );
        assert_eq!(
            confinement("--privileged"),
            format!("{} 0 0", sh("grep CapEff /proc/self/status | cut -f 2"))
        );
    });
}

#[test]
fn a_detached_pod_serves_its_port_and_is_hidden_from_kubelet() {
    in_node(Init::Systemd, |node| {
        let serve = "sh -c 'hostname >/var/www/index.html; exec httpd -f -h /var/www'";
        stdout_of(&format!(
            "nacelle run -d --name web -p 8080:80 busybox -- {serve}"
        ));
        let page = until("it answers", || {
            try_sh("curl --silent --fail --max-time 5 192.0.2.2:8080")
        });
        assert_eq!(page, "web");
        assert_eq!(node.pods(), []);
        assert_eq!(node.apps(), []);

        let row = stdout_of("nacelle list | tail -n 1 | xargs");
        assert!(row.starts_with("cli web ready ns 1/1 10.213.0."), "{row}");

        assert_eq!(
            cli::run("echo typed | nacelle enter web -- sh -c 'cat; exit 3'"),
            (3, "typed\n".into(), "".into())
        );

        // A command that enters the pod is confined like the app's first process.
        let confinement = |pid| {
            stdout_of(&format!(
                "nacelle enter web -- grep -E '^(Cap|NoNew|Seccomp|Uid|Groups)' /proc/{pid}/status"
            ))
        };

        assert_eq!(confinement("self"), confinement("1"));

        stdout_of("nacelle stop --timeout 0 web");
        assert_eq!(json("list")[0]["state"], "stopped");
        stdout_of("nacelle rm web");
    });
}

#[test]
fn apps_are_added_to_and_removed_from_a_running_pod_and_events_report_it() {
    in_node(Init::Systemd, |_| {
        stdout_of("nacelle run --empty --name box");
        stdout_of(
            "systemd-run --quiet --unit events -p StandardOutput=file:/run/events \
             $(which nacelle) events -o json",
        );
        // Returns the events of the app named `one`.
        let events = || {
            sh("jq -r '[.change, .app.name] | join(\" \")' /run/events | \
                { grep one || true; } | xargs")
        };

        eventually("`nacelle events` is listening", || {
            stdout_of("nacelle app add --name probe --no-start box busybox; nacelle app rm probe");
            !sh("cat /run/events").is_empty()
        });

        stdout_of("nacelle app add --name one --no-start box busybox -- sleep 1000");
        stdout_of("nacelle app add --name two box busybox -- sleep 1000");
        let states = || stdout_of("nacelle app list box -o json | jq -r '.[].state' | xargs");
        assert_eq!(states(), "created running");

        stdout_of("nacelle app start box/one");
        assert!(error_of("nacelle attach box").contains("cli/box/two"));

        stdout_of("nacelle app stop --timeout 0 one");
        assert_eq!(states(), "exited running");
        assert_eq!(
            json("inspect two")["spec"]["process"]["args"],
            json!(["sleep", "1000"])
        );
        assert_eq!(
            json("inspect two")["record"].get("image_config_base64"),
            None
        );
        assert_eq!(
            json("inspect box")["record"]["config"]["name"]["name"],
            "box"
        );

        stdout_of("nacelle app rm one");
        eventually("all of the app's events have come", || {
            events() == "created one started one stopped one removed one"
        });
        stdout_of("nacelle rm box");
    });
}

#[test]
fn status_says_why_an_app_died_also_while_the_daemon_is_down() {
    in_node(Init::Systemd, |node| {
        // The script prints a terminal escape, which `status` must not pass on, and then runs out
        // of memory.
        let hog = "printf 'last \\033[2Jwords\\n'; exec dd if=/dev/zero of=/dev/null bs=64M";
        let host_pod = node.run_host_network_pod();
        node.wait_for_exit(&node.add(&host_pod, app("hog", hog).limited_to_mib(16)));

        // In this pod, the app reaches the pod's limit before its own.
        sh("mkdir -p /run/systemd/system; \
            printf '[Slice]\\nMemoryMax=24M\\nMemorySwapMax=0\\n' \
            >/run/systemd/system/tight.slice");
        let config = pod("tight")
            .on_host_network()
            .with(|it| it.linux().cgroup_parent = "tight.slice".into());
        let tight = node.run_pod(config);
        node.wait_for_exit(&node.add(&tight, app("hog", hog).limited_to_mib(200)));

        let status = stdout_of("nacelle status lab/quick");
        for phrase in [
            &host_pod.unit(),
            "exited with 137",
            "the app's own limit of 16 MiB",
            "| last \\u{1b}[2Jwords",
        ] {
            assert!(status.contains(phrase), "{phrase} in {status}");
        }

        assert!(
            stdout_of(&format!("nacelle status {}", &tight.id[..8])).contains("at the pod's limit")
        );

        // Both pods have an app of this name.
        let ambiguity = error_of("nacelle logs hog");
        assert!(ambiguity.contains("lab/quick/hog"), "{ambiguity}");
        assert!(ambiguity.contains("lab/tight/hog"), "{ambiguity}");

        for verb in ["stop quick", "rm quick", "app rm quick/hog"] {
            assert!(
                error_of(&format!("nacelle {verb}")).contains("belongs to kubelet; add --force")
            );
        }

        // Without the daemon, these verbs print the same, and a warning.
        let verbs = [
            "list -o json",
            "status quick -o json | jq .apps",
            "logs quick",
        ];
        let live = verbs.map(|verb| stdout_of(&format!("nacelle {verb}")));
        node.kill_daemon();
        for (verb, live) in verbs.iter().zip(live) {
            let (code, stdout, stderr) = cli::run(&format!("nacelle {verb}"));
            assert_eq!(code, 0);
            assert_eq!(stdout.trim(), live.as_str());
            assert!(stderr.contains("the daemon is down"), "{stderr}");
        }

        node.start_daemon(&[]);
        stdout_of("nacelle rm --force quick");
        assert_eq!(node.pods().len(), 1);
    });
}

#[test]
fn logs_interleave_select_and_follow() {
    in_node(Init::Systemd, |node| {
        let host_pod = node.run_host_network_pod();
        // The apps take turns by waiting for files that the test creates in /var/cues.
        let after = |cue: &str| format!("until [ -e /cues/{cue} ]; do usleep 5000; done");
        let start = |name: &str, script: &str| {
            node.add(
                &host_pod,
                app(name, script).mounting(volume("/var/cues", "/cues")),
            )
        };

        let first = start("a", &format!("echo one; {}; echo three", after("go")));
        node.wait_for_output(&first, "one");
        let second = start("b", &format!("echo two; {}; printf four", after("end")));
        node.wait_for_output(&second, "two");
        let since = sh("date --utc +%FT%T.%NZ");
        write("/var/cues/go", "");
        node.wait_for_exit(&first);

        assert_eq!(
            stdout_of("nacelle logs quick"),
            "a | one\nb | two\na | three"
        );
        assert_eq!(stdout_of("nacelle logs --tail 1 quick/a"), "three");
        assert_eq!(
            stdout_of(&format!("nacelle logs --since {since} quick")),
            "a | three"
        );
        assert_eq!(
            stdout_of(
                "nacelle logs -f b | { read -r line; echo $line; touch /var/cues/end; cat; }"
            ),
            "two\nfour"
        );

        // When its reader goes away, the command ends silently, as if by SIGPIPE.
        node.wait_for_exit(&node.add(&host_pod, app("long", "seq 100000")));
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

        let spinning =
            app("spin", "while :; do :; done").with(|it| it.resources().cpu_quota = 20_000);
        node.add(&node.run_host_network_pod(), spinning);
        let top = json("top --interval 1s");
        let rows = top.as_array().unwrap();
        let spin = rows.iter().find(|row| row["app"] == "spin").unwrap();
        assert!(spin["cpu_percent"].as_f64() > Some(0.0), "{spin}");
        assert!(spin["memory"].as_u64() > Some(0), "{spin}");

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
        stdout_of("nacelle rm shell");
    });
}

/// DEL is the CNI command that takes a pod's network down.
#[test]
fn a_pod_whose_del_can_never_succeed_can_be_abandoned() {
    in_node(Init::Systemd, |node| {
        write_script(
            "/var/cni/failing",
            "[ $CNI_COMMAND = ADD ] || { echo '{\"msg\": \"never\"}'; exit 1; }",
        );
        node.restart_daemon(&["--cni-bin-dir", "/var/cni", "--cni-bin-dir", "/usr/lib/cni"]);
        set_network(&[bridge(), json!({"type": "failing"})]);
        let stuck = node.run_pod(pod("stuck"));
        node.add(&stuck, idle("app"));
        let address = node.address(&stuck);

        assert!(error_of("nacelle rm --force stuck").contains("CNI plugin failing DEL: never"));

        let (code, _, stderr) = cli::run("nacelle rm --force --abandon-network stuck");
        assert_eq!(code, 0, "{stderr}");
        assert!(
            stderr.contains(&format!("the address {address} may still be leased")),
            "{stderr}"
        );
        assert_eq!(node.pods(), []);
    });
}

#[test]
fn run_in_a_virtual_machine_exits_as_the_app_does_or_with_the_panic() {
    in_node(Init::Systemd, |node| {
        flavour::build_bootable(&lab::node::nacelle(), "kvm", "");
        node.publish(
            "lab/other:latest",
            &Image::busybox().layer(Layer::default().file("mark", "")),
        );
        assert_eq!(
            stdout_of("nacelle stage1 list -o json | jq -r '.[].name' | xargs"),
            "kvm ns"
        );

        let ran = cli::run("nacelle run --rm --stage1 kvm lab/other -- sh -c 'uname -r; exit 9'");
        assert_eq!(ran, (9, flavour::release() + "\n", "".into()));

        let crash = "nacelle run --rm --stage1 kvm --privileged busybox -- \
                     sh -c 'sleep 1; echo c >/proc/sysrq-trigger'";
        let (code, stdout, stderr) = cli::run(crash);
        assert_eq!(code, 255, "{stderr}");
        assert_eq!(stdout, "", "{stderr}");
        assert!(stderr.contains("sysrq triggered crash"), "{stderr}");
    });
}
