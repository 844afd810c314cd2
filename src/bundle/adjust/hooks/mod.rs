//! Adds OCI hooks to an app's spec. The operator's come from files in the `hooks.d` format of CRI-O
//! and Podman.

mod file;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, bail};
use oci_spec::runtime::{Hook, Hooks, Spec};
use protocol::error::{Code, ContextWithCode};
use protocol::oci;

use self::file::{AppFacts, HookFile};
use crate::bundle::{Builder, Request};
use crate::support::disk;

/// Adds each of the operator's hooks whose conditions the app meets. An app in a guest gets none,
/// because a program of the host could do nothing with its PID or its root.
pub fn inject(builder: &Builder, request: &Request<'_>, spec: &mut Spec) -> Result<()> {
    if builder.policy.hook_dirs.is_empty() || !request.uses_host_kernel() {
        return Ok(());
    }
    let files = read_all(&builder.policy.hook_dirs)
        .context_with_code(Code::FailedPrecondition, || "use hooks-dir".into())?;

    let facts = facts(request, spec)?;
    for file in files {
        if !file.applies_to(&facts) {
            continue;
        }
        for stage in &file.stages {
            add(spec, stage, file.hook.clone())?;
        }
        // A hook reads its settings from the annotation that has selected it.
        let annotations = spec.annotations_mut().get_or_insert_default();
        annotations.extend(file.selecting_annotations(&facts));
    }
    Ok(())
}

/// Returns how many hook files the directories have. It fails if one of them is invalid.
pub fn count_files(dirs: &[PathBuf]) -> Result<usize> {
    Ok(read_all(dirs)?.len())
}

/// Reads the hook files in the order of their lower-case names. A file in a later directory hides
/// one of the same name in an earlier one.
fn read_all(dirs: &[PathBuf]) -> Result<Vec<HookFile>> {
    let mut paths = BTreeMap::new();
    for dir in dirs {
        for path in disk::list(dir)? {
            let name = disk::name(&path).to_owned();
            // Editors and archives leave hidden files beside the real ones.
            if name.ends_with(".json") && !name.starts_with('.') {
                paths.insert((name.to_lowercase(), name), path);
            }
        }
    }
    paths.values().map(|path| HookFile::read(path)).collect()
}

fn facts(request: &Request<'_>, spec: &Spec) -> Result<AppFacts> {
    // The runtime's own annotations come last, so that a pod cannot pass for another.
    let mut annotations = request.pod.annotations.clone();
    annotations.extend(request.app.annotations.clone());
    annotations.extend(spec.annotations().clone().unwrap_or_default());

    let mut arguments = oci::process(spec)?.args().iter().flatten();
    Ok(AppFacts {
        annotations,
        command: arguments.next().cloned().unwrap_or_default(),
        has_volumes: !request.app.volumes.is_empty(),
    })
}

/// Adds a hook after the others of its stage.
pub fn add(spec: &mut Spec, stage: &str, hook: Hook) -> Result<()> {
    let list = list_for(spec.hooks_mut().get_or_insert_default(), stage)?;
    list.get_or_insert_default().push(hook);
    Ok(())
}

#[allow(deprecated, reason = "vendors still use prestart")]
fn list_for<'a>(hooks: &'a mut Hooks, stage: &str) -> Result<&'a mut Option<Vec<Hook>>> {
    Ok(match stage {
        "prestart" => hooks.prestart_mut(),
        "createRuntime" => hooks.create_runtime_mut(),
        "createContainer" => hooks.create_container_mut(),
        "startContainer" => hooks.start_container_mut(),
        "poststart" => hooks.poststart_mut(),
        "poststop" => hooks.poststop_mut(),
        other => bail!("there is no hook {other:?}"),
    })
}

/// Returns a hook, after checking what the runtime specification demands of it.
pub fn checked(path: &str, args: &[String], env: &[String], timeout: Option<i64>) -> Result<Hook> {
    if !path.starts_with('/') {
        bail!("the path {path:?} is not absolute");
    }
    if let Some(seconds @ ..=0) = timeout {
        bail!("the timeout cannot be {seconds}");
    }
    let mut hook = Hook::default();
    hook.set_path(path.into())
        .set_args(Some(args.to_vec()))
        .set_env(Some(env.to_vec()))
        .set_timeout(timeout);
    Ok(hook)
}
