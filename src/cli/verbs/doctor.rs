//! `nacelle doctor`. It looks for itself, so it works while the daemon does not.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use crate::cli::support::table::Table;
use crate::cli::support::{self, Shell, names, units};
use crate::daemon::{Config, Directories};
use crate::network::Cni;
use crate::support::{disk, number};

const OLDEST_KERNEL: [u32; 2] = [5, 12];

#[derive(Serialize)]
struct Finding {
    check: String,
    /// `ok`, `warning` if some pods cannot run, or `failed`.
    state: &'static str,
    detail: String,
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

pub async fn run(shell: &Shell) -> Result<ExitCode> {
    let config = shell.config()?;
    let dirs = Directories::unclaimed(&config.root, &config.state);
    let cni = Cni::new(
        config.cni_conf_dir.clone(),
        config.cni_bin_dirs.clone(),
        dirs.sockets(),
        dirs.pod_cidr_file(),
        None,
    );
    let pods = async { support::list(&mut shell.connect().await?, false).await }.await;
    let older: Vec<_> = pods
        .iter()
        .flatten()
        .filter(|pod| pod.older_supervisor)
        .map(names::of_pod)
        .collect();
    let supervisors = if older.is_empty() {
        Ok("all are of this build".into())
    } else {
        Err(anyhow::anyhow!("of an older build: {}", older.join(", ")))
    };
    let mut findings = vec![
        finding(
            "daemon",
            pods.map(|pods| format!("it answers; pods: {}", pods.len())),
            "failed",
            "systemctl start nacelle; journalctl -u nacelle says why it stopped",
        ),
        finding(
            "kernel",
            kernel(),
            "failed",
            "boot Linux 5.12 or later, with overlayfs, seccomp and namespaces",
        ),
        finding(
            "cgroups",
            cgroups(),
            "warning",
            "boot with systemd.unified_cgroup_hierarchy=1, and without cgroup_disable",
        ),
        finding(
            "systemd",
            systemd(),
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
            store(&config),
            "failed",
            "put the root on ext4 or xfs with room to spare; `nacelle image gc` frees some",
        ),
        finding(
            "records",
            damaged(&dirs.damaged()),
            "warning",
            "the daemon's log says what each was; delete them once you have looked",
        ),
        finding(
            "user namespaces",
            user_namespaces(&config),
            "warning",
            "for hostUsers: false, use Linux 6.3 or later, with user.max_user_namespaces above 0",
        ),
        finding(
            "supervisors",
            supervisors,
            "warning",
            "they keep working; make those pods anew to get this build's fixes",
        ),
    ];
    let flavours = config.flavours()?;
    for name in flavours.names() {
        let remedy = format!(
            "install what it lacks, or mend {}",
            flavours.manifest_path(&name).display()
        );
        findings.push(finding(
            &format!("flavour {name}"),
            flavours
                .find(&name)
                .and_then(|it| it.check())
                .map(|()| "can run".into()),
            "warning",
            &remedy,
        ));
    }
    shell.show(&findings, || {
        let mut table = Table::titled("CHECK,STATE,DETAIL");
        for Finding {
            check,
            state,
            detail,
            remedy,
        } in &findings
        {
            table.row([check, *state, detail]);
            (!remedy.is_empty()).then(|| table.row([" ", " ", &format!("-> {remedy}")]));
        }
        table.render()
    })?;
    Ok(if findings.iter().any(|it| it.state == "failed") {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}

fn kernel() -> Result<String> {
    let release = rustix::system::uname()
        .release()
        .to_string_lossy()
        .into_owned();
    ensure!(
        number::version(&release)[..] >= OLDEST_KERNEL[..],
        "Linux {release} is too old"
    );
    let mentions = |path: &str, word: &str| {
        std::fs::read_to_string(path).is_ok_and(|text| text.contains(word))
    };
    ensure!(
        mentions("/proc/filesystems", "overlay")
            || mentions(
                &format!("/lib/modules/{release}/modules.dep"),
                "/overlay.ko"
            ),
        "it has no overlayfs"
    );
    ensure!(
        mentions("/proc/self/status", "Seccomp_filters"),
        "it has no seccomp filters"
    );
    match ["cgroup", "ipc", "net", "pid", "uts"]
        .into_iter()
        .find(|kind| !Path::new("/proc/self/ns").join(kind).exists())
    {
        Some(kind) => bail!("it has no {kind} namespaces"),
        None => Ok(format!("Linux {release}")),
    }
}

fn cgroups() -> Result<String> {
    let hierarchies = linux::cgroup::mounted_hierarchies()?;
    ensure!(
        hierarchies.iter().all(|it| it.v2),
        "they are v1, which works here, but which kubelet 1.35 and later refuses by default"
    );
    let controllers =
        std::fs::read_to_string(format!("{}/cgroup.controllers", hierarchies[0].mount_point))?;
    match ["cpu", "cpuset", "memory", "pids"]
        .into_iter()
        .find(|name| !controllers.split_whitespace().any(|it| it == *name))
    {
        Some(name) => bail!("the {name} controller is missing"),
        None => Ok(format!("v2, with {}", controllers.trim())),
    }
}

fn systemd() -> Result<String> {
    if !Path::new("/run/systemd/system").is_dir() {
        return Ok("it is not running, so the daemon starts supervisors itself".into());
    }
    std::os::unix::net::UnixStream::connect("/run/dbus/system_bus_socket")
        .context("reach the system bus")?;
    Ok("it is running, and each pod is a unit".into())
}

fn store(config: &Config) -> Result<String> {
    let dir = config
        .root
        .ancestors()
        .find(|dir| dir.exists())
        .unwrap_or(&config.root);
    let found =
        nix::sys::statfs::statfs(dir).with_context(|| format!("look at {}", dir.display()))?;
    let is_unfit = [
        nix::sys::statfs::OVERLAYFS_SUPER_MAGIC,
        nix::sys::statfs::NFS_SUPER_MAGIC,
    ]
    .contains(&found.filesystem_type());
    ensure!(
        !is_unfit,
        "{} is on overlayfs or NFS, which cannot hold writable layers",
        config.root.display()
    );
    let space = rustix::fs::statvfs(dir)?;
    let free = space.f_bavail * space.f_frsize;
    ensure!(
        free >= 64 << 20 && (space.f_files == 0 || space.f_favail > 1000),
        "{} is full",
        config.root.display()
    );
    Ok(format!(
        "{}, with {} free",
        config.root.display(),
        units::bytes(free)
    ))
}

fn damaged(dir: &Path) -> Result<String> {
    match disk::list(dir)?.len() {
        0 => Ok("none is damaged".into()),
        count => bail!(
            "{count} damaged ones have been set aside in {}",
            dir.display()
        ),
    }
}

fn user_namespaces(config: &Config) -> Result<String> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "a rootless daemon cannot give pods their own"
    );
    crate::pod::probe_user_namespaces(
        config
            .root
            .ancestors()
            .find(|dir| dir.exists())
            .unwrap_or(&config.root),
    )
    .map(|()| "pods can have them".into())
}
