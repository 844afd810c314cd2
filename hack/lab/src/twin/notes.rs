//! What a case has seen of one runtime.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// What stands for a note that only the other runtime has.
pub const ABSENT: &str = "(absent)";

/// Values by key. A key names one small thing, so that a listed difference hides nothing else.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Notes {
    pub values: BTreeMap<String, String>,
    /// The right values for some of the keys. Only nacelle is held to them.
    pub expected: BTreeMap<String, String>,
    /// What is true of the case's input, such as `privileged`. The list of differences can ask for these.
    pub facts: BTreeSet<String>,
    /// The runtime's error messages. They are not compared, but shown beside a difference in the outcome.
    pub remarks: String,
}

impl Notes {
    /// Each key may be noted once.
    #[track_caller]
    pub fn add(&mut self, key: impl Into<String>, value: impl ToString) {
        let key = key.into();
        assert!(!self.values.contains_key(&key), "{key:?} was noted twice");
        self.values.insert(key, value.to_string());
    }

    pub fn get(&self, key: &str) -> &str {
        self.values.get(key).map_or(ABSENT, String::as_str)
    }
}
