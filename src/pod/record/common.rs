//! The types that the records of pods and of apps both have.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::stored::{Stored, stored_struct};
use crate::request;

/// Keys and values, such as labels.
pub type Texts = BTreeMap<String, String>;

stored_struct! {
    /// The limits of a pod or an app.
    #[derive(PartialEq)]
    struct Resources for request::Resources {
        cpu_shares: i64,
        cpu_quota: i64,
        cpu_period: i64,
        cpus: String,
        memory_nodes: String,
        memory: i64,
        memory_and_swap: i64,
        oom_score_adj: i64,
        hugepages: BTreeMap<String, u64>,
        unified: Texts,
    }
}

impl Resources {
    /// Returns whether no limit is set.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

stored_struct! {
    /// The parts of an SELinux label.
    struct SeLinuxOptions for request::SeLinuxOptions {
        user: String,
        role: String,
        kind: String,
        level: String,
    }
}

stored_struct! {
    /// The IDs of a user namespace.
    struct IdMap for request::IdMap {
        uids: IdRange,
        gids: IdRange,
    }
}

stored_struct! {
    /// A range of the host's user or group IDs.
    struct IdRange for request::IdRange {
        host: u32,
        length: u32,
    }
}

/// Who shares a namespace.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    #[default]
    Pod,
    App,
    Node,
    Target(String),
    #[serde(untagged)]
    Unknown(Value),
}

impl Stored for Scope {
    type Live = request::Scope;

    fn store(live: &request::Scope) -> Self {
        match live {
            request::Scope::Pod => Self::Pod,
            request::Scope::App => Self::App,
            request::Scope::Node => Self::Node,
            request::Scope::Target(id) => Self::Target(id.clone()),
        }
    }

    fn load(self) -> request::Scope {
        match self {
            Self::Pod | Self::Unknown(_) => request::Scope::Pod,
            Self::App => request::Scope::App,
            Self::Node => request::Scope::Node,
            Self::Target(id) => request::Scope::Target(id),
        }
    }
}
