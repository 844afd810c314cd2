//! Starts the two nodes of a twin test, and passes lines of JSON between their inner runs and the
//! outer run.

use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use clap::ValueEnum;

use super::Notes;
use crate::runtime::Runtime;
use crate::shell::repository;

/// The environment variable that tells an inner run which runtime to start.
const RUNTIME_VARIABLE: &str = "NACELLE_TWIN_RUNTIME";
/// The prefix that sets a line of notes apart from what the test harness prints.
const NOTES_PREFIX: &str = "@notes ";

/// Returns the runtime that this inner run tests, or `None` in the outer run.
pub fn runtime_of_this_node() -> Option<Runtime> {
    let name = std::env::var(RUNTIME_VARIABLE).ok()?;
    Some(Runtime::from_str(&name, false).unwrap())
}

/// Returns the current test's name, which the test harness gives to the test's thread.
pub fn test_name() -> String {
    std::thread::current().name().unwrap().to_owned()
}

/// Passes notes from inside a node to the outer run.
pub fn send(notes: &Notes) {
    println!("\n{NOTES_PREFIX}{}", serde_json::to_string(notes).unwrap());
}

/// A fresh node for each runtime. Both run the current test.
pub struct Nodes {
    nacelle: InnerRun,
    containerd: InnerRun,
}

impl Nodes {
    /// Starts both nodes, without waiting for them.
    pub fn start() -> Self {
        Self {
            nacelle: InnerRun::start(Runtime::Nacelle),
            containerd: InnerRun::start(Runtime::Containerd),
        }
    }

    /// Gives both runs the same line on their standard input.
    pub fn send(&mut self, line: &str) {
        for run in [&mut self.nacelle, &mut self.containerd] {
            // A run that has ended is reported, with its reason, by `receive`.
            let _ = writeln!(run.child.stdin.as_ref().unwrap(), "{line}");
        }
    }

    /// Waits for the next notes of both runs, and returns nacelle's and then containerd's.
    pub fn receive(&mut self) -> (Notes, Notes) {
        (self.nacelle.receive(), self.containerd.receive())
    }

    /// Waits for both runs to end, and panics unless they have passed.
    pub fn finish(mut self) {
        // Closing its standard input tells a run to end. Both are told first, so that they end at
        // the same time.
        drop(self.nacelle.child.stdin.take());
        drop(self.containerd.child.stdin.take());
        self.nacelle.finish();
        self.containerd.finish();
    }
}

/// The run of the current test inside one node.
struct InnerRun {
    runtime: Runtime,
    child: Child,
    stdout: BufReader<ChildStdout>,
    stderr: std::fs::File,
    /// What the run has printed other than notes.
    transcript: String,
}

impl InnerRun {
    fn start(runtime: Runtime) -> Self {
        let stderr = tempfile::tempfile().unwrap();
        let mut command = Command::new(repository().join("hack/node"));
        command.arg("run").arg(std::env::current_exe().unwrap());
        command.args(["--exact", &test_name(), "--nocapture", "--include-ignored"]);
        command.env(RUNTIME_VARIABLE, runtime.name());
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(stderr.try_clone().unwrap());
        let mut child = command.spawn().unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        Self {
            runtime,
            child,
            stdout,
            stderr,
            transcript: String::new(),
        }
    }

    fn receive(&mut self) -> Notes {
        loop {
            let mut line = Vec::new();
            if self.stdout.read_until(b'\n', &mut line).unwrap() == 0 {
                self.fail();
            }
            let line = String::from_utf8_lossy(&line);
            match line.strip_prefix(NOTES_PREFIX) {
                Some(json) => return serde_json::from_str(json).unwrap(),
                None => self.transcript += &line,
            }
        }
    }

    fn finish(&mut self) {
        let mut rest = Vec::new();
        self.stdout.read_to_end(&mut rest).unwrap();
        self.transcript += &String::from_utf8_lossy(&rest);
        if !self.child.wait().unwrap().success() {
            self.fail();
        }
    }

    /// Panics with everything that the run has printed.
    fn fail(&mut self) -> ! {
        let mut stderr = Vec::new();
        self.stderr.rewind().unwrap();
        self.stderr.read_to_end(&mut stderr).unwrap();
        let output = format!(
            "{}{}",
            self.transcript.trim(),
            String::from_utf8_lossy(&stderr)
        );
        // Indent the output and drop its summary's label, so that nobody mistakes the inner run's
        // result for the outer run's.
        let output = output
            .replace("\ntest result:", "\n")
            .replace('\n', "\n    ");
        panic!("in the node of {}:\n    {output}", self.runtime.name());
    }
}

/// Waits for the run to end, even if the test is failing, because only then is its node removed.
impl Drop for InnerRun {
    fn drop(&mut self) {
        drop(self.child.stdin.take());
        let _ = std::io::copy(&mut self.stdout, &mut std::io::sink());
        let _ = self.child.wait();
    }
}
