//! The ways in for `hack/fuzz` and `tests/parsers.rs`. Each takes any bytes, and panics only on a fault of ours.

use crate::{image, stream};

pub type Target = fn(&[u8]);

/// By their directories in `fuzz/seeds`.
pub const TARGETS: [(&str, Target); 5] = [
    ("accounts", image::fuzzing::accounts),
    ("layers", image::fuzzing::layers),
    ("protocols", stage1::fuzzing::protocols),
    ("references", image::fuzzing::references),
    ("spdy", stream::fuzz_spdy),
];
