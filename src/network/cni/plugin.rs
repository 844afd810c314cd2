//! Running one plugin.

use std::fmt;
use std::fs::{File, TryLockError};
use std::io::{ErrorKind, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{SIGKILL, killpg};
use nix::unistd::Pid;
use protocol::bail_with_code;
use rustix::fs::{MemfdFlags, memfd_create};
use serde::Deserialize;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep, timeout};

use super::ROOTS_PATH;
use super::config::Plugin;
use crate::rootless::Rootless;
use crate::support::{disk, go, text};

/// Of each stream. The rest is read and dropped.
const MAX_OUTPUT: u64 = 1 << 20;
/// The daemon's proxy is meant for pulls. A plugin that used it might no longer reach the API server.
const PROXY_VARIABLES: [&str; 4] = ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"];
/// How long an installer may take to finish writing a plugin's program.
const BUSY_PATIENCE: Duration = Duration::from_secs(6);

/// One command, for any of a list's plugins. What is about a pod is empty for STATUS.
pub struct Invocation<'a> {
    pub bin_dirs: &'a [PathBuf],
    pub rootless: Option<&'a Rootless>,
    pub uses_proxy: bool,
    pub command: &'static str,
    pub pod_id: String,
    pub namespace: String,
    pub interface: &'static str,
    pub args: String,
    pub timeout: Duration,
}

/// The error of a plugin that ran and failed.
#[derive(Debug)]
pub struct Complaint {
    summary: String,
    /// Its standard output, or its standard error if that is all there is.
    whole: String,
}

pub fn find(bin_dirs: &[PathBuf], plugin: &Plugin) -> Result<PathBuf> {
    let name = plugin.program();
    ensure!(
        !name.contains('/'),
        "the CNI plugin type {name:?} is not a bare file name"
    );
    bin_dirs
        .iter()
        .map(|dir| dir.join(&name))
        .find(|path| path.is_file())
        .with_context(|| {
            let dirs: Vec<_> = bin_dirs.iter().map(|dir| disk::to_text(dir)).collect();
            format!("the CNI plugin {name} is not in {}", dirs.join(" or "))
        })
}

impl Invocation<'_> {
    /// Returns what the plugin printed.
    ///
    /// A plugin outlives a daemon that is killed, and its ADD must not overtake the next daemon's DEL. So the input is
    /// a locked `input_file`: the lock lasts for as long as the plugin has it open.
    pub async fn run(&self, input: &Plugin, input_file: Option<&Path>) -> Result<Vec<u8>> {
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
            while matches!(earlier.try_lock(), Err(TryLockError::WouldBlock))
                && Instant::now() < deadline
            {
                sleep(Duration::from_millis(20)).await;
            }
            disk::remove_file(path)?;
        }
        let file = File::create_new(path).with_context(|| format!("create {}", path.display()))?;
        file.lock()?;
        Ok(file)
    }

    fn command_for(&self, program: &Path, stdin: File) -> Result<Command> {
        let mut command = Command::new(program);
        // This one is between the daemon and systemd.
        command.env_remove("NOTIFY_SOCKET");
        if !self.uses_proxy {
            for name in PROXY_VARIABLES {
                command.env_remove(name).env_remove(name.to_lowercase());
            }
        }
        if self.rootless.is_some() {
            // A user's PATH lacks the directories that iptables is in.
            command.env("PATH", ROOTS_PATH);
        }
        command
            .env("CNI_COMMAND", self.command)
            .env("CNI_PATH", std::env::join_paths(self.bin_dirs)?);
        command
            .env("CNI_CONTAINERID", &self.pod_id)
            .env("CNI_NETNS", &self.namespace);
        command
            .env("CNI_IFNAME", self.interface)
            .env("CNI_ARGS", &self.args);
        command
            .stdin(stdin)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0);
        // Callers that give up on a STATUS must not pile plugins up. A change is left to finish.
        command.kill_on_drop(self.command == "STATUS");
        Ok(command)
    }

    async fn spawn(&self, mut command: Command) -> Result<Child> {
        let deadline = Instant::now() + BUSY_PATIENCE;
        loop {
            let spawned = match self.rootless {
                Some(rootless) => rootless.in_network(|| Ok(command.spawn()))?,
                None => command.spawn(),
            };
            match spawned {
                Err(error)
                    if error.kind() == ErrorKind::ExecutableFileBusy
                        && Instant::now() < deadline =>
                {
                    sleep(Duration::from_millis(100)).await;
                }
                spawned => return Ok(spawned?),
            }
        }
    }

    async fn execute(&self, program: &Path, stdin: File) -> Result<Vec<u8>> {
        let mut child = self.spawn(self.command_for(program, stdin)?).await?;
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
            bail_with_code!(
                DeadlineExceeded,
                "no answer in {} seconds",
                self.timeout.as_secs()
            );
        };
        let (status, stdout, stderr) = finished?;
        let stderr = String::from_utf8_lossy(&stderr);
        if !status.success() {
            return Err(Complaint::new(status, &stdout, &stderr).into());
        }
        // For some plugins this is their only log.
        for line in stderr.lines().filter(|line| !line.trim().is_empty()) {
            tracing::info!(
                "CNI plugin {} {}: {}",
                disk::name(program),
                self.command,
                text::printable(line)
            );
        }
        Ok(stdout)
    }
}

async fn read(pipe: Option<impl AsyncRead + Unpin>) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if let Some(mut pipe) = pipe {
        (&mut pipe).take(MAX_OUTPUT).read_to_end(&mut bytes).await?;
        // Closing the pipe would kill the plugin with SIGPIPE.
        tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await?;
    }
    Ok(bytes)
}

impl Complaint {
    /// The summary is the error that the specification asks for, or else whatever the plugin said last.
    fn new(status: ExitStatus, stdout: &[u8], stderr: &str) -> Self {
        #[derive(Default, Deserialize)]
        struct Specified {
            msg: String,
            details: String,
        }
        let Specified { msg, details } = go::json("a plugin's error", stdout).unwrap_or_default();
        let parts: Vec<_> = [msg, details]
            .into_iter()
            .filter(|part| !part.is_empty())
            .collect();
        let stdout = String::from_utf8_lossy(stdout);
        let summary = if parts.is_empty() {
            let last_line = stderr
                .lines()
                .chain(stdout.lines())
                .rfind(|line| !line.trim().is_empty());
            last_line.map_or_else(|| status.to_string(), String::from)
        } else {
            parts.join(": ")
        };
        Self {
            summary,
            whole: if stdout.is_empty() {
                stderr.into()
            } else {
                stdout.into()
            },
        }
    }

    pub fn mentions(&self, words: &str) -> bool {
        self.whole.contains(words)
    }
}

impl fmt::Display for Complaint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.summary)
    }
}

impl std::error::Error for Complaint {}
