//! Chooses one of the engines that ship with nacelle, by a flavour's options.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use protocol::Pod;
use protocol::error::{Code, ContextWithCode};

use crate::engine::Engine;
use crate::kvm::host::{self, KvmEngine, Options};
use crate::ns::NsEngine;

/// The options of a flavour that runs on nacelle's own stage1.
#[derive(serde::Deserialize)]
#[serde(tag = "engine", rename_all = "lowercase", deny_unknown_fields)]
enum EngineKind {
    Ns {},
    Kvm(Box<Options>),
}

fn parse_options(options: &str) -> Result<EngineKind> {
    if matches!(options, "" | "{}") {
        return Ok(EngineKind::Ns {});
    }
    serde_json::from_str(options).context_with_code(Code::FailedPrecondition, || {
        "read the flavour's options".into()
    })
}

/// Fails if a pod with these options could not start here, as far as can be told without starting
/// one.
pub fn check_options(options: &str) -> Result<()> {
    match parse_options(options)? {
        EngineKind::Ns {} => Ok(()),
        EngineKind::Kvm(options) => options.check(),
    }
}

/// Returns how long a pod with these options may take to boot. That is zero unless it has a guest.
pub fn boot_timeout(options: &str) -> Duration {
    match parse_options(options) {
        Ok(EngineKind::Kvm(options)) => Duration::from_secs(options.boot_timeout_seconds),
        _ => Duration::ZERO,
    }
}

/// Starts the outside programs that a pod with these options would, and ends them again.
pub fn try_programs(options: &str) -> Result<()> {
    match parse_options(options)? {
        EngineKind::Ns {} => Ok(()),
        EngineKind::Kvm(options) => host::try_programs(&options),
    }
}

/// Makes the engine that the pod's options name. This moves the calling process into the pod's
/// cgroup and namespaces.
pub fn create_engine(pod: Pod, pod_dir: &Path) -> Result<Box<dyn Engine>> {
    Ok(match parse_options(&pod.options)? {
        EngineKind::Ns {} => Box::new(NsEngine::new(pod, pod_dir)?),
        EngineKind::Kvm(options) => Box::new(KvmEngine::boot(pod, pod_dir, &options)?),
    })
}
