//! The JSON of a profile: the OCI form, with Docker's `archMap`, `includes` and `excludes`.

use serde::Deserialize;

use crate::support::number::version;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Profile {
    pub default_action: String,
    pub default_errno_ret: Option<i32>,
    pub architectures: Option<Vec<String>>,
    pub arch_map: Option<Vec<Family>>,
    pub flags: Option<Vec<String>>,
    pub syscalls: Option<Vec<Rule>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Family {
    pub architecture: String,
    pub sub_architectures: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rule {
    pub name: Option<String>,
    pub names: Option<Vec<String>>,
    pub action: String,
    pub errno_ret: Option<i32>,
    pub args: Option<Vec<Comparison>>,
    pub includes: Option<Condition>,
    pub excludes: Option<Condition>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Comparison {
    pub index: u32,
    #[serde(default)]
    pub value: u64,
    #[serde(default)]
    pub value_two: u64,
    pub op: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    pub caps: Vec<String>,
    /// In Go's spelling.
    pub arches: Vec<String>,
    pub min_kernel: Option<String>,
}

impl Rule {
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.name.iter().chain(self.names.iter().flatten())
    }

    /// All that it includes must hold, and nothing that it excludes.
    pub fn applies(&self, capabilities: &[String], architecture: &str, kernel: &str) -> bool {
        let has_kernel = |minimum: &String| version(kernel) >= version(minimum);
        let is_native = |name: &String| name == architecture;
        let included = self.includes.as_ref().is_none_or(|it| {
            it.caps.iter().all(|name| capabilities.contains(name))
                && (it.arches.is_empty() || it.arches.iter().any(is_native))
                && it.min_kernel.iter().all(has_kernel)
        });
        let excluded = self.excludes.as_ref().is_some_and(|it| {
            it.caps.iter().any(|name| capabilities.contains(name))
                || it.arches.iter().any(is_native)
                || it.min_kernel.iter().any(has_kernel)
        });
        included && !excluded
    }
}
