//! Kubernetes' own suites, unmodified, against a runtime in this node.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use lab::cluster::kubelet_config;
use lab::runtime::{Runtime, SOCKET, prepare_node};
use lab::shell::{tool, write};
use lab::{rootless, sh, standins};
use serde_json::{Value, json};

/// It pulls one public image by its digest, which no stand-in can have.
const NEEDS_THE_INTERNET: &str = "public image with digest";

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Suite {
    Critest,
    NodeE2e,
}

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
    /// Run only the specs that match this too
    #[arg(long, default_value = "")]
    focus: String,
}

pub fn run(arguments: &Arguments, nacelle: &Path) -> ExitCode {
    let registry = prepare_node();
    let base = standins::push_basic(&registry);
    // The suite's RuntimeClass specs ask for it by this name.
    write(
        "/etc/nacelle/config.toml",
        "handler-alias = ['test-handler=ns']",
    );
    arguments
        .handler
        .iter()
        .for_each(|name| lab::flavour::build(nacelle, name, "--accel tcg"));
    if arguments.rootless {
        rootless::add_user(nacelle, &["critest"]);
        rootless::start_user_manager();
        rootless::start_daemon("");
    } else {
        arguments.runtime.start(nacelle);
    }

    let (output, endpoint) = (&arguments.output, format!("unix://{SOCKET}"));
    let mut suite = match arguments.suite {
        Suite::Critest => critest(arguments, &endpoint),
        Suite::NodeE2e => {
            standins::push_for_node_e2e(&registry, &base);
            node_e2e(arguments, &endpoint)
        }
    };
    let _ = std::fs::remove_file(output.join("report.json"));
    write(output.join("suite.log"), "");
    let log = std::fs::File::create(output.join("suite.log")).unwrap();
    let status = suite
        .stdout(log.try_clone().unwrap())
        .stderr(log)
        .status()
        .unwrap();
    if arguments.rootless {
        sh(&format!(
            "cp {}/{{junit.xml,report.json}} '{}'",
            rootless::HOME,
            output.display()
        ));
    }
    sh(&format!(
        "journalctl _COMM=nacelle _COMM=containerd --no-pager >'{}/runtime.log'",
        output.display()
    ));
    summarize(output);
    if status.success() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

fn critest(
    Arguments {
        output,
        websocket,
        focus,
        rootless,
        handler,
        ..
    }: &Arguments,
    endpoint: &str,
) -> Command {
    let (program, endpoint, output) = match rootless {
        true => (
            format!("{} critest", rootless::among_the_pods()),
            format!("unix://{}/nacelle.sock", rootless::STATE),
            Path::new(rootless::HOME),
        ),
        false => ("critest".into(), endpoint.into(), output.as_path()),
    };
    let mut command = Command::new("env");
    command.args(program.split_whitespace());
    command.args([
        "--runtime-endpoint",
        &endpoint,
        "--ginkgo.no-color",
        "--ginkgo.timeout",
        "3h",
    ]);
    command.args(handler.iter().flat_map(|name| ["--runtime-handler", name]));
    command.args(["--ginkgo.skip", NEEDS_THE_INTERNET, "--ginkgo.focus", focus]);
    command
        .arg("--ginkgo.junit-report")
        .arg(output.join("junit.xml"));
    command
        .arg("--ginkgo.json-report")
        .arg(output.join("report.json"));
    command.args(
        [
            "--websocket-exec",
            "--websocket-attach",
            "--websocket-portforward",
        ]
        .iter()
        .filter(|_| *websocket),
    );
    command
}

fn node_e2e(
    Arguments {
        output,
        focus,
        user_namespaces,
        ..
    }: &Arguments,
    endpoint: &str,
) -> Command {
    let settings = json!({
        "cgroupDriver": "systemd", "cgroupRoot": "/", "serializeImagePulls": false,
        "volumeStatsAggPeriod": "10s", "fileCheckFrequency": "10s",
    });
    write("/var/e2e/kubelet.json", kubelet_config(settings));
    // The suite looks for kubelet beside itself.
    sh(&format!(
        "cp --dereference '{}' '{}' /var/e2e",
        tool("kubelet").display(),
        tool("e2e_node.test").display()
    ));
    let mut command = Command::new(tool("ginkgo"));
    command.current_dir("/var/e2e").args([
        "--no-color",
        "--procs",
        "8",
        "--timeout",
        "3h",
        "--focus",
        focus,
    ]);
    let label = if *user_namespaces {
        "/UserNamespacesSupport/"
    } else {
        "NodeConformance"
    };
    command.args([
        "--label-filter",
        &format!("{label} && !Serial && !Slow && !Flaky && !Disruptive"),
    ]);
    command
        .args([
            "--junit-report",
            "junit.xml",
            "--json-report",
            "report.json",
            "--output-dir",
        ])
        .arg(output);
    command.args([
        "./e2e_node.test",
        "--",
        "--container-runtime-endpoint",
        endpoint,
        "--prepull-images=false",
    ]);
    command
        .args([
            "--node-name",
            &sh("uname -n"),
            "--kubelet-config-file",
            "kubelet.json",
            "--report-dir",
        ])
        .arg(output);
    command.args(["--feature-gates", "PodAndContainerStatsFromCRI=true"]);
    command
}

fn summarize(output: &Path) {
    let report = std::fs::read(output.join("report.json"));
    let report = report.unwrap_or_else(|_| {
        panic!(
            "the suite did not run:\n{}",
            sh(&format!("tail '{}/suite.log'", output.display()))
        )
    });
    let report: Value = serde_json::from_slice(&report).unwrap();
    let (mut passed, mut failed, mut skipped) = (0, 0, BTreeMap::new());
    for spec in report[0]["SpecReports"].as_array().unwrap() {
        let parts = spec["ContainerHierarchyTexts"]
            .as_array()
            .into_iter()
            .flatten()
            .chain([&spec["LeafNodeText"]]);
        let name = parts
            .filter_map(Value::as_str)
            .collect::<Vec<_>>()
            .join(" ");
        let why = spec["Failure"]["Message"]
            .as_str()
            .and_then(|message| message.lines().next());
        match (spec["State"].as_str().unwrap(), why) {
            ("passed", _) => passed += u32::from(spec["LeafNodeType"] == "It"),
            // It was not selected.
            ("skipped" | "pending", None) => {}
            ("skipped" | "pending", Some(why)) => {
                *skipped.entry(why).or_insert(0) += 1;
            }
            (_, why) => {
                failed += 1;
                println!("FAILED: {name}: {}", why.unwrap_or_default());
            }
        }
    }
    skipped
        .iter()
        .for_each(|(why, count)| println!("{count} skipped: {why}"));
    println!(
        "{passed} passed, {failed} failed, {} skipped",
        skipped.values().sum::<u32>()
    );
}
