//! Rejects the fields of a spec that a stage1 would ignore.
//!
//! The check reads the spec as JSON, and lists what is honoured. So a field that a later version of
//! `oci-spec` adds is rejected until somebody lists it here. If the supervisors of an earlier
//! release ignore a listed field, it may also need an entry in `derive::needs`.

use anyhow::Result;
use oci_spec::runtime::Spec;
use protocol::{bail_with_code, oci};
use serde_json::Value;

/// Stands for any key of an object whose keys are names or data.
const ANY: &str = "*";

const HOOK: &str = "path args env timeout";
const ID_MAPPING: &str = "containerID hostID size";

/// Each object of a spec, and those of its keys that are honoured. The items of a list have the
/// list's path.
const HONOURED: &[(&str, &str)] = &[
    (
        "",
        "ociVersion root mounts process hostname hooks annotations linux",
    ),
    ("root", "path readonly"),
    ("mounts", "destination type source options"),
    (
        "process",
        "terminal user args env cwd capabilities rlimits noNewPrivileges apparmorProfile
         oomScoreAdj selinuxLabel scheduler ioPriority",
    ),
    (
        "process.scheduler",
        "policy nice priority flags runtime deadline period",
    ),
    ("process.ioPriority", "class priority"),
    ("process.user", "uid gid additionalGids"),
    (
        "process.capabilities",
        "bounding effective inheritable permitted ambient",
    ),
    ("process.rlimits", "type hard soft"),
    (
        "hooks",
        "prestart createRuntime createContainer startContainer poststart poststop",
    ),
    ("hooks.prestart", HOOK),
    ("hooks.createRuntime", HOOK),
    ("hooks.createContainer", HOOK),
    ("hooks.startContainer", HOOK),
    ("hooks.poststart", HOOK),
    ("hooks.poststop", HOOK),
    ("annotations", ANY),
    (
        "linux",
        "namespaces uidMappings gidMappings devices netDevices cgroupsPath resources intelRdt
         rootfsPropagation maskedPaths readonlyPaths mountLabel seccomp sysctl memoryPolicy",
    ),
    ("linux.sysctl", ANY),
    ("linux.memoryPolicy", "mode nodes flags"),
    ("linux.namespaces", "type path"),
    ("linux.uidMappings", ID_MAPPING),
    ("linux.gidMappings", ID_MAPPING),
    ("linux.devices", "path type major minor fileMode uid gid"),
    ("linux.netDevices", ANY),
    ("linux.netDevices.*", "name"),
    (
        "linux.resources",
        "devices memory cpu pids hugepageLimits unified",
    ),
    ("linux.resources.devices", "allow type major minor access"),
    ("linux.resources.memory", "limit swap"),
    ("linux.resources.cpu", "shares quota period cpus mems"),
    ("linux.resources.pids", "limit"),
    ("linux.resources.hugepageLimits", "pageSize limit"),
    ("linux.resources.unified", ANY),
    ("linux.intelRdt", "closID schemata enableMonitoring"),
    (
        "linux.seccomp",
        "defaultAction defaultErrnoRet architectures flags syscalls",
    ),
    ("linux.seccomp.syscalls", "names action errnoRet args"),
    ("linux.seccomp.syscalls.args", "index value valueTwo op"),
];

/// Fails, and names the field, if the spec sets one that a stage1 would ignore.
pub fn check(spec: &Spec) -> Result<()> {
    check_value("", &serde_json::to_value(spec)?)?;
    check_root_propagation(spec)
}

/// Checks the keys of each object in `value`, which is at `path` in the spec.
fn check_value(path: &str, value: &Value) -> Result<()> {
    if let Value::Array(items) = value {
        for item in items {
            check_value(path, item)?;
        }
    }
    let Value::Object(fields) = value else {
        return Ok(());
    };

    let honoured = honoured_keys(path);
    for (key, field) in fields {
        if asks_for_nothing(field) {
            continue;
        }
        let listed = honoured
            .split_ascii_whitespace()
            .find(|listed| listed == key || *listed == ANY);
        let Some(listed) = listed else {
            bail_with_code!(
                Unimplemented,
                "its spec sets {}, which nacelle does not support",
                join(path, key)
            );
        };
        if field.is_object() || field.is_array() {
            check_value(&join(path, listed), field)?;
        }
    }
    Ok(())
}

/// Returns the honoured keys of the object at `path`. An object that is not listed has none.
fn honoured_keys(path: &str) -> &'static str {
    match HONOURED.iter().find(|(listed, _)| *listed == path) {
        Some((_, keys)) => keys,
        None => "",
    }
}

fn asks_for_nothing(field: &Value) -> bool {
    match field {
        Value::Null => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        _ => false,
    }
}

fn join(path: &str, key: &str) -> String {
    if path.is_empty() {
        key.to_owned()
    } else {
        [path, ".", key].concat()
    }
}

/// A stage1 can make the app's root shared, and has no other propagation to choose from.
fn check_root_propagation(spec: &Spec) -> Result<()> {
    if let Some(linux) = spec.linux()
        && let Some(propagation) = linux.rootfs_propagation()
        && !oci::has_shared_root(spec)
    {
        bail_with_code!(
            Unimplemented,
            "its spec sets linux.rootfsPropagation to {propagation:?}, which nacelle does not \
             support"
        );
    }
    Ok(())
}
