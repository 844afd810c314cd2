//! The settings of an app's start message for which an OCI spec has no field. They come from the
//! request.

use std::path::{Component, Path};

use anyhow::Result;
use protocol::bail_with_code;

use crate::bundle::{LogLimits, Request, signal};
use crate::request::{AppConfig, PodConfig, Scope};

/// kubelet puts this annotation on each app. It is only used when the node shuts down without
/// kubelet's help.
const GRACE_ANNOTATION: &str = "io.kubernetes.pod.terminationGracePeriod";
const DEFAULT_GRACE_SECONDS: u32 = 30;
const MAX_GRACE_SECONDS: u32 = 80;

/// Returns where the app's log goes, or `None` if the request asks for no log.
pub fn log(pod: &PodConfig, app: &AppConfig, limits: LogLimits) -> Result<Option<protocol::Log>> {
    if pod.log_directory.is_empty() || app.log_path.is_empty() {
        return Ok(None);
    }

    let path = Path::new(&app.log_path);
    if path.file_name().is_none() || path.components().any(|part| part == Component::ParentDir) {
        bail_with_code!(
            InvalidArgument,
            "the log path {} is no file beneath the pod's log directory",
            app.log_path
        );
    }
    Ok(Some(protocol::Log {
        directory: pod.log_directory.clone(),
        path: app.log_path.trim_start_matches('/').into(),
        max_bytes_per_second: limits.bytes_per_second,
        max_bytes: limits.bytes,
    }))
}

/// Returns the request's stop signal, or else the image's, or else SIGTERM.
pub fn stop_signal(request: &Request<'_>) -> i32 {
    if let Some(requested) = request.app.stop_signal {
        return requested;
    }

    let from_image = &request.image.run.stop_signal;
    let parsed = signal::parse(from_image);
    if parsed.is_none() && !from_image.is_empty() {
        request.warn(&format!(
            "the image's stop signal {from_image:?} is not a signal, so SIGTERM is used"
        ));
    }
    parsed.unwrap_or(nix::libc::SIGTERM)
}

/// Returns how long the app has to exit when the node shuts down.
pub fn grace_seconds(app: &AppConfig) -> u32 {
    let requested = app
        .annotations
        .get(GRACE_ANNOTATION)
        .and_then(|seconds| seconds.parse().ok());
    requested
        .unwrap_or(DEFAULT_GRACE_SECONDS)
        .min(MAX_GRACE_SECONDS)
}

/// Returns the ID of the app whose PID namespace this one joins, or an empty string.
pub fn pid_target(app: &AppConfig) -> String {
    match &app.security.pid {
        Scope::Target(id) => id.clone(),
        _ => String::new(),
    }
}
