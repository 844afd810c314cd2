//! The entry points for `hack/fuzz` and `tests/parsers.rs`.

use crate::{image, stream};

/// A function that takes any bytes, and panics only if nacelle has a bug.
pub type Target = fn(&[u8]);

/// Every target, with the name of its directory in `fuzz/seeds`.
pub const TARGETS: [(&str, Target); 5] = [
    ("accounts", image::fuzzing::accounts),
    ("layers", image::fuzzing::layers),
    ("protocols", stage1::fuzzing::protocols),
    ("references", image::fuzzing::references),
    ("spdy", stream::fuzz_spdy),
];
