//! Tests of the whole builder. They need no root, and change nothing on the machine.

mod cdi;
mod needs;
mod seccomp;
mod spec;
mod validation;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use protocol::SharedPaths;
use protocol::error::{Code, code_of};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::request::{IdMap, IdRange, Profile, Scope, Volume};
use crate::support::disk;

/// A builder and a request for an ordinary app, which a test may change before it builds.
struct Case {
    builder: Builder,
    app: AppConfig,
    pod: PodConfig,
    flavour: FlavourInfo,
    image: Image,
    volume_images: BTreeMap<String, Arc<Image>>,
    shared_paths: SharedPaths,
    target_pid: Option<i32>,
    /// Holds CDI specs and seccomp profiles.
    scratch: TempDir,
}

impl Case {
    fn new() -> Self {
        let scratch = tempfile::tempdir().unwrap();
        Self {
            builder: builder(scratch.path()),
            app: app(),
            pod: pod(),
            flavour: FlavourInfo::default(),
            image: Image::sample(&json!({"Cmd": ["serve"], "Env": ["FROM=image"]})),
            volume_images: BTreeMap::new(),
            shared_paths: SharedPaths {
                uts_namespace: "/proc/10/ns/uts".into(),
                ipc_namespace: "/proc/10/ns/ipc".into(),
                pid_namespace: "/proc/11/ns/pid".into(),
                user_namespace: "/proc/10/fd/8".into(),
                shm: "/proc/10/fd/9".into(),
            },
            target_pid: None,
            scratch,
        }
    }

    fn request(&self) -> Request<'_> {
        Request {
            id: "app-id",
            app: &self.app,
            pod: &self.pod,
            flavour: &self.flavour,
            image: &self.image,
            volume_images: &self.volume_images,
            pod_id: "pod-id",
            pod_selinux_level: None,
            pod_dir: Path::new("/pod"),
            cgroup: "/pods/web/app-id",
            shared_paths: &self.shared_paths,
            supervisor_pid: Some(10),
            target_pid: self.target_pid,
            has_unified_cgroups: true,
            bundle: Path::new("/pod/apps/app-id"),
            layer_store: Path::new("/layers"),
        }
    }

    fn build(&self) -> Result<PreparedBundle> {
        self.builder.draft(self.request())?.finish()
    }

    /// Returns the final spec as JSON.
    fn spec(&self) -> Value {
        serde_json::to_value(self.build().unwrap().spec).unwrap()
    }

    fn add_volume(&mut self, destination: &str) -> &mut Volume {
        self.app.volumes.push(Volume {
            destination: destination.into(),
            host_path: "/srv/data".into(),
            ..Volume::default()
        });
        self.app.volumes.last_mut().unwrap()
    }

    /// Puts the pod and its app in a user namespace of 65,536 IDs.
    fn use_user_namespace(&mut self) {
        let range = IdRange {
            host: 1 << 20,
            length: 65536,
        };
        let users = Some(IdMap {
            uids: range,
            gids: range,
        });
        self.pod.namespaces.users = users;
        self.app.security.users = users;
    }
}

/// Returns a builder that does not depend on this machine's privileges.
fn builder(cdi_dir: &Path) -> Builder {
    Builder {
        capabilities: AvailableCapabilities::all(),
        seccomp: super::seccomp::Cache::new(SeccompDialect::default()),
        apparmor: apparmor::AppArmor::default(),
        selinux: selinux::SeLinux::probe(false).unwrap(),
        is_rootless: false,
        policy: Policy {
            cdi_dirs: vec![cdi_dir.into()],
            emulate_mknod: true,
            ..Policy::default()
        },
    }
}

fn pod() -> PodConfig {
    let mut pod = PodConfig::default();
    pod.name.name = "web".into();
    pod.name.namespace = "shop".into();
    pod.name.uid = "pod-uid".into();
    pod.hostname = "web".into();
    pod.namespaces.pid = Scope::App;
    pod
}

fn app() -> AppConfig {
    let mut app = AppConfig::default();
    app.name.name = "server".into();
    app.image.as_written = "server:1".into();
    app.security.pid = Scope::App;
    app.security.seccomp = Profile::Default;
    app
}

/// Returns the spec's mount at `destination`, or null.
fn mount_at<'a>(spec: &'a Value, destination: &str) -> &'a Value {
    let mut mounts = spec["mounts"].as_array().unwrap().iter();
    let found = mounts.find(|mount| mount["destination"] == destination);
    found.unwrap_or(&Value::Null)
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, code: Code, text: &str) {
    let Err(error) = result else {
        panic!("there was no error about {text}");
    };
    assert!(format!("{error:#}").contains(text), "{error:#}");
    assert_eq!(code_of(&error), code, "{error:#}");
}
