//! Plugins that are slow, die, or send nonsense.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use lab::node::assert_refused;
use lab::nri::Plugin;
use lab::request::{app, idle, pod};
use lab::{Code, Init, in_node};
use serde_json::json;

use super::allow_plugins_little_time;

#[test]
fn a_plugin_that_hangs_or_dies_is_dropped_and_costs_no_pod() {
    in_node(Init::Systemd, |node| {
        allow_plugins_little_time(node);
        let healthy = Plugin::start("90-healthy", json!({}));
        healthy.adjust(json!({"env": [{"key": "A", "value": "adjusted"}]}));

        let failures = [
            ("Synchronize", "hang"),
            ("RunPodSandbox", "hang"),
            ("CreateContainer", "hang"),
            ("CreateContainer", "give_up"),
            ("CreateContainer", "exit"),
            ("ValidateContainerAdjustment", "exit"),
            ("StartContainer", "exit"),
            ("StopContainer", "exit"),
            ("StopPodSandbox", "exit"),
        ];
        for (method, failure) in failures {
            let mut failing = Plugin::start("10-failing", json!({method: {failure: true}}));
            let web = node.run_host_network_pod();
            assert_eq!(node.output_of(&web, app("app", "echo $A")), "adjusted");
            node.remove_pod(&web.id);
            failing.wait_for_end();
        }
    });
}

#[test]
fn a_plugins_failure_policy_is_followed() {
    in_node(Init::Systemd, |node| {
        allow_plugins_little_time(node);
        let web = node.run_host_network_pod();
        let hanging = |method: &str, policy| {
            let script = json!({"FailurePolicy": {"answer": policy}, method: {"hang": true}});
            Plugin::start("10-slow", script)
        };
        let words = ["NRI plugin 10-slow", "no answer in"];

        let mut needed = hanging("CreateContainer", json!({"fail_request": true}));
        assert_refused(node.try_create(&web, idle("a")), Code::Unknown, &words);
        needed.wait_for_end();

        let kept = hanging("CreateContainer", json!({"keep_connected": true}));
        let id = node.add(&web, idle("b"));
        assert_eq!(kept.wait_for("PostStartContainer")["container"]["id"], id);
        drop(kept);

        let _validator = hanging(
            "ValidateContainerAdjustment",
            json!({"keep_connected": true}),
        );
        assert_refused(node.try_create(&web, idle("c")), Code::Unknown, &words);
    });
}

/// A connection on which the test plays a plugin byte by byte.
struct RawPlugin(UnixStream);

/// Encodes a field of a protobuf message that has fewer than 128 bytes.
fn field(number: u8, bytes: &[u8]) -> Vec<u8> {
    [&[number << 3 | 2, bytes.len().try_into().unwrap()], bytes].concat()
}

impl RawPlugin {
    fn connect() -> Self {
        Self(UnixStream::connect("/run/nri/nri.sock").unwrap())
    }

    fn register(index: &str) -> Self {
        let mut plugin = Self::connect();
        let payload = [field(1, b"raw"), field(2, index.as_bytes())].concat();
        let request = [field(2, b"RegisterPlugin"), field(3, &payload)].concat();
        plugin.send(2, [0, 0, 0, 1], 1, &request);
        plugin
    }

    /// Registers, asks for the one event that has this bit, and takes the list of pods.
    fn subscribe(event_bit: u8) -> Self {
        let mut plugin = Self::register("10");
        plugin.answer("Configure", &field(2, &[2 << 3, event_bit]));
        plugin.answer("Synchronize", &[]);
        plugin
    }

    fn send(&mut self, channel: u32, call: [u8; 4], kind: u8, body: &[u8]) {
        let length = u32::try_from(body.len()).unwrap();
        let frame = [channel, length + 10, length]
            .map(u32::to_be_bytes)
            .concat();
        self.0
            .write_all(&[&frame, &call[..], &[kind, 0], body].concat())
            .unwrap();
    }

    /// Returns the next piece that the daemon sends on the channel of its own calls.
    fn next_piece(&mut self) -> Vec<u8> {
        loop {
            let mut header = [0; 8];
            self.0.read_exact(&mut header).unwrap();
            let mut piece = vec![0; u32::from_be_bytes(header[4..].try_into().unwrap()) as usize];
            self.0.read_exact(&mut piece).unwrap();
            if header[3] == 1 {
                return piece;
            }
        }
    }

    /// Reads a call, which must be of `method`, and sends `response` as ttrpc's envelope.
    fn answer(&mut self, method: &str, response: &[u8]) {
        let (header, body) = (self.next_piece(), self.next_piece());
        assert!(String::from_utf8_lossy(&body).contains(method));
        self.send(1, header[4..8].try_into().unwrap(), 2, response);
    }

    fn wait_for_hang_up(mut self) {
        // The daemon may close the socket with unread bytes in it, which counts as a reset.
        let _ = self.0.read_to_end(&mut Vec::new());
    }
}

#[test]
fn a_plugin_that_sends_nonsense_is_dropped_and_costs_no_pod() {
    in_node(Init::Systemd, |node| {
        allow_plugins_little_time(node);
        let silent = RawPlugin::connect();
        let mut garbage = RawPlugin::connect();
        garbage.0.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
        garbage.wait_for_hang_up();
        RawPlugin::register("first").wait_for_hang_up();

        let web = node.run_host_network_pod();
        let cut_short = [10, 99];
        for response in [cut_short.to_vec(), field(2, &cut_short)] {
            let mut plugin = RawPlugin::subscribe(1 << 3);
            let answering = std::thread::spawn(move || {
                plugin.answer("CreateContainer", &response);
                plugin.wait_for_hang_up();
            });
            assert_eq!(node.output_of(&web, app("app", "echo ran")), "ran");
            answering.join().unwrap();
        }
        silent.wait_for_hang_up();
    });
}

#[test]
fn an_older_plugin_gets_its_events_as_state_changes() {
    in_node(Init::Systemd, |node| {
        allow_plugins_little_time(node);
        let mut plugin = RawPlugin::subscribe(1);
        let status =
            |code: u8, message: &[u8]| field(1, &[vec![8, code], field(2, message)].concat());
        let answering = std::thread::spawn(move || {
            plugin.answer("RunPodSandbox", &status(Code::Unimplemented as u8, b""));
            plugin.answer("StateChange", &status(Code::Unknown as u8, b"not this pod"));
        });
        let outcome = node.try_run_pod(pod("web").on_host_network());
        assert_refused(outcome, Code::Unknown, &["not this pod"]);
        answering.join().unwrap();
    });
}
