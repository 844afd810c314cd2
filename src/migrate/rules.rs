//! Explains the settings that a translation has not taken.

use toml::Value;

use super::plan::{Effect, Plan};
use super::source::{Setting, Source};

/// What to say of some settings.
pub struct Rule {
    /// Keys or tables, separated by spaces. In each, `*` stands for any one name.
    keys: &'static str,
    /// The values, in TOML, that need no remark. Without any, those are the empty values.
    harmless: &'static [&'static str],
    effect: Effect,
    explanation: &'static str,
}

impl Rule {
    pub const fn new(effect: Effect, keys: &'static str, explanation: &'static str) -> Self {
        Self {
            keys,
            harmless: &[],
            effect,
            explanation,
        }
    }

    /// Names the values that need no remark, in place of the empty ones.
    pub const fn unless(mut self, harmless: &'static [&'static str]) -> Self {
        self.harmless = harmless;
        self
    }

    /// Returns how many parts of the setting's key the rule names, if it applies.
    fn depth_in(&self, setting: &Setting) -> Option<usize> {
        self.keys
            .split_whitespace()
            .map(|key| Vec::from_iter(key.split('.')))
            .find(|pattern| setting.is_under(pattern))
            .map(|pattern| pattern.len())
    }

    fn is_harmless(&self, setting: &Setting) -> bool {
        if self.harmless.is_empty() {
            return setting.is_empty();
        }
        let is_its_value = |text: &&str| text.parse::<Value>().as_ref() == Ok(&setting.value);
        self.harmless.iter().any(is_its_value)
    }
}

const UNKNOWN: Rule = Rule::new(Effect::Lost, "", "nacelle has no such setting.");

/// Adds a remark for each setting that is left and whose value is not harmless. The first rule that
/// applies is used. A rule for a table gives one remark for all of it.
pub fn explain_rest(source: Source, rules: &[Rule], plan: &mut Plan) {
    for setting in &source.settings {
        let (rule, depth) = rules
            .iter()
            .find_map(|rule| Some((rule, rule.depth_in(setting)?)))
            .unwrap_or((&UNKNOWN, setting.key.len()));
        if !rule.is_harmless(setting) {
            plan.remark(setting.name_at_depth(depth), rule.effect, rule.explanation);
        }
    }
    plan.sources = source.files;
}
