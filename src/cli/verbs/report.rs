//! `nacelle report` collects what a bug report needs in one archive.
//!
//! Secrets are kept out by what is collected, and not by searching for them. So there is nothing
//! here of an app's environment, arguments, annotations, files or output, of registries' logins, or
//! of CNI's configuration.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::json;
use tokio::process::Command;

use crate::cli::support::Cli;
use crate::support::text;

/// A report is most needed when something hangs.
const PART_TIMEOUT: Duration = Duration::from_secs(20);

/// Each of these files has the JSON that a verb prints.
const VERBS: [(&str, &str); 9] = [
    ("version.json", "version"),
    ("doctor.json", "doctor"),
    ("config.json", "config"),
    ("flavours.json", "stage1 list"),
    ("pods.json", "list --filter name="),
    ("events.json", "events --since 100y --no-follow"),
    ("images.json", "image list"),
    ("pulls.json", "image pulls"),
    ("disk.json", "df"),
];

/// Each of these files has the output of another program.
const PROGRAMS: [(&str, &str); 4] = [
    (
        "daemon.log",
        "journalctl --no-pager --output short-iso-precise --lines 5000 --unit nacelle --user-unit nacelle",
    ),
    ("kernel.txt", "uname -srvm"),
    ("system.txt", "cat /etc/os-release"),
    (
        "load.txt",
        "head -n 100 /proc/uptime /proc/loadavg /proc/meminfo",
    ),
];

/// The arguments of `nacelle report`.
#[derive(clap::Args)]
pub struct Arguments {
    /// It must not exist [default: nacelle-report-TIME.tar.gz]
    file: Option<PathBuf>,
}

/// Writes the archive. What cannot be collected is explained in its `problems.txt`.
pub async fn run(cli: &Cli, arguments: Arguments) -> Result<()> {
    let seconds = protocol::now().unsigned_abs() / 1_000_000_000;
    let path = arguments
        .file
        .unwrap_or_else(|| format!("nacelle-report-{seconds}.tar.gz").into());

    let mut files = Vec::new();
    let mut problems = String::new();
    for (name, command) in commands(cli)? {
        let (output, problem) = match collect(&command).await {
            Ok(collected) => collected,
            Err(error) => (Vec::new(), format!("{error:#}")),
        };
        for line in problem.lines() {
            problems += &format!("{name}: {line}\n");
        }
        files.push((name, output));
    }
    files.push(("problems.txt", problems.into()));

    write_archive(&path, &files, seconds).with_context(|| format!("write {}", path.display()))?;
    let names: Vec<_> = files.iter().map(|(name, _)| name).collect();
    let path = path.to_string_lossy();
    cli.show(&json!({"path": path, "files": names}), || {
        format!("wrote {}\n", text::printable(&path))
    })
}

/// Returns the name of each file, with the command that prints it. A verb runs in a process of its
/// own, so that it can fail or hang alone.
fn commands(cli: &Cli) -> Result<Vec<(&'static str, Vec<OsString>)>> {
    let mut nacelle = vec![std::env::current_exe().context("find this program")?.into()];
    nacelle.extend(cli.as_arguments());
    nacelle.push("--output=json".into());

    let words = |line: &str| Vec::from_iter(line.split(' ').map(OsString::from));
    let mut commands = Vec::new();
    for (name, verb) in VERBS {
        commands.push((name, [nacelle.clone(), words(verb)].concat()));
    }
    for (name, line) in PROGRAMS {
        commands.push((name, words(line)));
    }
    Ok(commands)
}

/// Runs a command, and returns its output and its messages.
async fn collect(command: &[OsString]) -> Result<(Vec<u8>, String)> {
    let running = Command::new(&command[0])
        .args(&command[1..])
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .output();
    let output = tokio::time::timeout(PART_TIMEOUT, running)
        .await
        .with_context(|| format!("no answer in {} seconds", PART_TIMEOUT.as_secs()))?
        .with_context(|| format!("run {}", command[0].display()))?;
    Ok((
        output.stdout,
        String::from_utf8_lossy(&output.stderr).into(),
    ))
}

fn write_archive(path: &Path, files: &[(&str, Vec<u8>)], seconds: u64) -> Result<()> {
    let file = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)?;
    let mut archive = tar::Builder::new(GzEncoder::new(file, Compression::default()));
    for (name, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o600);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(seconds);
        archive.append_data(&mut header, format!("nacelle-report/{name}"), &content[..])?;
    }
    archive.into_inner()?.finish()?;
    Ok(())
}
