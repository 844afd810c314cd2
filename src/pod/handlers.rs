//! The names by which a pod can ask for a flavour: its RuntimeClass's handler.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use stage1::refuse;

const BUILT_IN: [&str; 2] = ["", "ns"];

pub struct Handlers(BTreeSet<String>);

impl Handlers {
    /// Each alias is `ALIAS=HANDLER`.
    pub fn new(aliases: &[String]) -> Result<Self> {
        let mut names = BTreeSet::from(BUILT_IN.map(String::from));
        for text in aliases {
            let (alias, handler) = text.split_once('=').unwrap_or_default();
            ensure!(!alias.is_empty(), "the handler alias {text:?} is not ALIAS=HANDLER");
            ensure!(BUILT_IN.contains(&handler), "the handler alias {text} names no handler");
            ensure!(names.insert(alias.into()), "the handler alias {text} is a name that is taken");
        }
        Ok(Self(names))
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.0.iter()
    }

    pub(super) fn check(&self, name: &str) -> Result<()> {
        if !self.0.contains(name) {
            refuse!(InvalidArgument, "there is no runtime handler {name:?}");
        }
        Ok(())
    }
}
