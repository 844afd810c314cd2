//! The CNI plugins with no runtime: what every runtime has to wait for.

use std::io::Write;
use std::process::{Command, Stdio};

use lab::runtime::{bridge, portmap};
use lab::sh;
use serde_json::Value;

use super::work::{in_parallel, repeat, timed};

/// The times of ADD.
pub fn one_at_a_time() -> Vec<f64> {
    repeat(|_| in_bulk(1).0)
}

/// How long this many ADDs take, and their DELs.
pub fn in_bulk(count: usize) -> (f64, f64) {
    let on_namespaces = |verb: &str| {
        sh(&format!(
            "seq -f 'netns {verb} alone-%g' 0 {} | ip -batch -",
            count - 1
        ))
    };
    on_namespaces("add");
    let add = |index| {
        (
            index,
            run(
                "ADD",
                index,
                portmap(),
                &run("ADD", index, bridge(), &Value::Null),
            ),
        )
    };
    let (adds, results) = timed(|| in_parallel(count, add));
    let delete = |(index, result): &(usize, Value)| {
        [portmap(), bridge()].map(|it| run("DEL", *index, it, result))
    };
    let (dels, _) = timed(|| in_parallel(count, |place| delete(&results[place])));
    on_namespaces("delete");
    (adds, dels)
}

fn run(command: &str, index: usize, mut input: Value, previous: &Value) -> Value {
    (input["name"], input["cniVersion"], input["prevResult"]) =
        ("lab".into(), "1.0.0".into(), previous.clone());
    let mut plugin = Command::new(format!("/usr/lib/cni/{}", input["type"].as_str().unwrap()));
    plugin.envs([
        ("CNI_COMMAND", command),
        ("CNI_IFNAME", "eth0"),
        ("CNI_PATH", "/usr/lib/cni"),
    ]);
    plugin
        .env("CNI_CONTAINERID", format!("alone-{index}"))
        .env("CNI_NETNS", format!("/run/netns/alone-{index}"));
    let mut child = plugin
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    child
        .stdin
        .take()
        .unwrap()
        .write_all(input.to_string().as_bytes())
        .unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap_or_default()
}
