//! The rules that say which notes a listed difference covers.

use std::collections::BTreeSet;

use regex::Regex;
use serde::{Deserialize, Deserializer};

/// A rule that allows the two values of a note to differ. Each of its patterns must match.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Rule {
    test: Option<Pattern>,
    key: Pattern,
    #[serde(default)]
    when: Vec<Pattern>,
    containerd: Option<Pattern>,
    nacelle: Option<Pattern>,
    /// If this is set, the values must be equal once its matches are removed from both.
    pub(super) but_for: Option<Fragment>,
    /// This is like `but_for`, but its matches are removed only from containerd's value. It stands
    /// for something that containerd grants and nacelle does not.
    pub(super) only_containerd: Option<Fragment>,
}

/// A regular expression that must match a whole text.
struct Pattern(Regex);

/// A regular expression for a part of a text.
pub(super) struct Fragment(pub(super) Regex);

impl<'de> Deserialize<'de> for Pattern {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        Regex::new(&format!("^(?s:{text})$"))
            .map(Self)
            .map_err(serde::de::Error::custom)
    }
}

impl<'de> Deserialize<'de> for Fragment {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Regex::new(&String::deserialize(deserializer)?)
            .map(Self)
            .map_err(serde::de::Error::custom)
    }
}

/// The values of one note under both runtimes, with the test and the facts that it belongs to.
pub(super) struct Pair<'a> {
    pub(super) test: &'a str,
    pub(super) facts: &'a BTreeSet<String>,
    pub(super) key: &'a str,
    pub(super) nacelle: &'a str,
    pub(super) containerd: &'a str,
}

impl Rule {
    /// Returns whether all of the rule's patterns match.
    pub(super) fn applies_to(&self, pair: &Pair<'_>) -> bool {
        let is_fact = |pattern: &Pattern| pair.facts.iter().any(|fact| pattern.0.is_match(fact));
        self.key.0.is_match(pair.key)
            && matches_if_given(&self.test, pair.test)
            && matches_if_given(&self.containerd, pair.containerd)
            && matches_if_given(&self.nacelle, pair.nacelle)
            && self.when.iter().all(is_fact)
    }
}

fn matches_if_given(pattern: &Option<Pattern>, text: &str) -> bool {
    match pattern {
        Some(Pattern(regex)) => regex.is_match(text),
        None => true,
    }
}
