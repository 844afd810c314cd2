//! Runs the tests' NRI plugin, which `hack/lab/nri-plugin/main.go` describes.

use std::cell::Cell;
use std::process::{Child, Command};

use serde_json::{Value, json};

use crate::shell::{eventually, sh, tool, until, write};

/// A running plugin, which is killed when this is dropped.
pub struct Plugin {
    dir: String,
    process: Child,
    /// How many of its calls have been taken.
    taken: Cell<usize>,
}

/// A call that a plugin has received.
#[derive(Debug, serde::Deserialize)]
pub struct Call {
    /// The method's name, such as `CreateContainer`.
    pub method: String,
    /// The request, in protobuf's JSON form. Numbers of 64 bits are strings there.
    pub request: Value,
}

impl Plugin {
    /// Starts a plugin with a name such as `10-first`, and waits until the runtime has told it of
    /// the node's pods.
    pub fn start(name: &str, script: Value) -> Self {
        let dir = format!("/run/plugins/{name}");
        sh(&format!("rm -rf {dir}"));
        write(format!("{dir}/script.json"), script.to_string());
        let plugin = Self {
            process: Command::new(tool("nri-plugin")).arg(&dir).spawn().unwrap(),
            dir,
            taken: Cell::new(0),
        };
        eventually("the plugin is synchronized", || !plugin.calls().is_empty());
        plugin
    }

    /// Replaces the plugin's script.
    pub fn follow(&self, script: Value) {
        let draft = format!("{}/draft.json", self.dir);
        write(&draft, script.to_string());
        std::fs::rename(draft, format!("{}/script.json", self.dir)).unwrap();
    }

    /// Has the plugin make this adjustment to each app from now on.
    pub fn adjust(&self, adjustment: Value) {
        self.follow(json!({"CreateContainer": {"answer": {"adjust": adjustment}}}));
    }

    /// Has the plugin send these updates by itself, and returns the runtime's answer.
    pub fn send_updates(&self, updates: Value) -> Value {
        self.follow(json!({"UpdateContainers": {"answer": {"update": updates}}}));
        sh(&format!("kill -USR1 {}", self.process.id()));
        self.wait_for("UpdateContainers")
    }

    /// Returns the calls that have come since the last were taken.
    pub fn take_calls(&self) -> Vec<Call> {
        let calls = self.calls().split_off(self.taken.get());
        self.taken.set(self.taken.get() + calls.len());
        calls
    }

    /// Takes the new calls, and returns their methods with spaces between them.
    pub fn take_methods(&self) -> String {
        let methods: Vec<_> = self
            .take_calls()
            .into_iter()
            .map(|call| call.method)
            .collect();
        methods.join(" ")
    }

    /// Waits for the next call of `method`, and returns its request. Earlier calls are skipped.
    #[track_caller]
    pub fn wait_for(&self, method: &str) -> Value {
        until(&format!("the plugin gets {method}"), || {
            for call in self.calls().into_iter().skip(self.taken.get()) {
                self.taken.set(self.taken.get() + 1);
                if call.method == method {
                    return Ok(call.request);
                }
            }
            Err("not yet")
        })
    }

    /// Waits until the plugin has ended, as it does when the runtime hangs up.
    pub fn wait_for_end(&mut self) {
        eventually("the plugin has ended", || {
            self.process.try_wait().unwrap().is_some()
        });
    }

    fn calls(&self) -> Vec<Call> {
        let text = std::fs::read_to_string(format!("{}/calls.jsonl", self.dir)).unwrap_or_default();
        // A last line without its newline is still being written.
        let lines = text
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'));
        lines
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }
}

impl Drop for Plugin {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Returns an entry of a plugin's updates, which changes these limits of the app `id`.
pub fn update(id: &str, resources: Value) -> Value {
    json!({"container_id": id, "linux": {"resources": resources}})
}
