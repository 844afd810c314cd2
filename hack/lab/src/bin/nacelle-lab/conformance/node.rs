//! Runs critest or the node e2e suite against a runtime in this node.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, ExitStatus};

use lab::cluster::kubelet_config;
use lab::runtime::{Runtime, SOCKET, prepare_node};
use lab::shell::{tool, write};
use lab::{rootless, sh, standins};
use serde_json::json;

use super::{image_list, report, serial};

/// The one spec of critest that is skipped. It pulls a public image by its digest, which no
/// stand-in can have.
const NEEDS_THE_INTERNET: &str = "public image with digest";

/// One of Kubernetes' test suites.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Suite {
    Critest,
    NodeE2e,
}

/// The arguments of `nacelle-lab conformance`.
#[derive(clap::Args)]
pub struct Arguments {
    suite: Suite,
    #[arg(long, default_value = "nacelle")]
    runtime: Runtime,
    /// Where junit.xml and the suite's log go
    #[arg(long)]
    output: PathBuf,
    /// critest: stream over WebSocket rather than SPDY
    #[arg(long)]
    websocket: bool,
    /// critest: as an ordinary user, against that user's daemon
    #[arg(long)]
    rootless: bool,
    /// critest: run each pod in an emulated virtual machine
    #[arg(long, value_parser = ["kvm"])]
    handler: Option<String>,
    /// node-e2e: the specs for user namespaces and ProcMount, in place of the conformance ones
    #[arg(long)]
    user_namespaces: bool,
    /// node-e2e: a Serial spec, on a disk of its own
    #[arg(long, conflicts_with = "user_namespaces")]
    serial: bool,
    /// Run only the specs that match this too
    #[arg(long, default_value = "")]
    focus: String,
}

/// Starts the runtime, runs the suite, and prints a summary. Returns whether the suite has passed.
pub fn run(arguments: &Arguments, nacelle: &Path) -> ExitCode {
    let registry = prepare_node();
    if arguments.serial {
        // The specs for eviction fill a disk, and expect nobody else to write to it.
        lab::node::mount_small_disk("/var/lib", 12 << 10);
    }
    let base = standins::push_basic(&registry);
    start_runtime(arguments, nacelle);

    let suite = match arguments.suite {
        Suite::Critest => critest(arguments),
        Suite::NodeE2e => {
            standins::push_for_e2e(&registry, &base);
            if arguments.serial && arguments.focus.contains(image_list::SPECS) {
                image_list::complete(&registry, arguments.runtime, nacelle);
            }
            prepare_node_e2e();
            node_e2e(arguments)
        }
    };
    let status = run_suite(suite, &arguments.output);
    collect_files(arguments);
    let Some(specs) = report::read(&arguments.output) else {
        let log = sh(&format!("tail '{}/suite.log'", arguments.output.display()));
        panic!("the suite did not run:\n{log}");
    };
    assert!(!specs.is_empty(), "no spec matches {:?}", arguments.focus);
    report::summarize(&specs);
    let has_failure = specs
        .iter()
        .any(|spec| spec.outcome == report::Outcome::Failed);
    if status.success() && !has_failure {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

fn start_runtime(arguments: &Arguments, nacelle: &Path) {
    // critest runs its SELinux specs wherever SELinux is active.
    let selinux = Path::new("/sys/fs/selinux/enforce").exists();
    if selinux {
        // Debian's policy otherwise denies containers most of the capabilities that they have.
        sh("setsebool container_use_host_all_caps on");
    }
    // The suite's RuntimeClass specs ask for a runtime handler named test-handler.
    write(
        "/etc/nacelle/config.toml",
        format!("handler-alias = ['test-handler=ns']\nselinux = {selinux}"),
    );
    if let Some(handler) = &arguments.handler {
        lab::flavour::build(nacelle, handler, "--accel tcg");
    }
    if arguments.rootless {
        rootless::add_user(nacelle, &["critest"]);
        rootless::start_user_manager();
        rootless::start_daemon("");
    } else {
        arguments.runtime.start(nacelle);
    }
}

/// Runs the suite's command, with all of its output going to `suite.log`.
fn run_suite(mut suite: Command, output: &Path) -> ExitStatus {
    // An earlier run's report must not be taken for this run's.
    let _ = std::fs::remove_file(output.join("report.json"));
    std::fs::create_dir_all(output).unwrap();
    let log = std::fs::File::create(output.join("suite.log")).unwrap();
    suite.stdout(log.try_clone().unwrap()).stderr(log);
    suite.status().unwrap()
}

/// Copies the runtime's log into the output directory, and the reports if they are not there yet.
fn collect_files(arguments: &Arguments) {
    let output = arguments.output.display();
    if arguments.rootless {
        let home = rootless::HOME;
        sh(&format!("cp {home}/{{junit.xml,report.json}} '{output}'"));
    }
    sh(&format!(
        "journalctl _COMM=nacelle _COMM=containerd --no-pager >'{output}/runtime.log'
         journalctl --grep 'avc: +denied' --output cat >'{output}/denials.log' || rm '{output}/denials.log'"
    ));
}

/// Returns the command that runs critest.
fn critest(arguments: &Arguments) -> Command {
    let mut command = Command::new("env");
    let mut endpoint = format!("unix://{SOCKET}");
    let mut nri_socket = "/run/nri/nri.sock".to_owned();
    let mut report_dir = arguments.output.as_path();
    if arguments.rootless {
        command.args(rootless::in_bridge_namespace().split_whitespace());
        endpoint = format!("unix://{}/nacelle.sock", rootless::STATE);
        nri_socket = format!("{}/../nri/nri.sock", rootless::STATE);
        // The user may not write to the output directory.
        report_dir = Path::new(rootless::HOME);
    }

    command
        .arg("critest")
        .args(["--runtime-endpoint", &endpoint])
        .args(["--nri-socket", &nri_socket])
        .arg("--ginkgo.no-color")
        .args(["--ginkgo.timeout", "3h"]);
    if let Some(handler) = &arguments.handler {
        command.args(["--runtime-handler", handler]);
    }
    command
        .args(["--ginkgo.skip", NEEDS_THE_INTERNET])
        .args(["--ginkgo.focus", &arguments.focus])
        .arg("--ginkgo.junit-report")
        .arg(report_dir.join("junit.xml"))
        .arg("--ginkgo.json-report")
        .arg(report_dir.join("report.json"));
    if arguments.websocket {
        command.args([
            "--websocket-exec",
            "--websocket-attach",
            "--websocket-portforward",
        ]);
    }
    command
}

/// Puts the node e2e suite, kubelet and kubelet's configuration in `/var/e2e`.
fn prepare_node_e2e() {
    let settings = json!({
        "cgroupDriver": "systemd",
        "cgroupRoot": "/",
        "serializeImagePulls": false,
        "volumeStatsAggPeriod": "10s",
        "fileCheckFrequency": "10s",
    });
    write("/var/e2e/kubelet.json", kubelet_config(settings));
    // The suite looks for kubelet in its own directory.
    sh(&format!(
        "cp --dereference '{}' '{}' /var/e2e",
        tool("kubelet").display(),
        tool("e2e_node.test").display()
    ));
}

/// Returns the command that runs the node e2e suite.
fn node_e2e(arguments: &Arguments) -> Command {
    let runtime_process = if arguments.runtime == Runtime::Nacelle {
        "nacelle"
    } else {
        "containerd"
    };
    let mut command = Command::new(tool("ginkgo"));
    command
        .current_dir("/var/e2e")
        .arg("--no-color")
        .args(["--timeout", "3h"])
        .args(node_e2e_selection(arguments))
        .args(["--junit-report", "junit.xml"])
        .args(["--json-report", "report.json"])
        .arg("--output-dir")
        .arg(&arguments.output);
    // Ginkgo passes the flags after `--` on to the suite.
    command
        .args(["./e2e_node.test", "--"])
        .args(["--container-runtime-endpoint", &format!("unix://{SOCKET}")])
        .args(["--container-runtime-pid-file", ""])
        .args(["--container-runtime-process-name", runtime_process])
        .arg("--prepull-images=false")
        .args(["--node-name", &sh("uname -n")])
        .args(["--kubelet-config-file", "kubelet.json"])
        .arg("--report-dir")
        .arg(&arguments.output);
    command
}

/// Returns the flags that tell Ginkgo which of node e2e's specs to run, and how many at once.
fn node_e2e_selection(arguments: &Arguments) -> Vec<String> {
    if arguments.serial {
        return vec![
            format!("--label-filter={}", serial::LABELS),
            format!("--focus={}", arguments.focus),
        ];
    }

    let label = if arguments.user_namespaces {
        "/UserNamespacesSupport/"
    } else {
        "NodeConformance"
    };
    vec![
        format!("--label-filter={label} && !Serial && !Slow && !Flaky && !Disruptive"),
        format!("--focus={}", arguments.focus),
        "--procs=8".into(),
    ]
}
