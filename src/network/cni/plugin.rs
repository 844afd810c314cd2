//! Runs one CNI plugin.

use std::fmt;
use std::fs::{File, TryLockError};
use std::io::{ErrorKind, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{SIGKILL, killpg};
use nix::unistd::Pid;
use protocol::bail_with_code;
use rustix::fs::{MemfdFlags, memfd_create};
use serde::Deserialize;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep, timeout};

use super::ROOT_SEARCH_PATH;
use super::config::Plugin;
use crate::rootless::Rootless;
use crate::support::{blocking, disk, go, text};

/// The most that is kept of each output stream. The rest is read and dropped.
const MAX_OUTPUT: u64 = 1 << 20;
/// The variables that set the daemon's proxy, which is meant for pulls. A plugin that used the
/// proxy might no longer reach the API server.
const PROXY_VARIABLES: [&str; 4] = ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"];
/// How long an installer may take to finish writing a plugin's program.
const BUSY_TIMEOUT: Duration = Duration::from_secs(6);

/// One CNI command, which can be run with any of a list's plugins. For STATUS, the fields about a
/// pod are empty.
pub struct Invocation<'a> {
    pub bin_dirs: &'a [PathBuf],
    pub rootless: Option<&'a Arc<Rootless>>,
    pub uses_proxy: bool,
    pub command: &'static str,
    pub pod_id: String,
    /// The path of the pod's network namespace, or an empty string if that is gone.
    pub namespace: String,
    pub interface: &'static str,
    pub args: String,
    pub timeout: Duration,
}

/// The error of a plugin that ran and failed.
#[derive(Debug)]
pub struct PluginError {
    summary: String,
    /// The plugin's standard output, or its standard error if that is all there is.
    output: String,
}

/// The error that the specification asks a failing plugin to print.
#[derive(Default, Deserialize)]
struct SpecifiedError {
    msg: String,
    details: String,
}

/// Returns the path of the plugin's program, in the first directory that has it.
pub fn find(bin_dirs: &[PathBuf], plugin: &Plugin) -> Result<PathBuf> {
    let name = plugin.program();
    ensure!(
        !name.contains('/'),
        "the CNI plugin type {name:?} is not a bare file name"
    );

    for dir in bin_dirs {
        let path = dir.join(&name);
        if path.is_file() {
            return Ok(path);
        }
    }
    let dirs: Vec<_> = bin_dirs.iter().map(|dir| disk::to_text(dir)).collect();
    bail!("the CNI plugin {name} is not in {}", dirs.join(" or "))
}

impl Invocation<'_> {
    /// Runs the plugin that `input` names, and returns what it printed.
    ///
    /// A plugin outlives a daemon that is killed, and its ADD must not overtake the next daemon's
    /// DEL. The input is therefore passed in a locked `input_file`. The lock lasts for as long as
    /// the plugin has the file open.
    pub async fn run(&self, input: &Plugin, input_file: Option<&Path>) -> Result<Vec<u8>> {
        let program = self.find(input).await?;
        let outcome = self.run_program(&program, input, input_file).await;
        if let Some(path) = input_file {
            disk::remove_file(path)?;
        }
        outcome.with_context(|| format!("CNI plugin {} {}", disk::name(&program), self.command))
    }

    /// Works like [`find`], on a thread that may block.
    pub async fn find(&self, plugin: &Plugin) -> Result<PathBuf> {
        let bin_dirs = self.bin_dirs.to_vec();
        let plugin = plugin.clone();
        blocking(move || find(&bin_dirs, &plugin)).await
    }

    async fn run_program(
        &self,
        program: &Path,
        input: &Plugin,
        input_file: Option<&Path>,
    ) -> Result<Vec<u8>> {
        let mut stdin = match input_file {
            Some(path) => self.create_locked(path).await?,
            None => memfd_create("cni", MemfdFlags::CLOEXEC)?.into(),
        };
        stdin.write_all(&serde_json::to_vec(input)?)?;
        stdin.rewind()?;

        let command = self.command_for(program, stdin)?;
        let child = self.spawn(command).await?;
        self.wait_for_output(program, child).await
    }

    /// Creates and locks the input file. If an earlier plugin still has the file, this first waits
    /// for that plugin to end, until the timeout. The file is in the state directory, which is in
    /// memory, so nothing here waits for a disk.
    async fn create_locked(&self, path: &Path) -> Result<File> {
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
        // This variable is only for the daemon to talk to systemd.
        command.env_remove("NOTIFY_SOCKET");
        if !self.uses_proxy {
            for name in PROXY_VARIABLES {
                command.env_remove(name).env_remove(name.to_lowercase());
            }
        }
        if self.rootless.is_some() {
            // A user's PATH lacks the directories that iptables is in.
            command.env("PATH", ROOT_SEARCH_PATH);
        }

        command
            .env("CNI_COMMAND", self.command)
            .env("CNI_PATH", std::env::join_paths(self.bin_dirs)?)
            .env("CNI_CONTAINERID", &self.pod_id)
            .env("CNI_NETNS", &self.namespace)
            .env("CNI_IFNAME", self.interface)
            .env("CNI_ARGS", &self.args);
        command
            .stdin(stdin)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0);

        // A STATUS is killed when its caller gives up, so that plugins do not pile up. An ADD or a
        // DEL is left to finish.
        command.kill_on_drop(self.command == "STATUS");
        Ok(command)
    }

    /// Starts the plugin. If an installer is still writing its program, this retries for a while.
    async fn spawn(&self, mut command: Command) -> Result<Child> {
        let deadline = Instant::now() + BUSY_TIMEOUT;
        loop {
            // Spawning waits until the program has been found on the disk.
            let rootless = self.rootless.cloned();
            let (used_command, spawned) = blocking(move || {
                let spawned = match rootless {
                    Some(rootless) => rootless.in_network(|| Ok(command.spawn()))?,
                    None => command.spawn(),
                };
                Ok((command, spawned))
            })
            .await?;
            command = used_command;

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

    /// Waits for the plugin to exit, and returns its standard output. Kills it at the timeout.
    async fn wait_for_output(&self, program: &Path, mut child: Child) -> Result<Vec<u8>> {
        let stdout = read_output(child.stdout.take());
        let stderr = read_output(child.stderr.take());
        let finished = timeout(self.timeout, async {
            let (stdout, stderr) = tokio::try_join!(stdout, stderr)?;
            let status = child.wait().await?;
            Ok::<_, std::io::Error>((status, stdout, stderr))
        });
        let Ok(finished) = finished.await else {
            // Kill the whole group, which has the IPAM plugin too. Its leader has not been reaped,
            // so the group's ID cannot have been reused.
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
            return Err(PluginError::new(status, &stdout, &stderr).into());
        }

        // For some plugins, standard error is their only log.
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

/// Reads a pipe to its end, and returns the first [`MAX_OUTPUT`] bytes.
async fn read_output(pipe: Option<impl AsyncRead + Unpin>) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if let Some(mut pipe) = pipe {
        (&mut pipe).take(MAX_OUTPUT).read_to_end(&mut bytes).await?;
        // Read the rest too, because closing the pipe would kill the plugin with SIGPIPE.
        tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await?;
    }
    Ok(bytes)
}

impl PluginError {
    /// Sums up a failure by the error that the specification asks for. Without one, the summary is
    /// the last line that the plugin printed, or else its exit status.
    fn new(status: ExitStatus, stdout: &[u8], stderr: &str) -> Self {
        let specified: SpecifiedError = go::json("a plugin's error", stdout).unwrap_or_default();
        let mut parts = vec![specified.msg, specified.details];
        parts.retain(|part| !part.is_empty());

        let stdout = String::from_utf8_lossy(stdout);
        let summary = if parts.is_empty() {
            let mut lines = stderr.lines().chain(stdout.lines());
            match lines.rfind(|line| !line.trim().is_empty()) {
                Some(last_line) => last_line.into(),
                None => status.to_string(),
            }
        } else {
            parts.join(": ")
        };
        let output = if stdout.is_empty() {
            stderr.into()
        } else {
            stdout.into()
        };
        Self { summary, output }
    }

    /// Returns whether these words are anywhere in the plugin's output, not only in the summary.
    pub fn mentions(&self, words: &str) -> bool {
        self.output.contains(words)
    }
}

impl fmt::Display for PluginError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.summary)
    }
}

impl std::error::Error for PluginError {}
