//! Times the CNI plugins without a runtime. Every runtime has to wait at least that long for them.

use std::io::Write;
use std::process::{Command, Stdio};

use lab::runtime::{bridge, portmap};
use lab::sh;
use serde_json::Value;

use super::work::{in_parallel, repeat, time_of, timed};

/// How long the plugins take for a number of network namespaces, in milliseconds.
pub struct Times {
    /// The time until all ADDs are done.
    pub adds: f64,
    /// The time until all DELs are done.
    pub dels: f64,
}

/// Returns samples of the time that ADD takes for one namespace.
pub fn one_at_a_time() -> Vec<f64> {
    repeat(|_| in_bulk(1).adds)
}

/// Times ADD for `count` namespaces in parallel, and then DEL.
pub fn in_bulk(count: usize) -> Times {
    change_namespaces("add", count);
    // The results come in any order, so each keeps its namespace's index.
    let (adds, results) = timed(|| in_parallel(count, |index| (index, add(index))));
    let dels = time_of(|| {
        in_parallel(count, |position| {
            let (index, result) = &results[position];
            delete(*index, result);
        })
    });
    change_namespaces("delete", count);
    Times { adds, dels }
}

/// Runs `ip netns VERB` for each of the namespaces.
fn change_namespaces(verb: &str, count: usize) {
    let last = count - 1;
    sh(&format!(
        "seq -f 'netns {verb} alone-%g' 0 {last} | ip -batch -"
    ));
}

fn add(index: usize) -> Value {
    let result = run_plugin("ADD", index, bridge(), &Value::Null);
    run_plugin("ADD", index, portmap(), &result)
}

fn delete(index: usize, result: &Value) {
    for plugin in [portmap(), bridge()] {
        run_plugin("DEL", index, plugin, result);
    }
}

/// Runs one plugin on the namespace with this index, and returns its result.
fn run_plugin(command: &str, index: usize, mut config: Value, previous: &Value) -> Value {
    config["name"] = "lab".into();
    config["cniVersion"] = "1.0.0".into();
    config["prevResult"] = previous.clone();
    let program = format!("/usr/lib/cni/{}", config["type"].as_str().unwrap());
    let mut child = Command::new(program)
        .env("CNI_COMMAND", command)
        .env("CNI_IFNAME", "eth0")
        .env("CNI_PATH", "/usr/lib/cni")
        .env("CNI_CONTAINERID", format!("alone-{index}"))
        .env("CNI_NETNS", format!("/run/netns/alone-{index}"))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();

    let mut stdin = child.stdin.take().unwrap();
    stdin.write_all(config.to_string().as_bytes()).unwrap();
    drop(stdin);
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap_or_default()
}
