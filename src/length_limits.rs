//! The limits on the strings of a request that are passed to systemd or the kernel.
//!
//! A string that is too long would otherwise fail late and obscurely, or upset systemd. Each limit
//! is at least what the kernel takes. `docs/cri.md` has the same list.

use std::collections::HashMap;

use anyhow::{Context, Result};
use protocol::bail_with_code;

use crate::request::{AppConfig, EnvValue, PodConfig, Profile, Resources, SeLinuxOptions};

/// For each part of a pod's name. Escaped, the parts must fit a line of a unit's file, which is
/// 1 MiB. Together they must also fit one variable of a CNI plugin's environment.
const POD_NAME: usize = 32 << 10;
const HOSTNAME: usize = 64;
const PATH: usize = 4095;
/// For the name of a systemd unit, and for a part of a file's name.
const NAME: usize = 255;
/// For what the kernel reads into one page. This is the largest size of a page.
const PAGE: usize = 64 << 10;
const SYSCTL_VALUE: usize = 4 << 20;
/// For an argument or a variable with its final NUL byte.
const PAGES_IN_ARGUMENT: usize = 32;
/// For all arguments and variables together, however large the stack may be.
const ARGUMENTS_AND_VARIABLES: usize = 6 << 20;
/// How many characters of a refused string its error shows.
const SHOWN: usize = 40;

/// Fails with `InvalidArgument` if a string of the pod's is beyond its limit.
pub fn check_pod(pod: &PodConfig) -> Result<()> {
    check_length("the pod's name", &pod.name.name, POD_NAME)?;
    check_length("the pod's namespace", &pod.name.namespace, POD_NAME)?;
    check_length("the pod's UID", &pod.name.uid, POD_NAME)?;
    check_pod_settings(pod).with_context(|| format!("run pod {}", pod.name))
}

fn check_pod_settings(pod: &PodConfig) -> Result<()> {
    // On the host's network, the hostname is not used.
    if pod.has_own_network() {
        check_length("the hostname", &pod.hostname, HOSTNAME)?;
    }
    check_path("the log directory", &pod.log_directory)?;
    check_path("the cgroup parent", &pod.cgroup_parent)?;
    if let Some(last) = pod.cgroup_parent.rsplit('/').find(|part| !part.is_empty())
        && last.ends_with(".slice")
    {
        check_length("the slice", last, NAME)?;
    }
    for (name, value) in &pod.sysctls {
        check_path("the sysctl", name)?;
        check_length(&format!("the value of {name}"), value, SYSCTL_VALUE)?;
    }
    check_selinux(&pod.selinux)?;
    check_resources(&pod.resources)
}

/// Fails with `InvalidArgument` if a string of the app's is beyond its limit.
pub fn check_app(app: &AppConfig) -> Result<()> {
    check_app_settings(app).with_context(|| format!("create app {:.NAME$}", app.name.name))
}

fn check_app_settings(app: &AppConfig) -> Result<()> {
    check_program(app.command.iter().chain(&app.args), &app.env)?;
    check_path("the working directory", &app.working_directory)?;
    check_path("the log path", &app.log_path)?;
    for volume in &app.volumes {
        check_path("the mount's destination", &volume.destination)?;
        check_path("the mount's host path", &volume.host_path)?;
        check_path("the mount's path in its image", &volume.image_sub_path)?;
        for option in &volume.options {
            check_length("the mount option", option, PAGE)?;
        }
    }
    for tmpfs in &app.tmpfs {
        check_path("the tmpfs's destination", &tmpfs.destination)?;
        for option in &tmpfs.options {
            check_length("the mount option", option, NAME)?;
        }
    }
    for device in &app.devices {
        check_path("the device's destination", &device.destination)?;
        check_path("the device's host path", &device.host_path)?;
    }

    let security = &app.security;
    for path in &security.masked_paths {
        check_path("the masked path", path)?;
    }
    for path in &security.readonly_paths {
        check_path("the read-only path", path)?;
    }
    if let Profile::Local(path) = &security.seccomp {
        check_path("the seccomp profile", path)?;
    }
    if let Some(Profile::Local(name)) = &security.apparmor {
        check_length("the AppArmor profile", name, PAGE)?;
    }
    check_selinux(&security.selinux)?;
    check_resources(&app.resources)
}

/// Fails with `InvalidArgument` if the kernel would not start a program with these arguments and
/// variables.
pub fn check_program<'a>(
    arguments: impl IntoIterator<Item = &'a String>,
    variables: &[(String, EnvValue)],
) -> Result<()> {
    let longest = PAGES_IN_ARGUMENT * rustix::param::page_size() - 1;
    let mut total = 0;
    for argument in arguments {
        check_length("the argument", argument, longest)?;
        check_no_nul("the argument", argument)?;
        total += argument.len() + 1;
    }

    // Only the last value of a variable reaches the kernel.
    let mut value_lengths = HashMap::new();
    for (name, value) in variables {
        let length = match value {
            EnvValue::Text(text) => text.len(),
            EnvValue::Bytes(bytes) => bytes.len(),
        };
        value_lengths.insert(name, length);
    }
    for (name, value_length) in value_lengths {
        let length = name.len() + "=".len() + value_length;
        if length > longest {
            // The value is not shown, since it may be a secret.
            bail_with_code!(
                InvalidArgument,
                "the environment variable {} is longer than {longest} bytes",
                beginning(name)
            );
        }
        total += length + 1;
    }

    if total > ARGUMENTS_AND_VARIABLES {
        bail_with_code!(
            InvalidArgument,
            "the arguments and the environment are longer than {ARGUMENTS_AND_VARIABLES} bytes"
        );
    }
    Ok(())
}

/// Fails with `InvalidArgument` if a string for a cgroup is beyond its limit.
pub fn check_resources(resources: &Resources) -> Result<()> {
    check_length("the set of CPUs", &resources.cpus, PAGE)?;
    check_length("the set of memory nodes", &resources.memory_nodes, PAGE)?;
    for size in resources.hugepages.keys() {
        check_length("the size of huge pages", size, NAME)?;
    }
    for (file, value) in &resources.unified {
        check_length("the cgroup file", file, NAME)?;
        // Some files take their values one line at a time.
        for line in value.lines() {
            check_length(&format!("the line for {file}"), line, PAGE)?;
        }
    }
    Ok(())
}

/// Fails with `InvalidArgument` if the kernel cannot take `path`. `what` names it in the error.
pub fn check_path(what: &str, path: &str) -> Result<()> {
    check_length(what, path, PATH)?;
    check_no_nul(what, path)
}

fn check_selinux(options: &SeLinuxOptions) -> Result<()> {
    check_length("the SELinux user", &options.user, PAGE)?;
    check_length("the SELinux role", &options.role, PAGE)?;
    check_length("the SELinux type", &options.kind, PAGE)?;
    check_length("the SELinux level", &options.level, PAGE)
}

fn check_length(what: &str, text: &str, limit: usize) -> Result<()> {
    if text.len() > limit {
        bail_with_code!(
            InvalidArgument,
            "{what} {} is longer than {limit} bytes",
            beginning(text)
        );
    }
    Ok(())
}

fn check_no_nul(what: &str, text: &str) -> Result<()> {
    if text.contains('\0') {
        bail_with_code!(InvalidArgument, "{what} {} has a NUL byte", beginning(text));
    }
    Ok(())
}

/// Quotes enough of `text` to recognise it by.
fn beginning(text: &str) -> String {
    match text.char_indices().nth(SHOWN) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
