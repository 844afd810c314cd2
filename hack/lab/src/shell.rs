//! Running other programs, and waiting for things.

use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

/// Nothing that works waits this long.
pub fn patience() -> Duration {
    Duration::from_secs(if crate::node::is_emulated() { 900 } else { 150 })
}

/// The script's output, trimmed, or all that it said if it failed.
pub fn try_sh(script: &str) -> Result<String, String> {
    let output = Command::new("bash")
        .args(["-euo", "pipefail", "-c", script])
        .output()
        .unwrap();
    let (stdout, stderr) = (
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr),
    );
    if output.status.success() {
        Ok(stdout.trim().into())
    } else {
        Err(format!("{}: {stdout}{stderr}", output.status))
    }
}

#[track_caller]
pub fn sh(script: &str) -> String {
    match try_sh(script) {
        Ok(output) => output,
        Err(complaint) => panic!("{script}\n{complaint}"),
    }
}

/// Polls until `check` has a value. Its last error is the panic's message.
#[track_caller]
pub fn until<T, E: Debug>(what: &str, mut check: impl FnMut() -> Result<T, E>) -> T {
    let (start, mut pause) = (Instant::now(), Duration::from_millis(2));
    // In the test VM, asking often takes the processor from what is waited for.
    let longest_pause = Duration::from_millis(if crate::node::is_emulated() {
        2000
    } else {
        200
    });
    loop {
        match check() {
            Ok(value) => return value,
            Err(last) => assert!(
                start.elapsed() < patience(),
                "gave up waiting until {what}: {last:?}"
            ),
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(longest_pause);
    }
}

#[track_caller]
pub fn eventually(what: &str, mut check: impl FnMut() -> bool) {
    until(what, || check().then_some(()).ok_or("not yet"));
}

/// Creates the directory too.
pub fn write(path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
    std::fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    std::fs::write(path, content).unwrap();
}

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(2)
        .unwrap()
        .into()
}

/// Something that `hack/tools` provides.
pub fn tool(name: &str) -> PathBuf {
    let cache = sh(&format!(
        "source '{}/hack/lib/common.sh'; echo \"$cache\"",
        repository().display()
    ));
    let path = Path::new(&cache).join("bin").join(name);
    assert!(
        path.exists(),
        "{} is missing; hack/test installs it",
        path.display()
    );
    path
}

/// Writes a shell script that can be run.
pub fn program(path: &str, script: &str) {
    // Through another process: while we had it open for writing, a fork on another thread would make it busy.
    write(format!("{path}.text"), format!("#!/bin/sh\n{script}\n"));
    sh(&format!("install '{path}.text' '{path}'; rm '{path}.text'"));
}
