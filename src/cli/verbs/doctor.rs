//! `nacelle doctor` checks this machine. It makes the checks itself, so it works while the daemon
//! is down.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::statfs::{NFS_SUPER_MAGIC, OVERLAYFS_SUPER_MAGIC, statfs};
use serde::Serialize;

use crate::admin::api::Pod;
use crate::cli::support::table::Table;
use crate::cli::support::{self, Cli, names, units};
use crate::daemon::{Config, Directories};
use crate::network::Cni;
use crate::support::{disk, number};

const OLDEST_KERNEL: [u32; 2] = [5, 12];

/// The result of one check.
#[derive(Serialize)]
struct Finding {
    check: String,
    /// This is `ok`, `warning` if some pods cannot run, or `failed`.
    state: &'static str,
    detail: String,
    /// What to do about it. This is empty if the state is `ok`.
    remedy: String,
}

fn finding(check: &str, outcome: Result<String>, severity: &'static str, remedy: &str) -> Finding {
    match outcome {
        Ok(detail) => Finding {
            check: check.into(),
            state: "ok",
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
    findings.extend(flavour_findings(&config)?);
    cli.show(&findings, || render(&findings))?;

    if findings.iter().any(|finding| finding.state == "failed") {
        Ok(ExitCode::FAILURE)
    } else {
        Ok(ExitCode::SUCCESS)
    }
}

async fn node_findings(cli: &Cli, config: &Config) -> Vec<Finding> {
    let dirs = Directories::unclaimed(&config.root, &config.state);
    let cni = Cni::new(
        config.cni_conf_dir.clone(),
        config.cni_bin_dirs.clone(),
        dirs.sockets(),
        dirs.pod_cidr_file(),
        None,
    );
    let pods = ask_daemon(cli).await;
    let supervisors = check_supervisors(pods.as_deref().unwrap_or_default());

    vec![
        finding(
            "daemon",
            pods.map(|pods| format!("it answers; pods: {}", pods.len())),
            "failed",
            "systemctl start nacelle; journalctl -u nacelle says why it stopped",
        ),
        finding(
            "kernel",
            check_kernel(),
            "failed",
            "boot Linux 5.12 or later, with overlayfs, seccomp and namespaces",
        ),
        finding(
            "cgroups",
            check_cgroups(),
            "warning",
            "boot with systemd.unified_cgroup_hierarchy=1, and without cgroup_disable",
        ),
        finding(
            "systemd",
            check_systemd(),
            "warning",
            "start dbus.service, or use --launcher direct with kubelet's cgroupfs driver",
        ),
        finding(
            "CNI plugins",
            cni.check_for_cli()
                .map(|()| "bridge and portmap are there".into()),
            "warning",
            "install containernetworking-plugins",
        ),
        finding(
            "CNI network",
            cni.check().await.map(|()| "ready".into()),
            "warning",
            "install the cluster's network add-on; until then, kubelet's pods need hostNetwork",
        ),
        finding(
            "store",
            check_store(&config.root),
            "failed",
            "put the root on ext4 or xfs with room to spare; `nacelle image gc` frees some",
        ),
        finding(
            "records",
            check_records(&dirs.damaged()),
            "warning",
            "the daemon's log says what each was; delete them once you have looked",
        ),
        finding(
            "user namespaces",
            check_user_namespaces(&config.root),
            "warning",
            "for hostUsers: false, use Linux 6.3 or later, with user.max_user_namespaces above 0",
        ),
        finding(
            "supervisors",
            supervisors,
            "warning",
            "they keep working; make those pods anew to get this build's fixes",
        ),
    ]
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
            .and_then(|flavour| flavour.check())
            .map(|()| "can run".into());
        findings.push(finding(&check, outcome, "warning", &remedy));
    }
    Ok(findings)
}

fn render(findings: &[Finding]) -> String {
    let mut table = Table::titled("CHECK,STATE,DETAIL");
    for finding in findings {
        table.row([&finding.check, finding.state, &finding.detail]);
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

fn check_kernel() -> Result<String> {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    ensure!(
        number::version(&release)[..] >= OLDEST_KERNEL[..],
        "Linux {release} is too old"
    );

    let modules = format!("/lib/modules/{release}/modules.dep");
    let has_overlayfs =
        file_contains("/proc/filesystems", "overlay") || file_contains(&modules, "/overlay.ko");
    ensure!(has_overlayfs, "it has no overlayfs");
    ensure!(
        file_contains("/proc/self/status", "Seccomp_filters"),
        "it has no seccomp filters"
    );

    for kind in ["cgroup", "ipc", "net", "pid", "uts"] {
        let namespace = Path::new("/proc/self/ns").join(kind);
        ensure!(namespace.exists(), "it has no {kind} namespaces");
    }
    Ok(format!("Linux {release}"))
}

fn file_contains(path: &str, word: &str) -> bool {
    std::fs::read_to_string(path).is_ok_and(|text| text.contains(word))
}

fn check_cgroups() -> Result<String> {
    let hierarchies = linux::cgroup::mounted_hierarchies()?;
    ensure!(
        hierarchies.iter().all(|hierarchy| hierarchy.v2),
        "they are v1, which works here, but which kubelet 1.35 and later refuses by default"
    );

    let path = format!("{}/cgroup.controllers", hierarchies[0].mount_point);
    let controllers = std::fs::read_to_string(path)?;
    for name in ["cpu", "cpuset", "memory", "pids"] {
        let is_present = controllers.split_whitespace().any(|word| word == name);
        ensure!(is_present, "the {name} controller is missing");
    }
    Ok(format!("v2, with {}", controllers.trim()))
}

fn check_systemd() -> Result<String> {
    if !Path::new("/run/systemd/system").is_dir() {
        return Ok("it is not running, so the daemon starts supervisors itself".into());
    }
    std::os::unix::net::UnixStream::connect("/run/dbus/system_bus_socket")
        .context("reach the system bus")?;
    Ok("it is running, and each pod is a unit".into())
}

fn check_store(root: &Path) -> Result<String> {
    let dir = nearest_existing(root);
    let filesystem = statfs(dir).with_context(|| format!("look at {}", dir.display()))?;
    let is_unfit = [OVERLAYFS_SUPER_MAGIC, NFS_SUPER_MAGIC].contains(&filesystem.filesystem_type());
    ensure!(
        !is_unfit,
        "{} is on overlayfs or NFS, which cannot hold writable layers",
        root.display()
    );

    let space = rustix::fs::statvfs(dir)?;
    let free = space.f_bavail * space.f_frsize;
    let has_inodes = space.f_files == 0 || space.f_favail > 1000;
    ensure!(free >= 64 << 20 && has_inodes, "{} is full", root.display());
    Ok(format!(
        "{}, with {} free",
        root.display(),
        units::bytes(free)
    ))
}

fn check_records(damaged_dir: &Path) -> Result<String> {
    match disk::list(damaged_dir)?.len() {
        0 => Ok("none is damaged".into()),
        count => bail!(
            "{count} damaged ones have been set aside in {}",
            damaged_dir.display()
        ),
    }
}

fn check_user_namespaces(root: &Path) -> Result<String> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "a rootless daemon cannot give pods their own"
    );
    crate::pod::probe_user_namespaces(nearest_existing(root))?;
    Ok("pods can have them".into())
}

/// Returns `path` if it exists, and otherwise the nearest directory above it that does.
fn nearest_existing(path: &Path) -> &Path {
    path.ancestors().find(|dir| dir.exists()).unwrap_or(path)
}
