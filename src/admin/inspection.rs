//! Carries out the admin API's calls that look into pods: their disk use, their files, and an app
//! for debugging.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use protocol::bail_with_code;
use tokio_util::sync::CancellationToken;

use super::{api, requests};
use crate::flavour::Feature;
use crate::length_limits;
use crate::pod::{App, DiskUse};
use crate::request::Scope;
use crate::services::Services;
use crate::support::thread::outside_pool;
use crate::support::{blocking, id};

/// What an app for debugging gets besides the usual: to read the target's files through `/proc`, to
/// trace it, and to capture its packets.
const DEBUG_CAPABILITIES: [&str; 3] = ["SYS_PTRACE", "SYS_CHROOT", "NET_RAW"];

const TIME_TO_START: Duration = Duration::from_secs(60);

/// Measures one pod. A volume's filesystem may hang.
pub async fn measure_pod(services: Arc<Services>, asked: api::Id) -> Result<api::PodDisk> {
    let pod = services.index.pod(&asked.id)?;
    let measure = move || {
        pod.measure_disk_use()
            .with_context(|| format!("measure {pod}"))
    };
    let DiskUse {
        writable_layers,
        image_volumes,
        empty_dirs,
        logs,
        deleted_files,
        records,
    } = outside_pool(measure).await?;
    Ok(api::PodDisk {
        writable_layers,
        image_volumes,
        empty_dirs,
        logs,
        deleted_files,
        records,
    })
}

/// Copies files out of an app or into it.
pub async fn copy(
    services: Arc<Services>,
    asked: api::CopyRequest,
    cancel: CancellationToken,
) -> Result<api::Copied> {
    let app = services.index.app(&asked.app_id)?;
    length_limits::check_path("the app's path", &asked.app_path)?;
    length_limits::check_path("the host's path", &asked.host_path)?;
    if !asked.host_path.starts_with('/') {
        bail_with_code!(
            InvalidArgument,
            "the path {:?} is not absolute",
            asked.host_path
        );
    }

    let copied = outside_pool(move || {
        let (app_path, host_path) = (Path::new(&asked.app_path), Path::new(&asked.host_path));
        if asked.to_app {
            services
                .apps
                .copy_to_app(&app, host_path, app_path, &cancel)
        } else {
            services
                .apps
                .copy_from_app(&app, app_path, host_path, &cancel)
        }
    })
    .await?;
    Ok(api::Copied {
        files: copied.files,
        bytes: copied.bytes,
        skipped: copied.skipped,
    })
}

/// Creates an app that shares the target's processes, and has no log.
pub async fn add_debugger(
    services: Arc<Services>,
    asked: api::NewDebugger,
) -> Result<api::Debugger> {
    let target = services.index.app(&asked.target_id)?;
    target
        .expect_running()
        .with_context(|| format!("debug {target}"))?;
    let pod = target.pod.clone();
    let target_root = {
        let target = target.clone();
        format!(
            "/proc/{}/root",
            blocking(move || pid_as_seen_inside(&target)).await?
        )
    };

    let app = api::NewApp {
        name: format!("debug-{}", &id::random()?[..5]),
        image: asked.image,
        command: asked.command,
        env: vec![format!("TARGET={target_root}")],
        user: "0:0".into(),
        stdin: true,
        stdin_once: true,
        terminal: asked.terminal,
        privileged: asked.privileged,
        add_capabilities: DEBUG_CAPABILITIES.map(String::from).into(),
        ..api::NewApp::default()
    };
    let mut config = requests::app(app, &pod.config)?;
    config.log_path.clear();
    config.pod_is_privileged = asked.privileged;
    config.security.pid = match &target.config.security.pid {
        Scope::App => Scope::Target(target.id.clone()),
        shared => shared.clone(),
    };
    let debugger = services.apps.create(pod, config).await?;
    let id = debugger.id.clone();
    tokio::spawn(remove_unless_started(services, id.clone()));
    Ok(api::Debugger { id, target_root })
}

/// A session removes the debugger that it has started, but the caller may never open one.
async fn remove_unless_started(services: Arc<Services>, id: String) {
    tokio::time::sleep(TIME_TO_START).await;
    if let Ok(debugger) = services.index.app(&id)
        && debugger.status().started_at == 0
    {
        remove_debugger(services, debugger).await;
    }
}

/// Removes the debuggers whose sessions ended with the last daemon. They are the command line's only
/// apps without a log.
pub fn remove_old_debuggers(services: &Arc<Services>) {
    for app in services.index.apps() {
        if app.config.by_cli && app.config.log_path.is_empty() {
            tokio::spawn(remove_debugger(services.clone(), app));
        }
    }
}

async fn remove_debugger(services: Arc<Services>, debugger: Arc<App>) {
    if let Err(error) = services.apps.remove(&debugger).await {
        tracing::warn!("{error:#}");
    }
}

/// Returns the number that an app's first process has in its own PID namespace.
fn pid_as_seen_inside(app: &App) -> Result<String> {
    if app.config.security.pid == Scope::App {
        return Ok("1".into());
    }
    if !app.pod.flavour.has(Feature::HostKernel) {
        return Ok("PID".into());
    }
    let path = format!("/proc/{}/status", app.status().pid);
    let status = std::fs::read(&path).with_context(|| format!("read {path}"))?;
    let status = String::from_utf8_lossy(&status);
    let pids = status.lines().find_map(|line| line.strip_prefix("NSpid:"));
    let innermost = pids.and_then(|pids| pids.split_whitespace().last());
    Ok(innermost
        .with_context(|| format!("{path} has no NSpid"))?
        .into())
}
