//! Describes apps as containerd's containers, and each pod's supervisor as its pause container.

use std::sync::Arc;

use anyhow::Result;
use protocol::error::OrAbsent;
use protocol::{bundle, error_with_code};
use serde_json::json;

use super::api::process::Status;
use super::api::{self, GetRequest};
use crate::pod::metrics::SUPERVISORS_IMAGE;
use crate::pod::{App, Index, Pod};
use crate::request::Labels;
use crate::support::id;

/// cAdvisor reports network traffic only for a container whose kind is `sandbox`.
const KIND_LABEL: &str = "io.cri-containerd.kind";
const SPEC_TYPE: &str = "types.containerd.io/opencontainers/runtime-spec/1/Spec";
const NANOS: i64 = 1_000_000_000;

enum Found {
    Pod(Arc<Pod>),
    App(Arc<App>),
}

/// Returns the version, which says that this is not containerd.
pub fn version(_: &Index, _: api::Empty) -> Result<api::VersionResponse> {
    Ok(api::VersionResponse {
        version: format!("nacelle {}", env!("CARGO_PKG_VERSION")),
    })
}

/// Describes a pod or an app. kubelet would crash on an answer without a spec.
pub fn container(
    index: &Index,
    GetRequest { id }: GetRequest,
) -> Result<api::GetContainerResponse> {
    let container = match find(index, &id)? {
        Found::Pod(pod) => api::Container {
            labels: with_kind(&pod.config.labels, "sandbox"),
            image: SUPERVISORS_IMAGE.into(),
            spec: Some(spec(json!({"process": {}}).to_string().into_bytes())),
            created_at: Some(timestamp(pod.created_at)),
            id,
        },
        Found::App(app) => {
            let json = std::fs::read(app.bundle().join(bundle::CONFIG)).or_absent()?;
            api::Container {
                labels: with_kind(&app.config.labels, "container"),
                image: app.image_name(),
                spec: Some(spec(json.ok_or_else(|| not_found("container", &id))?)),
                created_at: Some(timestamp(app.created_at)),
                id,
            }
        }
    };
    Ok(api::GetContainerResponse {
        container: Some(container),
    })
}

/// Describes a supervisor's process, or an app's first one. An app that has not started yet is not
/// found, so that cAdvisor asks again.
pub fn task(index: &Index, GetRequest { id }: GetRequest) -> Result<api::GetTaskResponse> {
    let (status, pid, exit_code) = match find(index, &id)? {
        Found::Pod(pod) => match pod.supervisor_pid() {
            Some(pid) => (Status::Running, pid, 0),
            None if pod.is_ready() => return Err(not_found("task", &id)),
            None => (Status::Stopped, 0, 0),
        },
        Found::App(app) => match app.status() {
            now if now.has_exited() => (Status::Stopped, 0, now.exit_code),
            now if now.is_running() => (Status::Running, now.pid, 0),
            _ => return Err(not_found("task", &id)),
        },
    };
    Ok(api::GetTaskResponse {
        process: Some(api::Process {
            container_id: id.clone(),
            id,
            pid: pid.unsigned_abs(),
            status: status.into(),
            exit_status: exit_code.unsigned_abs(),
        }),
    })
}

/// Looks up one of kubelet's pods or apps by its whole ID.
fn find(index: &Index, id: &str) -> Result<Found> {
    if id::is_valid(id) {
        // A pod is listed before it stops counting as starting, so this order cannot miss it.
        let pod = match index.starting_pod(id) {
            Some(pod) => Some(pod),
            None => index.find_pod(id)?,
        };
        if let Some(pod) = pod
            && !pod.config.by_cli
        {
            return Ok(Found::Pod(pod));
        }
        if let Some(app) = index.find_app(id)?
            && !app.config.by_cli
        {
            return Ok(Found::App(app));
        }
    }
    Err(not_found("container", id))
}

fn not_found(kind: &str, id: &str) -> anyhow::Error {
    error_with_code!(NotFound, "{kind} {id:.64} not found")
}

fn with_kind(labels: &Labels, kind: &str) -> Labels {
    let mut labels = labels.clone();
    labels.insert(KIND_LABEL.into(), kind.into());
    labels
}

fn spec(json: Vec<u8>) -> api::Any {
    api::Any {
        type_url: SPEC_TYPE.into(),
        value: json,
    }
}

fn timestamp(unix_nanos: i64) -> api::Timestamp {
    api::Timestamp {
        seconds: unix_nanos.div_euclid(NANOS),
        nanos: unix_nanos.rem_euclid(NANOS).try_into().unwrap_or(0),
    }
}
