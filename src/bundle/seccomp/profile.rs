//! The JSON of a profile: the OCI form, and what Docker adds to it.

use serde::Deserialize;
use serde::de::IgnoredAny;

/// A whole seccomp profile.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Profile {
    pub default_action: String,
    pub default_errno_ret: Option<u32>,
    pub architectures: Vec<String>,
    /// The filter's flags. An empty list sets none, whereas a missing list sets the default ones.
    pub flags: Option<Vec<String>>,
    pub syscalls: Vec<Rule>,
    /// Docker's addition: the further architectures to cover on each native one.
    pub arch_map: Vec<Family>,
    /// This key changes nothing. It is listed so that it causes no warning.
    #[serde(rename = "defaultErrno")]
    pub _default_errno_name: IgnoredAny,
}

/// An architecture, and the others whose programs it can run.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Family {
    pub architecture: String,
    pub sub_architectures: Vec<String>,
}

/// An action for some system calls.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rule {
    pub names: Vec<String>,
    pub action: String,
    pub errno_ret: Option<u32>,
    pub args: Vec<Comparison>,
    /// Docker's addition: the name of a single call.
    pub name: String,
    /// Docker's addition: the rule applies only if all of this holds.
    pub includes: Condition,
    /// Docker's addition: the rule applies only if none of this holds.
    pub excludes: Condition,
    /// This key and the next change nothing. They are listed so that they cause no warning.
    #[serde(rename = "comment")]
    pub _comment: IgnoredAny,
    #[serde(rename = "errno")]
    pub _errno_name: IgnoredAny,
}

/// A test of one argument of a call.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Comparison {
    pub index: u32,
    pub value: u64,
    /// For a masked comparison, the expected result. `value` is then the mask.
    pub value_two: u64,
    pub op: String,
}

/// The properties of the app and the node that a rule depends on.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    pub caps: Vec<String>,
    /// Architectures in Go's spelling, such as `amd64`.
    pub arches: Vec<String>,
    pub min_kernel: Option<String>,
}

/// Returns whether the action lets a call go ahead. `SCMP_ACT_TRACE` does not count, as the call
/// fails unless the process has a tracer.
pub fn permits(action: &str) -> bool {
    matches!(action, "SCMP_ACT_ALLOW" | "SCMP_ACT_LOG")
}

/// Returns whether the action could let a call go ahead, if only with a tracer's consent.
pub fn may_permit(action: &str) -> bool {
    permits(action) || action == "SCMP_ACT_TRACE"
}
