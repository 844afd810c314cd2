//! Checks the admin API's requests, and turns them into configurations. An app is as confined as it
//! can be, except where its request says otherwise.

use anyhow::Result;
use protocol::{bail_with_code, error_with_code};

use super::api;
use crate::bundle::capabilities;
use crate::length_limits;
use crate::network::Shape;
use crate::request::{
    AppConfig, AppName, EnvValue, ImageName, Namespaces, PodConfig, PodName, Port, Profile,
    Resources, Scope, Security, Volume,
};

/// The namespace of all the CLI's pods.
const NAMESPACE: &str = "cli";
/// The period of a CPU quota, in microseconds.
const CPU_PERIOD: i64 = 100_000;
/// What every app gets. It is enough to own files and to switch users, as entry points do.
const CAPABILITIES: &str = "CHOWN DAC_OVERRIDE FOWNER KILL NET_BIND_SERVICE SETGID SETUID";
const MASKED_PATHS: &str = "/proc/acpi /proc/asound /proc/interrupts /proc/kcore /proc/keys \
                            /proc/latency_stats /proc/sched_debug /proc/scsi /proc/timer_list \
                            /proc/timer_stats /sys/devices/virtual/powercap /sys/firmware";
const READ_ONLY_PATHS: &str = "/proc/bus /proc/fs /proc/irq /proc/sys /proc/sysrq-trigger";

/// Returns the configuration of a new pod, whose name is also its hostname.
pub fn pod(asked: api::NewPod) -> Result<PodConfig> {
    let network = match asked.network.as_str() {
        "" | "own" | "cluster" => Scope::Pod,
        "host" if asked.ports.is_empty() => Scope::Node,
        "host" => bail_with_code!(
            InvalidArgument,
            "a pod on the host's network has the host's ports already"
        ),
        other => bail_with_code!(InvalidArgument, "there is no network {other:?}"),
    };
    let pod = PodConfig {
        hostname: checked_name(asked.name.clone())?,
        name: PodName {
            namespace: NAMESPACE.into(),
            name: asked.name,
            ..PodName::default()
        },
        handler: asked.flavour,
        ports: asked.ports.into_iter().map(port).collect::<Result<_>>()?,
        namespaces: Namespaces {
            network,
            pid: Scope::App,
            ..Namespaces::default()
        },
        privileged: asked.privileged,
        resources: resources(asked.memory_limit, asked.millicpus)?,
        by_cli: true,
        on_cli_network: asked.network != "cluster",
        ..PodConfig::default()
    };
    length_limits::check_pod(&pod)?;
    Ok(pod)
}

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
            .collect(),
        stdin: asked.stdin,
        stdin_once: asked.stdin_once,
        terminal: asked.terminal,
        resources: resources(asked.memory_limit, asked.millicpus)?,
        security,
        by_cli: true,
        ..AppConfig::default()
    };
    length_limits::check_app(&app)?;
    Ok(app)
}

fn security(asked: &api::NewApp, pod: &PodConfig) -> Result<Security> {
    let wants_all = asked
        .add_capabilities
        .iter()
        .any(|name| name.eq_ignore_ascii_case("ALL"));
    let drop_capabilities = if wants_all {
        Vec::new()
    } else {
        vec!["ALL".into()]
    };
    let mut add_capabilities = words(CAPABILITIES);
    add_capabilities.extend(capability_names(&asked.add_capabilities)?);

    let user = if asked.user.is_empty() {
        None
    } else {
        Some(asked.user.clone())
    };
    let seccomp = if asked.no_seccomp {
        Profile::Unconfined
    } else {
        Profile::Default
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

fn volume(asked: api::Volume, pod: &PodConfig) -> Volume {
    Volume {
        host_path: asked.host_path,
        destination: asked.destination,
        read_only: asked.read_only,
        recursive_read_only: asked.read_only,
        id_map: pod.namespaces.users,
        ..Volume::default()
    }
}

/// Returns the names without their `CAP_` prefix, which an admin may write or leave out. An unknown
/// name is an error.
fn capability_names(asked: &[String]) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for given in asked {
        let name = capabilities::without_prefix(given);
        if capabilities::parse(name).is_none() && !given.eq_ignore_ascii_case("ALL") {
            bail_with_code!(InvalidArgument, "there is no capability {given:?}");
        }
        names.push(name.into());
    }
    Ok(names)
}

/// Returns the traffic shaping that a request asks for.
pub fn shape(asked: &api::Shaping) -> Result<Shape> {
    let &api::Shaping {
        inward,
        outward,
        bits_per_second,
        delay_microseconds,
        loss_percent,
        ..
    } = asked;
    if !(0.0..=100.0).contains(&loss_percent) {
        bail_with_code!(InvalidArgument, "a loss of {loss_percent}% is out of range");
    }
    Ok(Shape {
        inward,
        outward,
        bits_per_second,
        delay_microseconds,
        loss_percent,
    })
}

/// Returns the name if it can serve as a hostname, as a file's name, and as a word in a table.
fn checked_name(name: String) -> Result<String> {
    let is_plain = name
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    let starts_well = name.starts_with(|first: char| first.is_ascii_alphanumeric());
    if !is_plain || !starts_well || name.len() > 63 {
        bail_with_code!(
            InvalidArgument,
            "the name {name:?} must be up to 63 letters, digits, dots, dashes and underscores"
        );
    }
    Ok(name)
}

fn port(asked: api::Port) -> Result<Port> {
    Ok(Port {
        host_port: port_number(asked.host_port)?,
        container_port: port_number(asked.pod_port)?,
        protocol: asked.protocol,
        host_ip: asked.host_address,
    })
}

fn port_number(port: u32) -> Result<u16> {
    match u16::try_from(port) {
        Ok(number) if number != 0 => Ok(number),
        _ => bail_with_code!(InvalidArgument, "{port} is not a port"),
    }
}

fn resources(memory: u64, millicpus: u64) -> Result<Resources> {
    let cpu_quota = signed_limit(millicpus)?.saturating_mul(CPU_PERIOD / 1000);
    Ok(Resources {
        memory: signed_limit(memory)?,
        cpu_quota,
        cpu_period: if cpu_quota == 0 { 0 } else { CPU_PERIOD },
        ..Resources::default()
    })
}

fn signed_limit(limit: u64) -> Result<i64> {
    i64::try_from(limit)
        .map_err(|_| error_with_code!(InvalidArgument, "the limit {limit} is too large"))
}
