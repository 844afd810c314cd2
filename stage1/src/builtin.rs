//! The engines that ship with nacelle, and how a flavour's options choose between them.

use std::path::Path;

use anyhow::Result;
use protocol::Pod;
use protocol::error::{Code, ContextWithCode};

use crate::engine::Engine;
use crate::kvm::host::{KvmEngine, Options};
use crate::ns::NsEngine;

/// The options of a flavour that runs on nacelle's own stage1.
#[derive(serde::Deserialize)]
#[serde(tag = "engine", rename_all = "lowercase", deny_unknown_fields)]
enum Choice {
    Ns {},
    Kvm(Options),
}

fn choose(options: &str) -> Result<Choice> {
    if matches!(options, "" | "{}") {
        return Ok(Choice::Ns {});
    }
    serde_json::from_str(options).context_with_code(Code::FailedPrecondition, || {
        "read the flavour's options".into()
    })
}

/// Fails if a pod with these options could not start here, as far as can be told without starting one.
pub fn check_options(options: &str) -> Result<()> {
    if let Choice::Kvm(options) = choose(options)? {
        options.check()
    } else {
        Ok(())
    }
}

/// Makes the engine that the pod's options name. This moves the calling process into the pod's cgroup and namespaces.
pub fn create_engine(pod: Pod, pod_dir: &Path) -> Result<Box<dyn Engine>> {
    Ok(match choose(&pod.options)? {
        Choice::Ns {} => Box::new(NsEngine::new(pod, pod_dir)?),
        Choice::Kvm(options) => Box::new(KvmEngine::boot(pod, pod_dir, &options)?),
    })
}
