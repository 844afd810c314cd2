//! The list of differences that are kept on purpose. `hack/lab/differences.toml` describes its own format.

use std::collections::BTreeSet;
use std::path::PathBuf;

use regex::Regex;
use serde::{Deserialize, Deserializer};

use super::Notes;
use crate::shell::repository;

/// The list takes up the rest of the page after this line.
const MARK_IN_MANUAL: &str = "<!-- The rest of this page is written by `hack/twin docs`, from hack/lab/differences.toml. -->\n";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct List {
    #[serde(default, rename = "difference")]
    differences: Vec<Difference>,
}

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

/// Allows two notes to differ. Every part that it has must match.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    test: Option<Pattern>,
    key: Pattern,
    #[serde(default)]
    when: Vec<Pattern>,
    containerd: Option<Pattern>,
    nacelle: Option<Pattern>,
    /// With this, the values must be equal once each match of it is taken out of them.
    but_for: Option<Fragment>,
    /// The same, but taken out of containerd's value alone: something that containerd grants and nacelle does not.
    only_containerd: Option<Fragment>,
}

/// A regular expression that must match a whole text.
struct Pattern(Regex);

/// A regular expression for a part of a text.
struct Fragment(Regex);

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

/// One key under both runtimes.
struct Pair<'a> {
    test: &'a str,
    facts: &'a BTreeSet<String>,
    key: &'a str,
    nacelle: &'a str,
    containerd: &'a str,
}

impl Rule {
    fn applies_to(&self, pair: &Pair<'_>) -> bool {
        let matches =
            |pattern: &Option<Pattern>, text| pattern.as_ref().is_none_or(|it| it.0.is_match(text));
        let is_fact = |pattern: &Pattern| pair.facts.iter().any(|fact| pattern.0.is_match(fact));
        self.key.0.is_match(pair.key)
            && matches(&self.test, pair.test)
            && matches(&self.containerd, pair.containerd)
            && matches(&self.nacelle, pair.nacelle)
            && self.when.iter().all(is_fact)
    }
}

impl List {
    pub fn load() -> Self {
        Self::parse(
            &std::fs::read_to_string(repository().join("hack/lab/differences.toml")).unwrap(),
        )
    }

    fn parse(text: &str) -> Self {
        toml::from_str(text).unwrap_or_else(|error| panic!("read the list of differences: {error}"))
    }

    /// A paragraph for each difference that is not listed, and for each value of nacelle's that is not the expected one.
    /// The first line of a paragraph is its key.
    pub fn unlisted(&self, test: &str, nacelle: &Notes, containerd: &Notes) -> Vec<String> {
        let keys: BTreeSet<_> = nacelle
            .values
            .keys()
            .chain(containerd.values.keys())
            .collect();
        let mut found = Vec::new();
        for key in keys {
            if nacelle.get(key) == containerd.get(key) && !nacelle.expected.contains_key(key) {
                continue;
            }
            let pair = Pair {
                test,
                facts: &nacelle.facts,
                key,
                nacelle: nacelle.get(key),
                containerd: containerd.get(key),
            };
            let mut values = format!(
                "{key}\n  containerd: {:?}\n  nacelle:    {:?}",
                pair.containerd, pair.nacelle
            );
            if nacelle.remarks.is_empty() != containerd.remarks.is_empty() {
                values += &format!("\n  the error:  {}{}", nacelle.remarks, containerd.remarks);
            }
            match nacelle.expected.get(key) {
                Some(right) if right != pair.nacelle => {
                    found.push(format!("{values}\n  expected:   {right:?}"))
                }
                _ if pair.nacelle == pair.containerd || self.allows(&pair) => {}
                _ => found.push(values),
            }
        }
        found
    }

    fn allows(&self, pair: &Pair<'_>) -> bool {
        let (mut nacelle, mut containerd) = (pair.nacelle.to_owned(), pair.containerd.to_owned());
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
            }
            for Fragment(fragment) in rule.but_for.iter().chain(&rule.only_containerd) {
                containerd = fragment.replace_all(&containerd, "").into();
            }
        }
        nacelle == containerd
    }

    /// The page of the manual that shows the list, and the text that it should have.
    pub fn in_manual(&self) -> (PathBuf, String) {
        let path = repository().join("docs/from-containerd.md");
        let page = std::fs::read_to_string(&path).unwrap();
        let (before, _) = page
            .split_once(MARK_IN_MANUAL)
            .expect("the page has no mark for the list");
        (
            path,
            format!("{before}{MARK_IN_MANUAL}{}", self.to_markdown()),
        )
    }

    /// A table for each area.
    fn to_markdown(&self) -> String {
        let mut areas: Vec<&str> = Vec::new();
        for difference in &self.differences {
            if !areas.contains(&difference.area.as_str()) {
                areas.push(&difference.area);
            }
        }
        let mut text = String::new();
        for area in areas {
            text += &format!(
                "\n### {area}\n\n| subject | containerd | nacelle | why |\n|---|---|---|---|\n"
            );
            for Difference {
                subject,
                containerd,
                nacelle,
                why,
                ..
            } in self.differences.iter().filter(|it| it.area == area)
            {
                let cells = [subject, containerd, nacelle, why]
                    .map(|cell| cell.replace('\n', " ").replace('|', "\\|"));
                text += &format!("| {} |\n", cells.join(" | "));
            }
        }
        text
    }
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
        let (values, expected) = (
            [("id".into(), "0".into())].into(),
            [("id".into(), "1000".into())].into(),
        );
        let notes = Notes {
            values,
            expected,
            ..Notes::default()
        };
        assert_eq!(List::parse(LIST).unlisted("test", &notes, &notes).len(), 1);
    }
}
