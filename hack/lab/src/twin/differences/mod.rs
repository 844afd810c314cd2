//! Compares two sets of notes against the list of differences that are kept on purpose. That list
//! is `hack/lab/differences.toml`, which describes its own format.

mod manual;
mod rule;

use std::collections::BTreeSet;

use serde::Deserialize;

use self::rule::{Fragment, Pair, Rule};
use super::Notes;
use crate::shell::repository;

/// The differences from containerd that nacelle keeps on purpose.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct List {
    #[serde(default, rename = "difference")]
    differences: Vec<Difference>,
}

/// One entry of the list. Its texts make a row in the manual, and its rules say which notes it
/// covers.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Difference {
    area: String,
    subject: String,
    containerd: String,
    nacelle: String,
    why: String,
    #[serde(default)]
    allows: Vec<Rule>,
}

impl List {
    /// Reads the list from the repository.
    pub fn load() -> Self {
        Self::parse(
            &std::fs::read_to_string(repository().join("hack/lab/differences.toml")).unwrap(),
        )
    }

    fn parse(text: &str) -> Self {
        toml::from_str(text).unwrap_or_else(|error| panic!("read the list of differences: {error}"))
    }

    /// Returns a paragraph for each difference that is not listed, and for each value of nacelle's
    /// that is not the expected one. The first line of a paragraph is the note's key.
    pub fn unlisted(&self, test: &str, nacelle: &Notes, containerd: &Notes) -> Vec<String> {
        let keys: BTreeSet<_> = nacelle
            .values
            .keys()
            .chain(containerd.values.keys())
            .collect();
        let mut found = Vec::new();
        for key in keys {
            let pair = Pair {
                test,
                facts: &nacelle.facts,
                key,
                nacelle: nacelle.get(key),
                containerd: containerd.get(key),
            };
            if let Some(expected) = nacelle.expected.get(key)
                && expected != pair.nacelle
            {
                let values = describe(&pair, nacelle, containerd);
                found.push(format!("{values}\n  expected:   {expected:?}"));
            } else if pair.nacelle != pair.containerd && !self.allows(&pair) {
                found.push(describe(&pair, nacelle, containerd));
            }
        }
        found
    }

    /// Returns whether the rules allow the two values to differ. Several rules may each account for
    /// a part of the difference.
    fn allows(&self, pair: &Pair<'_>) -> bool {
        let mut nacelle = pair.nacelle.to_owned();
        let mut containerd = pair.containerd.to_owned();
        let rules = self
            .differences
            .iter()
            .flat_map(|difference| &difference.allows);
        for rule in rules.filter(|rule| rule.applies_to(pair)) {
            if rule.but_for.is_none() && rule.only_containerd.is_none() {
                return true;
            }
            if let Some(Fragment(fragment)) = &rule.but_for {
                nacelle = fragment.replace_all(&nacelle, "").into();
                containerd = fragment.replace_all(&containerd, "").into();
            }
            if let Some(Fragment(fragment)) = &rule.only_containerd {
                containerd = fragment.replace_all(&containerd, "").into();
            }
        }
        nacelle == containerd
    }
}

/// Shows a note's key and both of its values. If only one runtime has reported an error, it shows
/// that too.
fn describe(pair: &Pair<'_>, nacelle: &Notes, containerd: &Notes) -> String {
    let mut text = format!(
        "{}\n  containerd: {:?}\n  nacelle:    {:?}",
        pair.key, pair.containerd, pair.nacelle
    );
    if nacelle.remarks.is_empty() != containerd.remarks.is_empty() {
        text += &format!("\n  the error:  {}{}", nacelle.remarks, containerd.remarks);
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIST: &str = "[[difference]]
        area = 'a'
        subject = 's'
        containerd = 'c'
        nacelle = 'n'
        why = 'w'
        allows = [
            { key = 'root', but_for = ',volatile' },
            { key = 'code', when = ['odd'], containerd = 'Unknown' },
            { key = 'held', only_containerd = 'CHOWN ' },
        ]";

    fn differs(key: &str, containerd: &str, nacelle: &str, facts: &[&str]) -> bool {
        let notes = |value: &str| Notes {
            values: [(key.into(), value.into())].into(),
            facts: facts.iter().map(ToString::to_string).collect(),
            ..Notes::default()
        };
        !List::parse(LIST)
            .unlisted("test", &notes(nacelle), &notes(containerd))
            .is_empty()
    }

    #[test]
    fn a_rule_allows_what_it_names_and_no_more() {
        assert!(!differs("root", "rw", "rw,volatile", &[]));
        assert!(differs("root", "rw", "rw,nodev,volatile", &[]));
        assert!(differs("rootfs", "rw", "rw,volatile", &[]));
        assert!(!differs("code", "Unknown", "NotFound", &["odd"]));
        assert!(differs("code", "Unknown", "NotFound", &[]));
        assert!(differs("code", "Ok", "NotFound", &["odd"]));
        assert!(!differs("held", "CHOWN KILL ", "KILL ", &[]));
        assert!(differs("held", "KILL ", "CHOWN KILL ", &[]));
    }

    #[test]
    fn the_manual_shows_the_list() {
        let (path, text) = List::load().in_manual();
        if std::env::var_os("NACELLE_WRITE_MANUAL").is_some() {
            std::fs::write(&path, &text).unwrap();
        }
        assert!(
            std::fs::read_to_string(path).unwrap() == text,
            "the list has changed; run hack/twin docs"
        );
    }

    #[test]
    fn a_wrong_value_fails_even_if_both_runtimes_give_it() {
        let notes = Notes {
            values: [("id".into(), "0".into())].into(),
            expected: [("id".into(), "1000".into())].into(),
            ..Notes::default()
        };
        assert_eq!(List::parse(LIST).unlisted("test", &notes, &notes).len(), 1);
    }
}
