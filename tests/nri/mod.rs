//! Tests NRI with a plugin that is built on NRI's own Go stub. `twin::nri` compares the events and
//! each kind of adjustment with containerd's.

mod events;
mod failures;
mod refusals;
mod several;
mod updates;

use lab::Node;
use lab::node::is_emulated;

/// Gives plugins as long as a machine that is busy with other tests needs.
fn allow_plugins_time(node: &mut Node) {
    node.restart_daemon(&["--nri-timeout-seconds", "60"]);
}

/// Gives plugins a time that a test can afford to wait out.
fn allow_plugins_little_time(node: &mut Node) {
    let seconds = if is_emulated() { "20" } else { "4" };
    node.restart_daemon(&["--nri-timeout-seconds", seconds]);
}
