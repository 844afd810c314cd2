//! Running one plugin.

use std::fs::{File, TryLockError};
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use nix::sys::signal::{SIGKILL, killpg};
use nix::unistd::Pid;
use rustix::fs::{MemfdFlags, memfd_create};
use serde_json::Value;
use stage1::refuse;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::Command;
use tokio::time::{Instant, sleep, timeout};

use super::ROOTS_PATH;
use super::config::Plugin;
use crate::rootless::Rootless;
use crate::support::disk;

const MAX_OUTPUT: u64 = 1 << 20;
/// The proxy is for pulls, and the rest is between the daemon and systemd.
const WITHHELD: [&str; 5] = ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "NOTIFY_SOCKET"];

pub struct Invocation<'a> {
    pub bin_dirs: &'a [PathBuf],
    pub rootless: Option<&'a Rootless>,
    pub command: &'static str,
    pub environment: Vec<(&'static str, String)>,
    pub timeout: Duration,
}

pub fn find(bin_dirs: &[PathBuf], plugin: &Plugin) -> Result<PathBuf> {
    let name = plugin.get("type").and_then(Value::as_str).context("a CNI plugin has no type")?;
    ensure!(!name.contains('/'), "the CNI plugin type {name:?} is not a bare file name");
    bin_dirs.iter().map(|dir| dir.join(name)).find(|path| path.is_file()).with_context(|| {
        let dirs: Vec<_> = bin_dirs.iter().map(|dir| disk::to_text(dir)).collect();
        format!("the CNI plugin {name} is not in {}", dirs.join(" or "))
    })
}

impl Invocation<'_> {
    /// What the plugin printed, if anything.
    ///
    /// A plugin outlives a daemon that is killed, and its ADD must not overtake the next daemon's DEL. So the input is
    /// a locked `input_file`: the lock lasts for as long as the plugin has it open.
    pub async fn run(&self, input: &Plugin, input_file: Option<&Path>) -> Result<Option<Value>> {
        let program = find(self.bin_dirs, input)?;
        let run = async {
            let mut stdin = match input_file {
                Some(path) => self.lock(path).await?,
                None => memfd_create("cni", MemfdFlags::CLOEXEC)?.into(),
            };
            stdin.write_all(&serde_json::to_vec(input)?)?;
            stdin.rewind()?;
            self.execute(&program, stdin).await
        };
        let outcome = run.await;
        input_file.map(disk::remove_file).transpose()?;
        outcome.with_context(|| format!("CNI plugin {} {}", disk::name(&program), self.command))
    }

    async fn lock(&self, path: &Path) -> Result<File> {
        if let Ok(earlier) = File::open(path) {
            let deadline = Instant::now() + self.timeout;
            while matches!(earlier.try_lock(), Err(TryLockError::WouldBlock)) && Instant::now() < deadline {
                sleep(Duration::from_millis(20)).await;
            }
            disk::remove_file(path)?;
        }
        let file = File::create_new(path).with_context(|| format!("create {}", path.display()))?;
        file.lock()?;
        Ok(file)
    }

    async fn execute(&self, program: &Path, stdin: File) -> Result<Option<Value>> {
        let mut command = Command::new(program);
        for name in WITHHELD {
            command.env_remove(name).env_remove(name.to_lowercase());
        }
        command.env("CNI_COMMAND", self.command).env("CNI_PATH", std::env::join_paths(self.bin_dirs)?);
        command.envs(self.environment.clone()).process_group(0);
        command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = match self.rootless {
            // A user's PATH lacks the directories that iptables is in.
            Some(rootless) => rootless.in_network(|| Ok(command.env("PATH", ROOTS_PATH).spawn()?))?,
            None => command.spawn()?,
        };

        let (stdout, stderr) = (read(child.stdout.take()), read(child.stderr.take()));
        let finished = timeout(self.timeout, async {
            let (stdout, stderr) = tokio::try_join!(stdout, stderr)?;
            Ok::<_, std::io::Error>((child.wait().await?, stdout, stderr))
        });
        let Ok(finished) = finished.await else {
            // The group has the IPAM plugin too. Its leader has not been reaped, so the number is still ours.
            if let Some(group) = child.id() {
                killpg(Pid::from_raw(group.cast_signed()), SIGKILL)?;
            }
            child.wait().await?;
            refuse!(DeadlineExceeded, "no answer in {} seconds", self.timeout.as_secs());
        };
        let (status, stdout, stderr) = finished?;
        if !status.success() {
            return Err(anyhow!(complaint(&stdout, &stderr).unwrap_or_else(|| status.to_string())));
        }
        let has_result = self.command == "ADD" && !stdout.trim().is_empty();
        has_result.then(|| serde_json::from_str(&stdout)).transpose().context("read its result")
    }
}

async fn read(pipe: Option<impl AsyncRead + Unpin>) -> std::io::Result<String> {
    let mut bytes = Vec::new();
    if let Some(pipe) = pipe {
        pipe.take(MAX_OUTPUT).read_to_end(&mut bytes).await?;
    }
    Ok(String::from_utf8_lossy(&bytes).into())
}

/// The error that the specification asks for, or else whatever the plugin said last.
fn complaint(stdout: &str, stderr: &str) -> Option<String> {
    let error: Value = serde_json::from_str(stdout).unwrap_or_default();
    let parts: Vec<_> = [&error["msg"], &error["details"]].into_iter().filter_map(Value::as_str).collect();
    let last_words = || stderr.lines().chain(stdout.lines()).rfind(|line| !line.trim().is_empty()).map(String::from);
    (!parts.is_empty()).then(|| parts.join(": ")).or_else(last_words)
}
