//! Controls one test node from the outside, through `hack/node`.

use std::process::Command;

use lab::shell::{output_of, repository};

/// A test node on a cluster's network.
pub struct Machine {
    /// The name of the test node, which is also its name in Kubernetes.
    pub name: String,
    /// The last part of its address.
    number: u8,
}

impl Machine {
    pub(super) fn new(name: String, number: u8) -> Self {
        Self { name, number }
    }

    /// Returns the machine's IP address.
    pub fn address(&self) -> String {
        format!("192.0.2.{}", self.number)
    }

    /// Returns the subnet that the machine's pods get their addresses from.
    pub fn pod_subnet(&self) -> String {
        format!("10.244.{}.0/24", self.number)
    }

    /// Boots the machine, and connects it to the gateway. It gets its own `/usr`, so that a runtime
    /// can be installed in it.
    pub(super) fn up(&self, gateway: &Machine) {
        output_of(self.node_command("up").arg("--own-usr")).unwrap();
        output_of(
            self.node_command("connect")
                .args([&gateway.name, &self.address()]),
        )
        .unwrap();
    }

    /// Returns a command that runs its arguments in the machine.
    pub fn command(&self) -> Command {
        self.node_command("exec")
    }

    /// Does in the machine what [`lab::shell::try_sh`] does.
    pub fn try_sh(&self, script: &str) -> Result<String, String> {
        output_of(
            self.command()
                .args(["bash", "-euo", "pipefail", "-c", script]),
        )
    }

    /// Runs a bash script that must succeed, and returns its trimmed standard output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        match self.try_sh(script) {
            Ok(output) => output,
            Err(error_message) => panic!("in {}: {script}\n{error_message}", self.name),
        }
    }

    /// Writes a text file, and creates its directory if that is missing.
    #[track_caller]
    pub fn write(&self, path: &str, text: &str) {
        let script = r#"printf '%s\n' "$2" | install -D -m 644 /dev/stdin "$1""#;
        output_of(self.command().args(["sh", "-c", script, "sh", path, text])).unwrap();
    }

    fn node_command(&self, verb: &str) -> Command {
        let mut command = Command::new(repository().join("hack/node"));
        command.args([verb, &self.name]);
        command
    }
}
