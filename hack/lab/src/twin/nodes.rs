//! The two nodes of a twin test, and the lines of JSON that pass between them and the outer run.

use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use clap::ValueEnum;

use super::Notes;
use crate::runtime::Runtime;
use crate::shell::repository;

/// Tells the run inside a node which runtime is its own.
const RUNTIME_VARIABLE: &str = "NACELLE_TWIN_RUNTIME";
/// Sets our lines apart from what the test harness prints.
const MARK: &str = "@notes ";

/// `None` in the outer run.
pub fn runtime_of_this_node() -> Option<Runtime> {
    let name = std::env::var(RUNTIME_VARIABLE).ok()?;
    Some(Runtime::from_str(&name, false).unwrap())
}

/// The test harness names each thread after its test.
pub fn test_name() -> String {
    std::thread::current().name().unwrap().to_owned()
}

/// Passes notes from inside a node to the outer run.
pub fn send(notes: &Notes) {
    println!("\n{MARK}{}", serde_json::to_string(notes).unwrap());
}

/// A fresh node for each runtime, both running the current test.
pub struct Nodes {
    nacelle: InnerRun,
    containerd: InnerRun,
}

impl Nodes {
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

    /// The next notes of nacelle and of containerd.
    pub fn receive(&mut self) -> (Notes, Notes) {
        (self.nacelle.receive(), self.containerd.receive())
    }

    /// Fails unless both runs end well.
    pub fn finish(mut self) {
        drop((
            self.nacelle.child.stdin.take(),
            self.containerd.child.stdin.take(),
        ));
        self.nacelle.finish();
        self.containerd.finish();
    }
}

struct InnerRun {
    runtime: Runtime,
    child: Child,
    stdout: BufReader<ChildStdout>,
    stderr: std::fs::File,
    /// What it has printed besides notes.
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
            match line.strip_prefix(MARK) {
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

    fn fail(&mut self) -> ! {
        let mut stderr = Vec::new();
        self.stderr.rewind().unwrap();
        self.stderr.read_to_end(&mut stderr).unwrap();
        let said = format!(
            "{}{}",
            self.transcript.trim(),
            String::from_utf8_lossy(&stderr)
        );
        // Indented, so that the inner run's summary is not taken for one of ours.
        let said = said.replace("\ntest result:", "\n").replace('\n', "\n    ");
        panic!("in the node of {}:\n    {said}", self.runtime.name());
    }
}

/// A node removes itself when its run ends, so even a test that fails waits for that.
impl Drop for InnerRun {
    fn drop(&mut self) {
        drop(self.child.stdin.take());
        let _ = std::io::copy(&mut self.stdout, &mut std::io::sink());
        let _ = self.child.wait();
    }
}
