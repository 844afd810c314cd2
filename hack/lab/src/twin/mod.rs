//! The twin suite: the same requests go to nacelle and to containerd with runc, each in a fresh node, and all that can be
//! seen of them is compared. A difference fails the test unless `hack/lab/differences.toml` lists it.
//!
//! A test runs three times. The outer run starts the two nodes and compares. In each node the same test runs again, talks
//! to that node's runtime, and prints its notes.

pub mod differences;
pub mod generated;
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
        return side.finish();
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
