//! Nothing that a pod or an image says can command a terminal, or reverse a line on it.

use lab::image::Image;
use lab::request::{app, pod};
use lab::{Init, cli, in_node};
use serde_json::Value;

const HOSTILE: &str = "\u{1b}\u{7f}\u{85}\u{9b}\u{61c}\u{200e}\u{200f}\u{2028}\u{2029}\
                       \u{202a}\u{202e}\u{2066}\u{2069}";

/// Returns whether the value has `HOSTILE`, unchanged, in one of its strings.
fn has_hostile(value: &Value) -> bool {
    match value {
        Value::String(text) => text.contains(HOSTILE),
        Value::Array(items) => items.iter().any(has_hostile),
        Value::Object(fields) => fields.values().any(has_hostile),
        _ => false,
    }
}

#[track_caller]
fn assert_escaped(verb: &str, output: &str) {
    let is_raw = output.contains(|letter| HOSTILE.contains(letter));
    assert!(!is_raw && output.contains("2069"), "{verb}: {output:?}");
}

#[test]
fn tables_json_errors_and_logs_are_escaped() {
    in_node(Init::Systemd, |node| {
        node.publish(
            "lab/app:latest",
            &Image::busybox().with("WorkingDir", HOSTILE),
        );
        let config = pod("web").with(|pod| pod.metadata.as_mut().unwrap().name = HOSTILE.into());
        let web = node.run_pod(config.on_host_network());
        let talker = app("app", &format!("echo '{HOSTILE}'"))
            .with(|app| app.metadata.as_mut().unwrap().name = HOSTILE.into());
        let id = node.add(&web, talker);
        node.wait_for_exit(&id);

        let status = format!("status {}", web.id);
        for verb in ["list", "app list", &status] {
            assert_escaped(verb, &cli::stdout_of(&format!("nacelle {verb}")));
        }
        let inspect = format!("inspect {id}");
        let logs = format!("logs {id}");
        for verb in [
            "list",
            "app list",
            "image inspect lab/app",
            &status,
            &inspect,
            &logs,
        ] {
            let json = cli::stdout_of(&format!("nacelle {verb} -o json"));
            assert_escaped(verb, &json);
            assert!(has_hostile(&json.parse().unwrap()), "{verb}: {json}");
        }
        for verb in ["status", "image inspect", "list --output"] {
            let (_, _, error) = cli::run(&format!("nacelle {verb} 'a{}'", &HOSTILE[1..]));
            assert_escaped(verb, &error);
        }

        // A program that reads a log gets its exact bytes, and a terminal does not.
        assert!(cli::stdout_of(&format!("nacelle {logs}")).contains(HOSTILE));
        let terminal = cli::Terminal::open();
        terminal.type_line(&format!("nacelle {logs}"));
        terminal.wait_for(r"\u{1b}\u{7f}\u{85}\u{9b}\u{61c}");
    });
}
