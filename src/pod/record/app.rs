//! The format of `app.json`.
//!
//! A value that only a later release knows is read as the default. For kubelet's apps that is safe,
//! since their bundles are never built again. The next attempt of one of the command line's apps is
//! built from the request in its record, and so gets the default.

use std::collections::BTreeMap;
use std::ops::Not;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Value, to_value};

use super::common::{IdMap, Resources, Scope, SeLinuxOptions, Texts};
use super::stored::{Stored, stored_struct};
use crate::image::Digest;
use crate::support::{disk, text};
use crate::{bundle, request};

/// What is kept on disk about an app, apart from its status. [`App`](crate::pod::App) describes the
/// other fields.
#[derive(Serialize, Deserialize)]
pub struct AppRecord {
    pub created_at: i64,
    pub config: AppConfig,
    /// The current limits, if a resize or an NRI plugin has changed those of the request.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resized: Option<Resources>,
    pub image_id: Digest,
    /// The image's configuration, with which the app can be exported after the image is removed.
    /// Release 0.1.0 does not store it, and drops it when it resizes the app.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image_config_base64: Option<String>,
    pub image_tag: Option<String>,
    pub image_digest: Option<String>,
    /// The layers of the app's image and image volumes. They stay on disk as long as the app does.
    pub layers: Vec<Digest>,
    pub volume_images: BTreeMap<String, Digest>,
    pub identity: Identity,
    pub stop_signal: i32,
    /// The filesystem project whose quota limits the app's writable directories.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub project: Option<u32>,
}

impl AppRecord {
    /// Returns the path of the record in an app's bundle.
    pub fn path(bundle: &Path) -> PathBuf {
        bundle.join("app.json")
    }

    /// Reads the record in an app's bundle.
    pub fn read(bundle: &Path) -> Result<Self> {
        text::read_json(&Self::path(bundle))
    }

    /// Writes the whole record, which only the daemon that creates the app may do.
    pub fn write(&self, bundle: &Path) -> Result<()> {
        disk::save(&Self::path(bundle), self)
    }

    /// Records an app's new limits.
    pub fn set_resources(bundle: &Path, resources: &request::Resources) -> Result<()> {
        let resized = to_value(Resources::store(resources))?;
        super::replace_values(&Self::path(bundle), vec![(&["resized"], resized)])
    }
}

stored_struct! {
    /// The request that made an app.
    struct AppConfig for request::AppConfig {
        name: AppName,
        image: ImageName,
        labels: Texts,
        annotations: Texts,
        command: Vec<String>,
        args: Vec<String>,
        working_directory: String,
        env: Vec<Variable>,
        volumes: Vec<Volume>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        tmpfs: Vec<Tmpfs>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pids_limit: Option<i64>,
        devices: Vec<Device>,
        cdi_devices: Vec<String>,
        log_path: String,
        stdin: bool,
        stdin_once: bool,
        terminal: bool,
        stop_signal: Option<i32>,
        resources: Resources,
        security: Security,
        pod_is_privileged: bool,
        by_cli: bool,
    }
}

stored_struct! {
    /// The caller's name for an app.
    struct AppName for request::AppName {
        name: String,
        attempt: u32,
    }
}

stored_struct! {
    /// The two names by which a request refers to an image.
    struct ImageName for request::ImageName {
        reference: String,
        as_written: String,
    }
}

stored_struct! {
    /// A path of the host, or an image, that is mounted in an app.
    struct Volume for request::Volume {
        destination: String,
        host_path: String,
        image: Option<ImageName>,
        image_sub_path: String,
        read_only: bool,
        recursive_read_only: bool,
        propagation: Propagation,
        options: Vec<String>,
        relabel: bool,
        #[serde(skip_serializing_if = "Not::not")]
        shares_label: bool,
        id_map: Option<IdMap>,
    }
}

stored_struct! {
    /// A filesystem in memory that an app has to itself.
    struct Tmpfs for request::Tmpfs {
        destination: String,
        options: Vec<String>,
    }
}

stored_struct! {
    /// A device of the host that an app gets.
    struct Device for request::Device {
        destination: String,
        host_path: String,
        permissions: String,
    }
}

stored_struct! {
    /// Who an app runs as, and how it is confined.
    struct Security for request::Security {
        privileged: bool,
        pid: Scope,
        users: Option<IdMap>,
        user: Option<String>,
        group: Option<u32>,
        groups: Vec<u32>,
        strict_groups: bool,
        add_capabilities: Vec<String>,
        drop_capabilities: Vec<String>,
        ambient_capabilities: Vec<String>,
        no_new_privileges: bool,
        readonly_root: bool,
        masked_paths: Vec<String>,
        readonly_paths: Vec<String>,
        seccomp: Profile,
        apparmor: Option<Profile>,
        selinux: SeLinuxOptions,
        #[serde(skip_serializing_if = "Option::is_none")]
        own_cgroup_namespace: Option<bool>,
        #[serde(skip_serializing_if = "Option::is_none")]
        writable_cgroup: Option<bool>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        ulimits: Vec<Ulimit>,
    }
}

stored_struct! {
    /// A limit on each of an app's processes.
    struct Ulimit for request::Ulimit {
        name: String,
        soft: i64,
        hard: i64,
    }
}

stored_struct! {
    /// The user and the groups that an app runs as.
    struct Identity for bundle::Identity {
        uid: u32,
        gid: u32,
        groups: Vec<u32>,
        home: String,
    }
}

/// The name and the value of an environment variable.
#[derive(Serialize, Deserialize)]
struct Variable(String, VariableValue);

/// A string, or a list of bytes if the value is not UTF-8.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum VariableValue {
    Text(String),
    Bytes(Vec<u8>),
}

impl Stored for Variable {
    type Live = (String, request::EnvValue);

    fn store((name, value): &Self::Live) -> Self {
        let value = match value {
            request::EnvValue::Text(text) => VariableValue::Text(text.clone()),
            request::EnvValue::Bytes(bytes) => VariableValue::Bytes(bytes.clone()),
        };
        Self(name.clone(), value)
    }

    fn load(self) -> Self::Live {
        let value = match self.1 {
            VariableValue::Text(text) => request::EnvValue::Text(text),
            VariableValue::Bytes(bytes) => request::EnvValue::Bytes(bytes),
        };
        (self.0, value)
    }
}

/// The directions in which mounts pass between the host and an app.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Propagation {
    #[default]
    Private,
    FromHost,
    Bidirectional,
    #[serde(untagged)]
    Unknown(Value),
}

impl Stored for Propagation {
    type Live = request::Propagation;

    fn store(live: &request::Propagation) -> Self {
        match live {
            request::Propagation::Private => Self::Private,
            request::Propagation::FromHost => Self::FromHost,
            request::Propagation::Bidirectional => Self::Bidirectional,
        }
    }

    fn load(self) -> request::Propagation {
        match self {
            Self::Private | Self::Unknown(_) => request::Propagation::Private,
            Self::FromHost => request::Propagation::FromHost,
            Self::Bidirectional => request::Propagation::Bidirectional,
        }
    }
}

/// A choice of seccomp or AppArmor profile.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Profile {
    #[default]
    Unconfined,
    Default,
    Local(String),
    #[serde(untagged)]
    Unknown(Value),
}

impl Stored for Profile {
    type Live = request::Profile;

    fn store(live: &request::Profile) -> Self {
        match live {
            request::Profile::Unconfined => Self::Unconfined,
            request::Profile::Default => Self::Default,
            request::Profile::Local(name) => Self::Local(name.clone()),
        }
    }

    fn load(self) -> request::Profile {
        match self {
            Self::Unconfined => request::Profile::Unconfined,
            Self::Default | Self::Unknown(_) => request::Profile::Default,
            Self::Local(name) => request::Profile::Local(name),
        }
    }
}
