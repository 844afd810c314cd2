//! Holds what a case has observed of one runtime.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// The value that stands for a note which only the other runtime has.
pub const ABSENT: &str = "(absent)";

/// The observations of one case under one runtime.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Notes {
    /// The observed values, by key. A key names one small thing, so that a listed difference hides
    /// nothing else.
    pub values: BTreeMap<String, String>,
    /// The correct values for some of the keys. Only nacelle's values are checked against them.
    pub expected: BTreeMap<String, String>,
    /// Statements about the case's input, such as `privileged`. A rule in the list of differences
    /// can require them.
    pub facts: BTreeSet<String>,
    /// The runtime's error messages. They are not compared, but are shown beside a difference if
    /// only one runtime has any.
    pub remarks: String,
}

impl Notes {
    /// Adds a note, and panics if its key has been noted already.
    #[track_caller]
    pub fn add(&mut self, key: impl Into<String>, value: impl ToString) {
        let key = key.into();
        assert!(!self.values.contains_key(&key), "{key:?} was noted twice");
        self.values.insert(key, value.to_string());
    }

    /// Returns the value of a note, or `(absent)` if there is no such note.
    pub fn get(&self, key: &str) -> &str {
        self.values.get(key).map_or(ABSENT, String::as_str)
    }
}
