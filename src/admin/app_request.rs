//! Checks the admin API's request for an app, and turns it into a configuration. An app is as
//! confined as it can be, except where its request says otherwise.

use anyhow::Result;
use protocol::bail_with_code;

use super::api;
use super::requests::{checked_name, resources, selinux, signed_limit};
use crate::bundle::capabilities;
use crate::length_limits;
use crate::request::{
    AppConfig, AppName, Device, EnvValue, ImageName, PodConfig, Profile, Propagation, Resources,
    Security, Tmpfs, Ulimit, Volume,
};

/// What every app gets. It is enough to own files and to switch users, as entry points do.
const CAPABILITIES: &str = "CHOWN DAC_OVERRIDE FOWNER KILL NET_BIND_SERVICE SETGID SETUID";
const MASKED_PATHS: &str = "/proc/acpi /proc/asound /proc/interrupts /proc/kcore /proc/keys \
                            /proc/latency_stats /proc/sched_debug /proc/scsi /proc/timer_list \
                            /proc/timer_stats /sys/devices/virtual/powercap /sys/firmware";
const READ_ONLY_PATHS: &str = "/proc/bus /proc/fs /proc/irq /proc/sys /proc/sysrq-trigger";

/// Returns the configuration of a new app in `pod`, which may be one of kubelet's.
pub fn app(asked: api::NewApp, pod: &PodConfig) -> Result<AppConfig> {
    let security = security(&asked, pod)?;
    let app = AppConfig {
        // This cannot clash with the logs of kubelet's own apps, which are in directories.
        log_path: format!("{}.log", asked.name),
        name: AppName {
            name: checked_name(asked.name)?,
            attempt: 0,
        },
        image: ImageName {
            reference: asked.image.clone(),
            as_written: asked.image,
        },
        command: asked.command,
        args: asked.args,
        working_directory: asked.working_directory,
        env: variables(&asked.env)?,
        volumes: asked
            .volumes
            .into_iter()
            .map(|asked| volume(asked, pod))
            .collect::<Result<_>>()?,
        tmpfs: asked.tmpfs.into_iter().map(tmpfs).collect(),
        devices: asked.devices.into_iter().map(device).collect(),
        pids_limit: Some(signed_limit(asked.pids_limit)?).filter(|limit| *limit != 0),
        labels: asked.labels,
        stdin: asked.stdin,
        stdin_once: asked.stdin_once,
        terminal: asked.terminal,
        resources: Resources {
            cpu_shares: signed_limit(asked.cpu_shares)?,
            ..resources(asked.memory_limit, asked.millicpus)?
        },
        security,
        by_cli: true,
        ..AppConfig::default()
    };
    length_limits::check_app(&app)?;
    Ok(app)
}

fn security(asked: &api::NewApp, pod: &PodConfig) -> Result<Security> {
    let has_all = |names: &[String]| names.iter().any(|name| name.eq_ignore_ascii_case("ALL"));
    let mut add_capabilities = Vec::new();
    if !has_all(&asked.drop_capabilities) {
        add_capabilities = words(CAPABILITIES);
    }
    add_capabilities.extend(capability_names(&asked.add_capabilities)?);
    let mut drop_capabilities = capability_names(&asked.drop_capabilities)?;
    if !has_all(&asked.add_capabilities) && !has_all(&drop_capabilities) {
        drop_capabilities.push("ALL".into());
    }

    let user = if asked.user.is_empty() {
        None
    } else {
        Some(asked.user.clone())
    };
    let seccomp = if asked.no_seccomp {
        Profile::Unconfined
    } else if asked.seccomp_profile.is_empty() {
        Profile::Default
    } else {
        Profile::Local(asked.seccomp_profile.clone())
    };
    Ok(Security {
        privileged: asked.privileged,
        pid: pod.namespaces.pid.clone(),
        users: pod.namespaces.users,
        user,
        drop_capabilities,
        add_capabilities,
        no_new_privileges: !asked.allow_new_privileges && !asked.privileged,
        readonly_root: asked.read_only,
        masked_paths: words(MASKED_PATHS),
        readonly_paths: words(READ_ONLY_PATHS),
        seccomp,
        apparmor: apparmor(&asked.apparmor_profile)?,
        selinux: selinux(asked.selinux.clone()),
        groups: asked.groups.clone(),
        strict_groups: asked.strict_groups,
        ulimits: asked.ulimits.iter().cloned().map(ulimit).collect(),
        ..Security::default()
    })
}

fn words(list: &str) -> Vec<String> {
    list.split_whitespace().map(String::from).collect()
}

fn variables(entries: &[String]) -> Result<Vec<(String, EnvValue)>> {
    let mut variables = Vec::new();
    for entry in entries {
        let Some((name, value)) = entry.split_once('=') else {
            bail_with_code!(InvalidArgument, "the variable {entry:?} is not NAME=VALUE");
        };
        variables.push((name.to_owned(), EnvValue::Text(value.into())));
    }
    Ok(variables)
}

fn apparmor(asked: &str) -> Result<Option<Profile>> {
    if let Some(name) = asked.strip_prefix("localhost/") {
        return Ok(Some(Profile::Local(name.into())));
    }
    match asked {
        "" => Ok(None),
        "unconfined" => Ok(Some(Profile::Unconfined)),
        "runtime/default" => Ok(Some(Profile::Default)),
        _ => bail_with_code!(InvalidArgument, "there is no AppArmor profile {asked:?}"),
    }
}

fn tmpfs(
    api::Tmpfs {
        destination,
        options,
    }: api::Tmpfs,
) -> Tmpfs {
    Tmpfs {
        destination,
        options,
    }
}

fn ulimit(api::Ulimit { name, soft, hard }: api::Ulimit) -> Ulimit {
    Ulimit { name, soft, hard }
}

fn device(asked: api::Device) -> Device {
    Device {
        destination: asked.destination,
        host_path: asked.host_path,
        permissions: asked.permissions,
    }
}

fn volume(asked: api::Volume, pod: &PodConfig) -> Result<Volume> {
    let propagation = match asked.propagation.as_str() {
        "" => Propagation::Private,
        "from-host" => Propagation::FromHost,
        "bidirectional" => Propagation::Bidirectional,
        other => bail_with_code!(InvalidArgument, "there is no propagation {other:?}"),
    };
    if !matches!(asked.relabel.as_str(), "" | "shared" | "private") {
        bail_with_code!(InvalidArgument, "there is no label {:?}", asked.relabel);
    }
    Ok(Volume {
        relabel: !asked.relabel.is_empty(),
        shares_label: asked.relabel == "shared",
        propagation,
        host_path: asked.host_path,
        destination: asked.destination,
        read_only: asked.read_only,
        recursive_read_only: asked.read_only && propagation == Propagation::Private,
        id_map: pod.namespaces.users,
        ..Volume::default()
    })
}

/// Returns the names without their `CAP_` prefix, which an admin may write or leave out. An unknown
/// name is an error.
fn capability_names(asked: &[String]) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for given in asked {
        if !capabilities::is_name(given) {
            bail_with_code!(InvalidArgument, "there is no capability {given:?}");
        }
        names.push(capabilities::without_prefix(given).into());
    }
    Ok(names)
}
