//! From the admin API's requests to our configurations. What is not asked for is as confined as it can be.

use anyhow::Result;
use protocol::{bail_with_code, error_with_code};

use super::api;
use crate::bundle::capabilities;
use crate::network::Shape;
use crate::request::{
    AppConfig, AppName, EnvValue, ImageName, Namespaces, PodConfig, PodName, Port, Profile,
    Resources, Scope, Security, Volume,
};

const NAMESPACE: &str = "cli";
const CPU_PERIOD: i64 = 100_000;
/// Enough to own files and to switch users, as entry points do.
const CAPABILITIES: &str = "CHOWN DAC_OVERRIDE FOWNER KILL NET_BIND_SERVICE SETGID SETUID";
const MASKED: &str = "/proc/acpi /proc/asound /proc/interrupts /proc/kcore /proc/keys /proc/latency_stats /proc/sched_debug \
                      /proc/scsi /proc/timer_list /proc/timer_stats /sys/devices/virtual/powercap /sys/firmware";
const READ_ONLY: &str = "/proc/bus /proc/fs /proc/irq /proc/sys /proc/sysrq-trigger";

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
    Ok(PodConfig {
        hostname: name(asked.name.clone())?,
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
    })
}

pub fn app(asked: api::NewApp, pod: &PodConfig) -> Result<AppConfig> {
    let words = |list: &str| {
        list.split_whitespace()
            .map(String::from)
            .collect::<Vec<_>>()
    };
    let variable = |entry: &String| {
        let (name, value) = entry.split_once('=').ok_or_else(|| {
            error_with_code!(InvalidArgument, "the variable {entry:?} is not NAME=VALUE")
        })?;
        Ok((name.to_owned(), EnvValue::Text(value.into())))
    };
    let users = pod.namespaces.users;
    let volume = |api::Volume {
                      host_path,
                      destination,
                      read_only,
                  }| Volume {
        host_path,
        destination,
        read_only,
        recursive_read_only: read_only,
        id_map: users,
        ..Volume::default()
    };
    let wants_all = asked
        .add_capabilities
        .iter()
        .any(|name| name.eq_ignore_ascii_case("ALL"));
    let security = Security {
        privileged: asked.privileged,
        pid: pod.namespaces.pid.clone(),
        users,
        user: Some(asked.user).filter(|user| !user.is_empty()),
        drop_capabilities: words(if wants_all { "" } else { "ALL" }),
        add_capabilities: [
            words(CAPABILITIES),
            capability_names(&asked.add_capabilities)?,
        ]
        .concat(),
        no_new_privileges: !asked.allow_new_privileges && !asked.privileged,
        readonly_root: asked.read_only,
        masked_paths: words(MASKED),
        readonly_paths: words(READ_ONLY),
        seccomp: if asked.no_seccomp {
            Profile::Unconfined
        } else {
            Profile::Default
        },
        ..Security::default()
    };
    Ok(AppConfig {
        // In a pod of kubelet's, its own apps' logs are in directories.
        log_path: format!("{}.log", asked.name),
        name: AppName {
            name: name(asked.name)?,
            attempt: 0,
        },
        image: ImageName {
            reference: asked.image.clone(),
            as_written: asked.image,
        },
        command: asked.command,
        args: asked.args,
        working_directory: asked.working_directory,
        env: asked.env.iter().map(variable).collect::<Result<_>>()?,
        volumes: asked.volumes.into_iter().map(volume).collect(),
        stdin: asked.stdin,
        stdin_once: asked.stdin_once,
        terminal: asked.terminal,
        resources: resources(asked.memory_limit, asked.millicpus)?,
        security,
        by_cli: true,
        ..AppConfig::default()
    })
}

/// An admin may spell a name either way, and is told of a mistake in it.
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

/// It must do as a hostname, a file's name, and a word in a table.
fn name(name: String) -> Result<String> {
    let is_plain = name
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    if !is_plain
        || name.len() > 63
        || !name.starts_with(|first: char| first.is_ascii_alphanumeric())
    {
        bail_with_code!(
            InvalidArgument,
            "the name {name:?} must be up to 63 letters, digits, dots, dashes and underscores"
        );
    }
    Ok(name)
}

fn port(
    api::Port {
        host_address,
        host_port,
        pod_port,
        protocol,
    }: api::Port,
) -> Result<Port> {
    let number = |port: u32| {
        u16::try_from(port)
            .ok()
            .filter(|port| *port != 0)
            .ok_or_else(|| error_with_code!(InvalidArgument, "{port} is not a port"))
    };
    Ok(Port {
        host_port: number(host_port)?,
        container_port: number(pod_port)?,
        protocol,
        host_ip: host_address,
    })
}

fn resources(memory: u64, millicpus: u64) -> Result<Resources> {
    let signed = |number: u64| {
        i64::try_from(number)
            .map_err(|_| error_with_code!(InvalidArgument, "the limit {number} is too large"))
    };
    let cpu_quota = signed(millicpus)?.saturating_mul(CPU_PERIOD / 1000);
    Ok(Resources {
        memory: signed(memory)?,
        cpu_quota,
        cpu_period: if cpu_quota == 0 { 0 } else { CPU_PERIOD },
        ..Resources::default()
    })
}
