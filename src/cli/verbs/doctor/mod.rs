//! `nacelle doctor` checks this machine. It makes the checks itself, so it works while the daemon
//! is down.

mod node;
mod programs;

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use serde::Serialize;

use crate::admin::api::Pod;
use crate::cli::support::table::Table;
use crate::cli::support::{self, Cli, names};
use crate::daemon::{Config, Directories};
use crate::image::SignaturePolicy;
use crate::network::Cni;

/// The result of one check.
#[derive(Serialize)]
struct Finding {
    check: String,
    state: State,
    detail: String,
    /// What to do about it. This is empty if the state is `ok`.
    remedy: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum State {
    Ok,
    /// Some pods cannot run.
    Warning,
    Failed,
}

impl State {
    fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Warning => "warning",
            Self::Failed => "failed",
        }
    }
}

fn finding(check: &str, outcome: Result<String>, severity: State, remedy: &str) -> Finding {
    match outcome {
        Ok(detail) => Finding {
            check: check.into(),
            state: State::Ok,
            detail,
            remedy: String::new(),
        },
        Err(error) => Finding {
            check: check.into(),
            state: severity,
            detail: format!("{error:#}"),
            remedy: remedy.into(),
        },
    }
}

/// Prints the findings. The exit code is a failure if a check failed, but not for a warning.
pub async fn run(cli: &Cli) -> Result<ExitCode> {
    let config = cli.config()?;
    let mut findings = node_findings(cli, &config).await;
    findings.extend(config.signature_policy.as_deref().map(policy_finding));
    findings.extend(program_findings(&config).await);
    findings.extend(flavour_findings(&config)?);
    cli.show(&findings, || render(&findings))?;

    if findings
        .iter()
        .any(|finding| finding.state == State::Failed)
    {
        Ok(ExitCode::FAILURE)
    } else {
        Ok(ExitCode::SUCCESS)
    }
}

async fn node_findings(cli: &Cli, config: &Config) -> Vec<Finding> {
    let dirs = Directories::unclaimed(&config.root, &config.state);
    let pods = ask_daemon(cli).await;
    let supervisors = check_supervisors(pods.as_deref().unwrap_or_default());

    vec![
        finding(
            "daemon",
            pods.map(|pods| format!("it answers; pods: {}", pods.len())),
            State::Failed,
            "systemctl start nacelle; journalctl -u nacelle says why it stopped",
        ),
        finding(
            "kernel",
            node::check_kernel(),
            State::Failed,
            "boot Linux 5.12 or later, with overlayfs, seccomp and namespaces",
        ),
        finding(
            "cgroups",
            node::check_cgroups(),
            State::Warning,
            "boot with systemd.unified_cgroup_hierarchy=1, and without cgroup_disable",
        ),
        finding(
            "systemd",
            node::check_systemd(),
            State::Warning,
            "start dbus.service, or use --launcher direct with kubelet's cgroupfs driver",
        ),
        finding(
            "SELinux",
            node::check_selinux(config.selinux),
            State::Failed,
            &selinux_remedy(),
        ),
        finding(
            "store",
            node::check_store(&config.root),
            State::Failed,
            "put the root on ext4 or xfs with room to spare; `nacelle image gc` frees some",
        ),
        finding(
            "records",
            node::check_records(&dirs.damaged()),
            State::Warning,
            "the daemon's log says what each was; delete them once you have looked",
        ),
        finding(
            "user namespaces",
            node::check_user_namespaces(&config.root),
            State::Warning,
            "for hostUsers: false, use Linux 6.3 or later, with user.max_user_namespaces above 0",
        ),
        finding(
            "supervisors",
            supervisors,
            State::Warning,
            "they keep working; make those pods anew to get this build's fixes",
        ),
    ]
}

fn policy_finding(file: &Path) -> Finding {
    let check = "signature policy";
    match SignaturePolicy::check_file(file) {
        Ok(uncheckable) if !uncheckable.is_empty() => {
            let parts = Vec::from_iter(uncheckable).join(", ");
            let problem = anyhow!("it asks for {parts}, so those images are refused");
            finding(
                check,
                Err(problem),
                State::Warning,
                "use sigstoreSigned with a key",
            )
        }
        checked => finding(
            check,
            checked.map(|_| file.display().to_string()),
            State::Failed,
            "mend the file; until then, no image is pulled and no app is created",
        ),
    }
}

fn selinux_remedy() -> String {
    let program = std::env::current_exe().unwrap_or_default();
    let program_dir = program.parent().unwrap_or(Path::new("/usr/bin"));
    let script = program_dir.with_file_name("share/nacelle/load-selinux-policy");
    format!(
        "install container-selinux, or selinux-policy-default on Debian; \
         then run `{} {}`, and restart the daemon",
        script.display(),
        program_dir.display()
    )
}

async fn program_findings(config: &Config) -> Vec<Finding> {
    let dirs = Directories::unclaimed(&config.root, &config.state);
    let cni = Cni::new(
        config.cni_conf_dir.clone(),
        config.cni_bin_dirs.clone(),
        dirs.sockets(),
        dirs.pod_cidr_file(),
        None,
    );
    let cni = Arc::new(cni);
    let mut findings = vec![
        finding(
            "CNI plugins",
            programs::check_cli_plugins(&cni).await,
            State::Warning,
            "install the package containernetworking-plugins",
        ),
        finding(
            "CNI network",
            programs::check_network(&cni).await,
            State::Warning,
            "install the cluster's network add-on; until then, kubelet's pods need hostNetwork",
        ),
        finding(
            "iptables",
            programs::check_iptables(),
            State::Warning,
            "install the package iptables, or iptables-nft on Fedora and RHEL",
        ),
        finding(
            "tc",
            programs::check_tc(),
            State::Warning,
            "for `nacelle net`, install the package iproute2, or iproute-tc on Fedora and RHEL",
        ),
        finding(
            "AppArmor",
            programs::check_apparmor(),
            State::Warning,
            "install the package apparmor, or apparmor-parser on SUSE",
        ),
    ];
    if !rustix::process::geteuid().is_root() {
        findings.push(finding(
            "rootless",
            programs::check_rootless(),
            State::Warning,
            "a daemon without root needs the packages uidmap and slirp4netns, subordinate IDs, \
             and a kernel that lets this user create user namespaces",
        ));
    }
    findings
}

fn flavour_findings(config: &Config) -> Result<Vec<Finding>> {
    let flavours = config.flavours()?;
    let mut findings = Vec::new();
    for name in flavours.names() {
        let check = format!("flavour {name}");
        let manifest = flavours.manifest_path(&name);
        let remedy = format!("install what it lacks, or mend {}", manifest.display());
        let outcome = flavours
            .find(&name)
            .and_then(|flavour| programs::check_flavour(&flavour));
        findings.push(finding(&check, outcome, State::Warning, &remedy));
    }
    Ok(findings)
}

fn render(findings: &[Finding]) -> String {
    let mut table = Table::titled("CHECK,STATE,DETAIL");
    for finding in findings {
        table.row([&finding.check, finding.state.name(), &finding.detail]);
        if !finding.remedy.is_empty() {
            table.row([" ", " ", &format!("-> {}", finding.remedy)]);
        }
    }
    table.render()
}

async fn ask_daemon(cli: &Cli) -> Result<Vec<Pod>> {
    let mut client = cli.connect().await?;
    support::list_pods(&mut client, false).await
}

fn check_supervisors(pods: &[Pod]) -> Result<String> {
    let older: Vec<_> = pods
        .iter()
        .filter(|pod| pod.older_supervisor)
        .map(names::of_pod)
        .collect();
    ensure!(older.is_empty(), "of an older build: {}", older.join(", "));
    Ok("all are of this build".into())
}
