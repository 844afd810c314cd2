//! The contract between nacelle's daemon and a stage1, which is the program that runs a pod.
//!
//! This crate has the messages of `stage1.proto`, their framing, the status file and the parts of
//! an app's bundle. `docs/stage1.md` explains how to write a stage1 with them.

#![warn(missing_docs)]

pub mod capability;
pub mod error;
pub mod frame;
pub mod oci;
mod spec_parser;
pub mod status_file;

#[allow(missing_docs, reason = "stage1.proto documents these messages")]
mod messages {
    include!(concat!(env!("OUT_DIR"), "/nacelle.stage1.rs"));
}

pub use messages::*;

/// The version of this protocol, which a stage1 states in its [`Hello`].
pub const VERSION: u32 = 1;

/// The name of a file in the pod's directory, in which a stage1 that gives up writes the reason.
pub const EXIT_REASON_FILE: &str = "last-words";
/// A network link in a pod whose name begins with this belongs to the stage1, and is left out of
/// statistics.
pub const TAP_PREFIX: &str = "nacelle";

/// The names of the files and directories in an app's bundle.
pub mod bundle {
    /// The OCI runtime spec.
    pub const CONFIG: &str = "config.json";
    /// The mount point of the app's root.
    pub const ROOTFS: &str = "rootfs";
    /// The app's writable layer.
    pub const UPPER: &str = "upper";
    /// The overlay's work directory.
    pub const WORK: &str = "work";
    /// The [status file](crate::status_file).
    pub const STATUS: &str = "status";
}

impl From<request::Kind> for Request {
    fn from(kind: request::Kind) -> Self {
        Self { kind: Some(kind) }
    }
}

impl From<reply::Kind> for Reply {
    fn from(kind: reply::Kind) -> Self {
        Self { kind: Some(kind) }
    }
}

impl Hierarchy {
    /// Returns true if this is a v1 hierarchy with that controller.
    pub fn has(&self, controller: &str) -> bool {
        self.controllers.iter().any(|name| name == controller)
    }
}

impl AppStatus {
    /// The exit code of an app that could not start, as other runtimes report it.
    const START_FAILED: i32 = 128;

    /// Returns the final status of an app that could not start.
    pub fn start_failed(id: String, failure: Failure) -> Self {
        Self {
            id,
            finished_at: now(),
            exit_code: Self::START_FAILED,
            start_error: failure.message,
            start_error_code: failure.code,
            ..Self::default()
        }
    }

    /// Returns the final status of an app whose real exit is unknown, because its supervisor died.
    pub fn lost(self, why: Option<String>) -> Self {
        Self {
            pid: 0,
            finished_at: now(),
            exit_code: 255,
            lost: true,
            why_lost: why.unwrap_or_default(),
            ..self
        }
    }

    /// Returns why the app could not start, or why its exit is unknown. It is empty otherwise.
    pub fn failure(&self) -> &str {
        if !self.lost {
            &self.start_error
        } else if !self.why_lost.is_empty() {
            &self.why_lost
        } else {
            "the pod's supervisor ended before the app did"
        }
    }

    /// Returns CRI's word for how the app ended. It is empty until the app has ended.
    pub fn reason(&self) -> &'static str {
        if !self.has_exited() {
            ""
        } else if !self.start_error.is_empty() {
            "StartError"
        } else if self.lost {
            "Unknown"
        } else if self.oom_killed {
            "OOMKilled"
        } else if self.exit_code == 0 {
            "Completed"
        } else {
            "Error"
        }
    }

    /// Returns true if the app has started and has not exited.
    pub fn is_running(&self) -> bool {
        self.started_at != 0 && !self.has_exited()
    }

    /// Returns true if the app has ended, which includes a failed start and a lost exit.
    pub fn has_exited(&self) -> bool {
        self.finished_at != 0
    }
}

/// Returns the current time in Unix nanoseconds, the unit of every time in the protocol.
pub fn now() -> i64 {
    let since_epoch = std::time::SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default();
    i64::try_from(since_epoch.as_nanos()).unwrap_or(i64::MAX)
}
