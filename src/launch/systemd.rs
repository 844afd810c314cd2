//! Runs each pod as a transient systemd service, which is created over D-Bus.

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cgroups_rs::systemd::utils::expand_slice;
use protocol::bail_with_code;
use serde::Serialize;
use tokio::net::UnixStream;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use zbus::Connection;
use zbus::connection::Builder;
use zbus::zvariant::{DynamicType, Fd, Value};

use super::Job;
use crate::rootless::Rootless;
use crate::support::text;

const ROOT_SLICE: &str = "-.slice";
const DEFAULT_SLICE: &str = "nacelle.slice";
/// The unit's stop timeout. It is longer than any grace period that an app gets at shutdown.
const STOP_TIMEOUT_MICROS: u64 = 90_000_000;
const CALL_TIMEOUT: Duration = Duration::from_secs(60);
/// How many calls may be pending. The bus limits a client's pending calls, and its descriptors in
/// flight.
const CALLS_AT_ONCE: usize = 16;
const NO_SUCH_UNIT: &str = "org.freedesktop.systemd1.NoSuchUnit";
const UNIT_EXISTS: &str = "org.freedesktop.systemd1.UnitExists";
/// A dash would put this slice inside another, and it must compete with kubelet's directly.
const PULLS_SLICE: &str = "nacelle_pulls.slice";
/// The slice's weight for processors and disks. systemd's default is 100.
const PULLS_WEIGHT: u64 = 20;

/// A client of systemd. It connects on its first call.
pub struct Systemd {
    bus: Mutex<Option<Connection>>,
    calls: Semaphore,
    /// If this is set, the client talks to the user's own manager.
    rootless: Option<Arc<Rootless>>,
}

/// Returns true if the machine was booted with systemd.
pub fn is_running() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

/// Returns the name of the service that has this cgroup.
pub fn unit_of(cgroup: &str) -> &str {
    cgroup.rsplit('/').next().unwrap_or(cgroup)
}

/// Returns the path of the cgroup that systemd gives the service `name` in the slice `parent`.
///
/// Only the last component of `parent` matters, because a slice's name lists its ancestors:
/// `a-b.slice` is in `a.slice`.
pub fn cgroup_for(name: &str, parent: &str) -> Result<String> {
    let slice = if parent.is_empty() {
        DEFAULT_SLICE
    } else {
        parent
            .rsplit('/')
            .find(|part| !part.is_empty())
            .unwrap_or(ROOT_SLICE)
    };
    if slice == ROOT_SLICE {
        return Ok(format!("/{name}.service"));
    }

    let has_valid_name = slice.split('-').all(is_slice_word);
    match expand_slice(slice) {
        Ok(path) if has_valid_name => Ok(format!("/{path}/{name}.service")),
        _ => bail_with_code!(
            InvalidArgument,
            "the cgroup parent {parent} is not a systemd slice; \
             use kubelet's systemd cgroup driver, or --launcher direct"
        ),
    }
}

/// Returns true if `word` may stand between the dashes of a slice's name.
fn is_slice_word(word: &str) -> bool {
    !word.is_empty()
        && word
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b":_.\\".contains(&byte))
}

impl Systemd {
    /// Returns a client of the system's manager, or of the user's if `rootless` is set.
    pub fn new(rootless: Option<Arc<Rootless>>) -> Self {
        Self {
            bus: Mutex::default(),
            calls: Semaphore::new(CALLS_AT_ONCE),
            rootless,
        }
    }

    /// Creates the pod's unit, and returns once its start is queued. Nothing in a pod's
    /// configuration can add to or change the unit's properties.
    pub async fn start(&self, argv: &[String], job: Job<'_>) -> Result<()> {
        let unit = unit_of(job.cgroup);
        let slice = job
            .cgroup
            .rsplit('/')
            .nth(1)
            .filter(|slice| !slice.is_empty())
            .unwrap_or(ROOT_SLICE);
        // Escape `$`, which systemd would expand. ExecStartEx could turn expansion off, but systemd
        // 252 writes it to a file that it cannot read after a reload.
        let escaped: Vec<_> = argv.iter().map(|word| word.replace('$', "$$")).collect();

        let properties: [(&str, Value<'_>); 20] = [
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
            // `systemctl isolate` would otherwise stop every pod. Other runtimes use scopes, which
            // ignore it by default.
            ("IgnoreOnIsolate", true.into()),
            ("CollectMode", "inactive-or-failed".into()),
            // By default a service requires sysinit.target, and systemd would go through all the
            // units of that for each pod. The other default dependencies follow.
            ("DefaultDependencies", false.into()),
            ("Conflicts", vec!["shutdown.target"].into()),
            ("Before", vec!["shutdown.target"].into()),
            // Units stop in reverse order, so apps keep the network and remote filesystems while
            // they shut down.
            (
                "After",
                vec!["basic.target", "network.target", "remote-fs.target"].into(),
            ),
        ];
        let is_new = self.start_unit(unit, &properties).await?;
        ensure!(is_new, "the unit {unit} exists already");
        Ok(())
    }

    /// Keeps a process in a scope of its own in the slice for pulls, until `ended` is cancelled.
    pub async fn keep_in_pulls_slice(&self, pid: u32, ended: CancellationToken) -> Result<()> {
        let slice = [
            ("Description", "nacelle's image pulls".into()),
            ("CPUWeight", PULLS_WEIGHT.into()),
            ("IOWeight", PULLS_WEIGHT.into()),
        ];
        self.start_unit(PULLS_SLICE, &slice).await?;

        let scope = [
            ("Description", "nacelle unpacks a layer".into()),
            ("Slice", PULLS_SLICE.into()),
            ("PIDs", vec![pid].into()),
            ("CollectMode", "inactive-or-failed".into()),
        ];
        let unit = format!("nacelle-unpack-{pid}.scope");
        self.start_unit(&unit, &scope).await?;

        // systemd never ends a scope whose process had died before it could be moved there.
        ended.cancelled().await;
        self.stop(&unit).await
    }

    /// Stops the default slice and the one for pulls, with all that is in them.
    pub async fn stop_own_slices(&self) -> Result<()> {
        self.stop(DEFAULT_SLICE).await?;
        self.stop(PULLS_SLICE).await
    }

    /// Creates a transient unit and queues its start. Returns false if it exists already.
    async fn start_unit(&self, unit: &str, properties: &[(&str, Value<'_>)]) -> Result<bool> {
        let auxiliary: &[(&str, &[(&str, Value<'_>)])] = &[];
        let arguments = (unit, "fail", properties, auxiliary);
        self.call("StartTransientUnit", &arguments, UNIT_EXISTS)
            .await
            .with_context(|| format!("start the unit {unit}"))
    }

    /// Stops a unit, and returns once systemd has forgotten it.
    pub async fn stop(&self, unit: &str) -> Result<()> {
        timeout(CALL_TIMEOUT, self.stop_until_gone(unit))
            .await
            .context("it does not stop")
            .flatten()
            .with_context(|| format!("stop the unit {unit}"))
    }

    /// Polls, because the unit is usually gone already, and subscribing to signals would have
    /// systemd report every change of every unit.
    async fn stop_until_gone(&self, unit: &str) -> Result<()> {
        let mut pause = Duration::from_millis(1);
        while self.call("GetUnit", &(unit,), NO_SUCH_UNIT).await?
            && self
                .call("StopUnit", &(unit, "replace"), NO_SUCH_UNIT)
                .await?
        {
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(500));
        }
        Ok(())
    }

    /// Calls a method of systemd's manager. Returns false if it answers with the error `expected`.
    async fn call(
        &self,
        method: &str,
        arguments: &(impl Serialize + DynamicType),
        expected: &str,
    ) -> Result<bool> {
        let _permit = self.calls.acquire().await?;
        match timeout(CALL_TIMEOUT, self.call_with_retry(method, arguments)).await {
            Ok(Ok(_)) => Ok(true),
            Ok(Err(zbus::Error::MethodError(name, ..))) if name == expected => Ok(false),
            Ok(Err(error)) => bail_with_code!(Unknown, "call systemd: {error}"),
            Err(_) => bail_with_code!(
                DeadlineExceeded,
                "systemd gave no answer in {} seconds",
                CALL_TIMEOUT.as_secs()
            ),
        }
    }

    /// Tries once more on a new connection if the error is not systemd's own answer, since the
    /// bus may have been restarted.
    async fn call_with_retry(
        &self,
        method: &str,
        arguments: &(impl Serialize + DynamicType),
    ) -> zbus::Result<zbus::Message> {
        match self.call_once(method, arguments).await {
            Err(error) if !matches!(error, zbus::Error::MethodError(..)) => {
                *self.bus.lock().await = None;
                self.call_once(method, arguments).await
            }
            answered => answered,
        }
    }

    async fn call_once(
        &self,
        method: &str,
        arguments: &(impl Serialize + DynamicType),
    ) -> zbus::Result<zbus::Message> {
        let bus = self.connect().await?;
        bus.call_method(
            Some("org.freedesktop.systemd1"),
            "/org/freedesktop/systemd1",
            Some("org.freedesktop.systemd1.Manager"),
            method,
            arguments,
        )
        .await
    }

    /// Returns the connection to the bus, and makes it first if there is none.
    async fn connect(&self) -> zbus::Result<Connection> {
        let mut bus = self.bus.lock().await;
        if let Some(connection) = &*bus {
            return Ok(connection.clone());
        }

        let builder = match &self.rootless {
            Some(rootless) => {
                let socket = UnixStream::connect(&rootless.delegation.bus).await?;
                // The bus knows the daemon by its ID outside the user namespace.
                Builder::unix_stream(socket).user_id(rootless.uid)
            }
            None => Builder::system()?,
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
                format!("{path}/x.service")
            );
        }
        assert_eq!(cgroup_for("x", "").unwrap(), "/nacelle.slice/x.service");
        assert_eq!(cgroup_for("x", "/").unwrap(), "/x.service");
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
