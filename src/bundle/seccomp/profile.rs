//! The JSON of a profile: the OCI form, and what Docker adds to it.

use serde::Deserialize;
use serde::de::IgnoredAny;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Profile {
    pub default_action: String,
    pub default_errno_ret: Option<u32>,
    pub architectures: Vec<String>,
    /// An empty list is not the same as none.
    pub flags: Option<Vec<String>>,
    pub syscalls: Vec<Rule>,
    /// Docker's.
    pub arch_map: Vec<Family>,
    /// Keys that change nothing, and need no warning.
    #[serde(rename = "defaultErrno")]
    pub _default_errno_name: IgnoredAny,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Family {
    pub architecture: String,
    pub sub_architectures: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rule {
    pub names: Vec<String>,
    pub action: String,
    pub errno_ret: Option<u32>,
    pub args: Vec<Comparison>,
    /// These three are Docker's.
    pub name: String,
    pub includes: Condition,
    pub excludes: Condition,
    /// Keys that change nothing, and need no warning.
    #[serde(rename = "comment")]
    pub _comment: IgnoredAny,
    #[serde(rename = "errno")]
    pub _errno_name: IgnoredAny,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Comparison {
    pub index: u32,
    pub value: u64,
    pub value_two: u64,
    pub op: String,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    pub caps: Vec<String>,
    /// In Go's spelling.
    pub arches: Vec<String>,
    pub min_kernel: Option<String>,
}

/// Whether a call that meets the action goes ahead. Under `SCMP_ACT_TRACE` it fails, unless the process has a tracer.
pub fn permits(action: &str) -> bool {
    matches!(action, "SCMP_ACT_ALLOW" | "SCMP_ACT_LOG")
}

/// Whether a call that meets the action could go ahead, if only with a tracer's consent.
pub fn may_permit(action: &str) -> bool {
    permits(action) || action == "SCMP_ACT_TRACE"
}
