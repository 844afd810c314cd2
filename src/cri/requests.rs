//! From CRI's configurations to ours. What we cannot honour is refused, never dropped.

use anyhow::{Context, Result};
use protocol::{bail_with_code, error_with_code};

use super::api;
use crate::bundle::signal;
use crate::request::{
    AppConfig, AppName, Device, Dns, EnvValue, IdMap, IdRange, ImageName, Namespaces, PodConfig,
    PodName, Port, Profile, Propagation, Resources, Scope, SeLinuxOptions, Security, Volume,
};

pub fn pod_config(request: api::RunPodSandboxRequest) -> Result<PodConfig> {
    let config = request.config.unwrap_or_default();
    let Some(api::PodSandboxMetadata {
        name,
        uid,
        namespace,
        attempt,
    }) = config.metadata
    else {
        bail_with_code!(InvalidArgument, "the sandbox has no metadata");
    };
    let linux = config.linux.unwrap_or_default();
    let security = linux.security_context.unwrap_or_default();
    // kubelet lists every port that a pod declares.
    let ports = config
        .port_mappings
        .into_iter()
        .filter(|mapping| mapping.host_port > 0)
        .map(port);
    Ok(PodConfig {
        name: PodName {
            namespace,
            name,
            uid,
            attempt,
        },
        handler: request.runtime_handler,
        by_cli: false,
        on_cli_network: false,
        labels: config.labels,
        annotations: config.annotations,
        hostname: config.hostname,
        log_directory: config.log_directory,
        dns: config.dns_config.map(|dns| Dns {
            servers: dns.servers,
            searches: dns.searches,
            options: dns.options,
        }),
        ports: ports.collect::<Result<_>>()?,
        cgroup_parent: linux.cgroup_parent,
        namespaces: namespaces(security.namespace_options)?,
        privileged: security.privileged,
        sysctls: linux.sysctls,
        resources: resources(linux.resources.unwrap_or_default()),
        selinux: selinux_options(security.selinux_options),
    })
}

pub fn app_config(request: api::CreateContainerRequest) -> Result<AppConfig> {
    let pod_security = request
        .sandbox_config
        .and_then(|pod| pod.linux?.security_context);
    let config = request.config.unwrap_or_default();
    let stop_signal = signal_number(known(config.stop_signal, "stop signal")?);
    let Some(api::ContainerMetadata { name, attempt }) = config.metadata else {
        bail_with_code!(InvalidArgument, "the container has no metadata");
    };
    let linux = config.linux.unwrap_or_default();
    let value = |bytes| {
        String::from_utf8(bytes).map_or_else(
            |not_text| EnvValue::Bytes(not_text.into_bytes()),
            EnvValue::Text,
        )
    };
    let device = |it: api::Device| Device {
        destination: it.container_path,
        host_path: it.host_path,
        permissions: it.permissions,
    };
    Ok(AppConfig {
        name: AppName { name, attempt },
        by_cli: false,
        image: image_name(config.image.unwrap_or_default()),
        labels: config.labels,
        annotations: config.annotations,
        command: config.command,
        args: config.args,
        working_directory: config.working_dir,
        env: config
            .envs
            .into_iter()
            .map(|entry| (entry.key, value(entry.value)))
            .collect(),
        volumes: config
            .mounts
            .into_iter()
            .map(volume)
            .collect::<Result<_>>()?,
        devices: config.devices.into_iter().map(device).collect(),
        cdi_devices: config
            .cdi_devices
            .into_iter()
            .map(|device| device.name)
            .collect(),
        log_path: config.log_path,
        stdin: config.stdin,
        stdin_once: config.stdin_once,
        terminal: config.tty,
        stop_signal,
        resources: resources(linux.resources.unwrap_or_default()),
        pod_is_privileged: pod_security.is_some_and(|security| security.privileged),
        security: security(linux.security_context.unwrap_or_default())?,
    })
}

pub fn resources(resources: api::LinuxContainerResources) -> Resources {
    Resources {
        cpu_shares: resources.cpu_shares,
        cpu_quota: resources.cpu_quota,
        cpu_period: resources.cpu_period,
        cpus: resources.cpuset_cpus,
        memory_nodes: resources.cpuset_mems,
        memory: resources.memory_limit_in_bytes,
        memory_and_swap: resources.memory_swap_limit_in_bytes,
        oom_score_adj: resources.oom_score_adj,
        hugepages: resources
            .hugepage_limits
            .into_iter()
            .map(|it| (it.page_size, it.limit))
            .collect(),
        unified: resources.unified,
    }
}

/// CRI's values are places in a list, not signal numbers.
pub fn signal_number(signal: api::Signal) -> Option<i32> {
    signal::parse(
        &signal
            .as_str_name()
            .trim_start_matches("SIGNAL_")
            .replace("PLUS", "+")
            .replace("MINUS", "-"),
    )
}

/// prost would read a value from a newer client as the default, which may be the more lenient.
fn known<T: TryFrom<i32>>(value: i32, what: &str) -> Result<T> {
    value
        .try_into()
        .map_err(|_| error_with_code!(InvalidArgument, "{value} is not a known {what}"))
}

fn port(mapping: api::PortMapping) -> Result<Port> {
    let number = |port: i32| {
        u16::try_from(port).map_err(|_| error_with_code!(InvalidArgument, "{port} is not a port"))
    };
    Ok(Port {
        host_port: number(mapping.host_port)?,
        container_port: number(mapping.container_port)?,
        protocol: known::<api::Protocol>(mapping.protocol, "protocol")?
            .as_str_name()
            .to_lowercase(),
        host_ip: mapping.host_ip,
    })
}

fn namespaces(options: Option<api::NamespaceOption>) -> Result<Namespaces> {
    let options = options.unwrap_or_default();
    let users = match options
        .userns_options
        .as_ref()
        .map(|it| Ok::<_, anyhow::Error>((known(it.mode, "namespace mode")?, it)))
        .transpose()?
    {
        None => None,
        Some((api::NamespaceMode::Node, it)) if it.uids.is_empty() && it.gids.is_empty() => None,
        Some((api::NamespaceMode::Pod, it)) => Some(id_map(&it.uids, &it.gids)?),
        Some(_) => {
            bail_with_code!(
                InvalidArgument,
                "a user namespace is either the pod's, with mappings, or the node's, without"
            )
        }
    };
    let scope = |mode| {
        Ok::<_, anyhow::Error>(match known(mode, "namespace mode")? {
            api::NamespaceMode::Pod => Scope::Pod,
            api::NamespaceMode::Container => Scope::App,
            api::NamespaceMode::Node => Scope::Node,
            api::NamespaceMode::Target => Scope::Target(options.target_id.clone()),
        })
    };
    Ok(Namespaces {
        network: scope(options.network)?,
        pid: scope(options.pid)?,
        ipc: scope(options.ipc)?,
        users,
    })
}

fn id_map(uids: &[api::IdMapping], gids: &[api::IdMapping]) -> Result<IdMap> {
    let range = |mappings: &[api::IdMapping]| {
        IdRange::new(&Vec::from_iter(
            mappings
                .iter()
                .map(|it| [it.container_id, it.host_id, it.length]),
        ))
    };
    Ok(IdMap {
        uids: range(uids)?,
        gids: range(gids)?,
    })
}

fn image_name(spec: api::ImageSpec) -> ImageName {
    ImageName {
        reference: spec.image,
        as_written: spec.user_specified_image,
    }
}

fn volume(mount: api::Mount) -> Result<Volume> {
    let is_mapped = !mount.uid_mappings.is_empty() || !mount.gid_mappings.is_empty();
    let id_map = is_mapped
        .then(|| id_map(&mount.uid_mappings, &mount.gid_mappings))
        .transpose()
        .with_context(|| format!("mount {}", mount.container_path))?;
    Ok(Volume {
        propagation: match known(mount.propagation, "mount propagation")? {
            api::MountPropagation::PropagationPrivate => Propagation::Private,
            api::MountPropagation::PropagationHostToContainer => Propagation::FromHost,
            api::MountPropagation::PropagationBidirectional => Propagation::Bidirectional,
        },
        destination: mount.container_path,
        host_path: mount.host_path,
        image: mount
            .image
            .filter(|image| !image.image.is_empty())
            .map(image_name),
        image_sub_path: mount.image_sub_path,
        read_only: mount.readonly,
        recursive_read_only: mount.recursive_read_only,
        options: mount.mount_options,
        relabel: mount.selinux_relabel,
        id_map,
    })
}

#[allow(deprecated, reason = "older clients name their profiles in strings")]
fn security(context: api::LinuxContainerSecurityContext) -> Result<Security> {
    let id = |id: i64| {
        let valid = u32::try_from(id).ok().filter(|id| *id != u32::MAX);
        valid.ok_or_else(|| {
            error_with_code!(
                InvalidArgument,
                "{id} is out of range for a user or group ID"
            )
        })
    };
    let by_number = context
        .run_as_user
        .map(|user| id(user.value))
        .transpose()?
        .map(|uid| uid.to_string());
    let capabilities = context.capabilities.unwrap_or_default();
    let policy: api::SupplementalGroupsPolicy = known(
        context.supplemental_groups_policy,
        "supplemental groups policy",
    )?;
    let Namespaces { pid, users, .. } = namespaces(context.namespace_options)?;
    Ok(Security {
        privileged: context.privileged,
        pid,
        users,
        user: by_number.or(Some(context.run_as_username).filter(|name| !name.is_empty())),
        group: context
            .run_as_group
            .map(|group| id(group.value))
            .transpose()?,
        groups: context
            .supplemental_groups
            .into_iter()
            .map(id)
            .collect::<Result<_>>()?,
        strict_groups: policy == api::SupplementalGroupsPolicy::Strict,
        add_capabilities: capabilities.add_capabilities,
        drop_capabilities: capabilities.drop_capabilities,
        ambient_capabilities: capabilities.add_ambient_capabilities,
        no_new_privileges: context.no_new_privs,
        readonly_root: context.readonly_rootfs,
        apparmor: profile(context.apparmor, &context.apparmor_profile)?,
        selinux: selinux_options(context.selinux_options),
        masked_paths: context.masked_paths,
        readonly_paths: context.readonly_paths,
        seccomp: profile(context.seccomp, &context.seccomp_profile_path)?.unwrap_or_default(),
    })
}

fn selinux_options(options: Option<api::SeLinuxOption>) -> SeLinuxOptions {
    let api::SeLinuxOption {
        user,
        role,
        r#type: kind,
        level,
    } = options.unwrap_or_default();
    SeLinuxOptions {
        user,
        role,
        kind,
        level,
    }
}

/// An absent profile differs from an empty one, which asks for the default.
fn profile(profile: Option<api::SecurityProfile>, legacy: &str) -> Result<Option<Profile>> {
    use api::security_profile::ProfileType;

    let local = |name: &str| Profile::Local(name.strip_prefix("localhost/").unwrap_or(name).into());
    Ok(Some(match (profile, legacy) {
        (Some(profile), _) => match known(profile.profile_type, "profile type")? {
            ProfileType::RuntimeDefault => Profile::Default,
            ProfileType::Unconfined => Profile::Unconfined,
            ProfileType::Localhost => local(&profile.localhost_ref),
        },
        (None, "") => return Ok(None),
        (None, "unconfined") => Profile::Unconfined,
        (None, "runtime/default" | "docker/default") => Profile::Default,
        (None, name) if name.starts_with("localhost/") => local(name),
        (None, name) => bail_with_code!(
            InvalidArgument,
            "the profile {name:?} must begin with localhost/"
        ),
    }))
}
