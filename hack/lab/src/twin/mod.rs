//! The twin suite sends the same requests to nacelle and to containerd with runc, each in a fresh
//! node, and compares what can be observed of them. A difference fails the test unless
//! `hack/lab/differences.toml` lists it.
//!
//! Each test runs three times. The outer run starts the two nodes. In each node the same test runs
//! again, as an inner run, which calls that node's runtime and prints its observations as notes.
//! The outer run then compares the two sets of notes.

pub mod differences;
pub mod generated;
mod host_mounts;
mod inside;
mod mounts;
mod nodes;
mod notes;
mod side;

use self::differences::List;
use self::nodes::Nodes;
pub use self::notes::Notes;
pub use self::side::Side;

/// Runs `case` against each runtime, and fails if their notes differ in a way that is not listed.
pub fn twin(case: impl FnOnce(&mut Side)) {
    if let Some(runtime) = nodes::runtime_of_this_node() {
        let mut side = Side::start(runtime);
        case(&mut side);
        nodes::send(&side.take_notes());
        side.finish();
        return;
    }

    let mut nodes = Nodes::start();
    let (nacelle, containerd) = nodes.receive();
    let unlisted = List::load().unlisted(&nodes::test_name(), &nacelle, &containerd);
    assert!(
        unlisted.is_empty(),
        "nacelle differs from containerd:\n{}",
        unlisted.join("\n")
    );
    nodes.finish();
}
