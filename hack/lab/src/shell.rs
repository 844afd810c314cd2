//! Runs shell scripts, writes files, finds tools, and waits for conditions.

use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// Whether this test has emulated pods. In its node, a test has the process to itself.
static HAS_EMULATED_PODS: AtomicBool = AtomicBool::new(false);

/// Returns how long to wait for something before the test counts as hung.
pub fn hang_timeout() -> Duration {
    let is_slow = crate::node::is_emulated() || HAS_EMULATED_PODS.load(Ordering::Relaxed);
    Duration::from_secs(if is_slow { 900 } else { 150 })
}

/// Lengthens [`hang_timeout`] for a test whose pods run in emulated machines.
pub(crate) fn allow_for_emulated_pods() {
    HAS_EMULATED_PODS.store(true, Ordering::Relaxed);
}

/// Runs a bash script, and returns its trimmed standard output. If the script fails, the error has
/// its exit status and all of its output.
pub fn try_sh(script: &str) -> Result<String, String> {
    output_of(Command::new("bash").args(["-euo", "pipefail", "-c", script]))
}

/// Does for any command what [`try_sh`] does for a script.
pub fn output_of(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    if output.status.success() {
        Ok(stdout.trim().into())
    } else {
        Err(format!("{}: {stdout}{stderr}", output.status))
    }
}

/// Runs a bash script that must succeed, and returns its trimmed standard output.
#[track_caller]
pub fn sh(script: &str) -> String {
    match try_sh(script) {
        Ok(output) => output,
        Err(error_message) => panic!("{script}\n{error_message}"),
    }
}

/// Calls `check` until it succeeds, and returns its value. After [`hang_timeout`] it panics with `what`
/// and the last error.
#[track_caller]
pub fn until<T, E: Debug>(what: &str, mut check: impl FnMut() -> Result<T, E>) -> T {
    let start = Instant::now();
    let mut pause = Duration::from_millis(2);
    loop {
        let attempt = Instant::now();
        match check() {
            Ok(value) => return value,
            Err(last) => assert!(
                start.elapsed() < hang_timeout(),
                "gave up waiting until {what}: {last:?}"
            ),
        }
        let attempt_took = attempt.elapsed();
        std::thread::sleep(pause);
        pause = if crate::node::is_emulated() {
            // Here a check can take seconds, and it takes the one processor from the work that is
            // being waited for.
            let doubled = (pause * 2).min(Duration::from_secs(2));
            doubled.max(attempt_took * 3).min(Duration::from_secs(20))
        } else {
            (pause * 2).min(Duration::from_millis(200))
        };
    }
}

/// Calls `check` until it returns true. After [`hang_timeout`] it panics with `what`.
#[track_caller]
pub fn eventually(what: &str, mut check: impl FnMut() -> bool) {
    until(what, || if check() { Ok(()) } else { Err("not yet") });
}

/// Writes a file, and creates its directory if that is missing.
pub fn write(path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
    std::fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    std::fs::write(path, content).unwrap();
}

/// Returns the root of the checkout that this crate was built from.
pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(2)
        .unwrap()
        .into()
}

/// Returns the path of a program or directory that `hack/tools` has installed.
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

/// Returns the content of a file that `hack/tools` has installed.
pub fn read_tool(name: &str) -> Vec<u8> {
    std::fs::read(tool(name)).unwrap()
}

/// Writes `script` to `path` as an executable shell script.
pub fn write_script(path: &str, script: &str) {
    // Another process creates the executable. If this one had it open for writing, a fork on
    // another thread would inherit the descriptor, and running the script would fail with ETXTBSY.
    write(format!("{path}.text"), format!("#!/bin/sh\n{script}\n"));
    sh(&format!("install '{path}.text' '{path}'; rm '{path}.text'"));
}
