//! Each pod as a transient service, made over D-Bus.

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use protocol::bail_with_code;
use serde::Serialize;
use tokio::net::UnixStream;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::{sleep, timeout};
use zbus::Connection;
use zbus::connection::Builder;
use zbus::zvariant::{DynamicType, Fd, Value};

use super::Job;
use crate::rootless::Rootless;
use crate::support::text;

const DEFAULT_SLICE: &str = "nacelle.slice";
/// Longer than the longest grace period that an app is given at shutdown.
const STOP_TIMEOUT_MICROS: u64 = 90_000_000;
const CALL_TIMEOUT: Duration = Duration::from_secs(60);
/// The bus limits a client's pending calls, and descriptors in flight.
const CALLS_AT_ONCE: usize = 16;
const NO_SUCH_UNIT: &str = "org.freedesktop.systemd1.NoSuchUnit";

pub struct Systemd {
    bus: Mutex<Option<Connection>>,
    calls: Semaphore,
    /// With it, this is the user's own manager.
    rootless: Option<Arc<Rootless>>,
}

pub fn is_running() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

pub fn unit_name(pod_id: &str) -> String {
    format!("nacelle-{pod_id}.service")
}

/// A slice's name spells its ancestry: `a-b.slice` is in `a.slice`.
pub fn cgroup_for(pod_id: &str, parent: &str) -> Result<String> {
    let slice = if parent.is_empty() {
        DEFAULT_SLICE
    } else {
        parent
            .rsplit('/')
            .find(|part| !part.is_empty())
            .unwrap_or("-.slice")
    };
    let is_word = |word: &str| {
        !word.is_empty()
            && word
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b":_.\\".contains(&byte))
    };
    let Some(name) = slice
        .strip_suffix(".slice")
        .filter(|name| *name == "-" || name.split('-').all(is_word))
    else {
        bail_with_code!(
            InvalidArgument,
            "the cgroup parent {parent} is not a systemd slice; use kubelet's systemd cgroup driver, or --launcher direct"
        );
    };
    let ends = name
        .match_indices('-')
        .map(|(end, _)| end)
        .chain([name.len()])
        .filter(|_| name != "-");
    let ancestry: String = ends.map(|end| format!("/{}.slice", &name[..end])).collect();
    Ok(format!("{ancestry}/{}", unit_name(pod_id)))
}

impl Systemd {
    pub fn new(rootless: Option<Arc<Rootless>>) -> Self {
        Self {
            bus: Mutex::default(),
            calls: Semaphore::new(CALLS_AT_ONCE),
            rootless,
        }
    }

    /// Returns once the job is queued. Nothing that a pod says can add to or change these properties.
    pub async fn start(&self, argv: &[String], job: Job<'_>) -> Result<()> {
        let unit = unit_name(job.pod_id);
        let slice = job
            .cgroup
            .rsplit('/')
            .nth(1)
            .filter(|slice| !slice.is_empty())
            .unwrap_or("-.slice");
        // ExecStartEx could turn expansion off, but systemd 252 writes it to a file that it cannot read after a reload.
        let escaped: Vec<_> = argv.iter().map(|word| word.replace('$', "$$")).collect();
        let properties: [(&str, Value<'_>); 16] = [
            ("Description", text::printable(&job.description).into()),
            ("Slice", slice.into()),
            ("ExecStart", vec![(argv[0].clone(), escaped, false)].into()),
            (
                "StandardInputFileDescriptor",
                Fd::from(job.listener.as_fd()).into(),
            ),
            ("StandardOutput", "null".into()),
            ("StandardError", "journal".into()),
            ("Type", "exec".into()),
            ("Restart", "no".into()),
            ("Delegate", true.into()),
            // SIGTERM goes to the supervisor alone, which stops each app in its own way.
            ("KillMode", "mixed".into()),
            ("TimeoutStopUSec", STOP_TIMEOUT_MICROS.into()),
            ("OOMPolicy", "continue".into()),
            ("TasksMax", u64::MAX.into()),
            ("LimitNOFILE", (1_u64 << 20).into()),
            ("CollectMode", "inactive-or-failed".into()),
            // Units stop in the reverse order, so apps still have both while they shut down.
            ("After", vec!["network.target", "remote-fs.target"].into()),
        ];
        let auxiliary: &[(&str, &[(&str, Value<'_>)])] = &[];
        let started = self
            .call(
                "StartTransientUnit",
                &(&unit, "fail", &properties[..], auxiliary),
            )
            .await;
        started
            .map(drop)
            .with_context(|| format!("start the unit {unit}"))
    }

    /// Returns once systemd has forgotten the unit.
    pub async fn stop(&self, pod_id: &str) -> Result<()> {
        let unit = unit_name(pod_id);
        // Mostly it is gone already. Subscribing to signals would have systemd tell us of every unit's every change.
        let gone = async {
            let mut pause = Duration::from_millis(1);
            while self.call("GetUnit", &(&unit,)).await?
                && self.call("StopUnit", &(&unit, "replace")).await?
            {
                sleep(pause).await;
                pause = (pause * 2).min(Duration::from_millis(500));
            }
            Ok::<_, anyhow::Error>(())
        };
        timeout(CALL_TIMEOUT, gone)
            .await
            .context("it does not stop")
            .flatten()
            .with_context(|| format!("stop the unit {unit}"))
    }

    /// False if there is no such unit.
    async fn call(&self, method: &str, arguments: &(impl Serialize + DynamicType)) -> Result<bool> {
        let _turn = self.calls.acquire().await?;
        let attempt = || async {
            let bus = self.connect().await?;
            let (service, manager) = (
                "org.freedesktop.systemd1",
                "org.freedesktop.systemd1.Manager",
            );
            bus.call_method(
                Some(service),
                "/org/freedesktop/systemd1",
                Some(manager),
                method,
                arguments,
            )
            .await
        };
        let with_retry = async {
            match attempt().await {
                Err(error) if !matches!(error, zbus::Error::MethodError(..)) => {
                    // The bus may have been restarted.
                    *self.bus.lock().await = None;
                    attempt().await
                }
                answered => answered,
            }
        };
        match timeout(CALL_TIMEOUT, with_retry).await {
            Ok(Ok(_)) => Ok(true),
            Ok(Err(zbus::Error::MethodError(name, ..))) if name == NO_SUCH_UNIT => Ok(false),
            Ok(Err(error)) => bail_with_code!(Unknown, "call systemd: {error}"),
            Err(_) => bail_with_code!(
                DeadlineExceeded,
                "systemd gave no answer in {} seconds",
                CALL_TIMEOUT.as_secs()
            ),
        }
    }

    async fn connect(&self) -> zbus::Result<Connection> {
        let mut bus = self.bus.lock().await;
        let builder = match (&*bus, &self.rootless) {
            (Some(connection), _) => return Ok(connection.clone()),
            // The bus knows us by our ID outside the user namespace.
            (None, Some(it)) => {
                Builder::unix_stream(UnixStream::connect(&it.delegation.bus).await?).user_id(it.uid)
            }
            (None, None) => Builder::system()?,
        };
        Ok(bus.insert(builder.build().await?).clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slice_decides_the_cgroup() {
        let path = "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1_2.slice";
        for parent in [path, "kubepods-burstable-pod1_2.slice"] {
            assert_eq!(
                cgroup_for("x", parent).unwrap(),
                format!("{path}/nacelle-x.service")
            );
        }
        assert_eq!(
            cgroup_for("x", "").unwrap(),
            "/nacelle.slice/nacelle-x.service"
        );
        assert_eq!(cgroup_for("x", "/").unwrap(), "/nacelle-x.service");
        for bad in [
            "/kubepods/burstable/pod1",
            "a--b.slice",
            "a b.slice",
            ".slice",
        ] {
            assert!(cgroup_for("x", bad).is_err(), "{bad}");
        }
    }
}
