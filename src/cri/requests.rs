//! Converts CRI's configurations to nacelle's. What nacelle cannot honour is refused, never
//! dropped.

use anyhow::{Context, Result};
use protocol::{bail_with_code, error_with_code};

use super::api;
use crate::bundle::signal;
use crate::length_limits;
use crate::request::{
    AppConfig, AppName, Device, Dns, EnvValue, IdMap, IdRange, ImageName, Namespaces, PodConfig,
    PodName, Port, Profile, Propagation, Resources, Scope, SeLinuxOptions, Security, Ulimit,
    Volume,
};

/// Returns the configuration of the pod that the request asks for.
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
    let namespace_options = security.namespace_options.unwrap_or_default();
    if namespace_options.cgroupns_options.is_some() {
        bail_with_code!(
            InvalidArgument,
            "a sandbox cannot have cgroupns_options; they are for its containers"
        );
    }
    let namespaces = namespaces(&namespace_options)?;
    let is_isolated = namespaces.network != Scope::Node
        && known::<api::PodNetwork>(config.pod_network, "pod network")?
            == api::PodNetwork::Isolated;
    // Keep only the ports that are published on the host. kubelet lists every port that a pod
    // declares.
    let ports = config
        .port_mappings
        .into_iter()
        .filter(|mapping| mapping.host_port > 0)
        .map(port);

    let pod = PodConfig {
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
        extra_hosts: Vec::new(),
        log_directory: config.log_directory,
        dns: config.dns_config.map(|dns| Dns {
            servers: dns.servers,
            searches: dns.searches,
            options: dns.options,
        }),
        ports: ports.collect::<Result<_>>()?,
        cgroup_parent: linux.cgroup_parent,
        namespaces,
        is_isolated,
        privileged: security.privileged,
        sysctls: linux.sysctls,
        resources: resources(linux.resources.unwrap_or_default()),
        overhead: resources(linux.overhead.unwrap_or_default()),
        selinux: selinux_options(security.selinux_options),
    };
    length_limits::check_pod(&pod)?;
    Ok(pod)
}

/// Returns the configuration of the app that the request asks for.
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

    let app = AppConfig {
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
            .map(|entry| (entry.key, env_value(entry.value)))
            .collect(),
        volumes: config
            .mounts
            .into_iter()
            .map(volume)
            .collect::<Result<_>>()?,
        tmpfs: Vec::new(),
        pids_limit: None,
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
    };
    length_limits::check_app(&app)?;
    Ok(app)
}

/// Returns the limits that a request for a resize asks for.
pub fn new_resources(asked: api::LinuxContainerResources) -> Result<Resources> {
    let resources = resources(asked);
    length_limits::check_resources(&resources)?;
    Ok(resources)
}

/// Converts CRI's limits to nacelle's.
fn resources(resources: api::LinuxContainerResources) -> Resources {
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
            .map(|hugepage| (hugepage.page_size, hugepage.limit))
            .collect(),
        unified: resources.unified,
    }
}

/// Returns the number of a signal. CRI's values are positions in a list, not signal numbers.
pub fn signal_number(signal: api::Signal) -> Option<i32> {
    let name = signal.as_str_name().trim_start_matches("SIGNAL_");
    signal::parse(&name.replace("PLUS", "+").replace("MINUS", "-"))
}

/// Checks that a number is in the range of ports.
pub fn port_number(port: i32) -> Result<u16> {
    u16::try_from(port).map_err(|_| error_with_code!(InvalidArgument, "{port} is not a port"))
}

/// Returns `None` for an empty string, which is how CRI leaves a field unset.
pub fn non_empty(text: String) -> Option<String> {
    if text.is_empty() { None } else { Some(text) }
}

fn env_value(bytes: Vec<u8>) -> EnvValue {
    match String::from_utf8(bytes) {
        Ok(text) => EnvValue::Text(text),
        Err(not_text) => EnvValue::Bytes(not_text.into_bytes()),
    }
}

fn device(device: api::Device) -> Device {
    Device {
        destination: device.container_path,
        host_path: device.host_path,
        permissions: device.permissions,
    }
}

/// Converts an enum's value, and refuses one that is unknown. prost would read a value from a newer
/// client as the default, which may be more lenient.
fn known<T: TryFrom<i32>>(value: i32, what: &str) -> Result<T> {
    value
        .try_into()
        .map_err(|_| error_with_code!(InvalidArgument, "{value} is not a known {what}"))
}

fn port(mapping: api::PortMapping) -> Result<Port> {
    Ok(Port {
        host_port: port_number(mapping.host_port)?,
        container_port: port_number(mapping.container_port)?,
        protocol: known::<api::Protocol>(mapping.protocol, "protocol")?
            .as_str_name()
            .to_lowercase(),
        host_ip: mapping.host_ip,
    })
}

fn namespaces(options: &api::NamespaceOption) -> Result<Namespaces> {
    let users = match &options.userns_options {
        Some(namespace) => user_namespace(namespace)?,
        None => None,
    };
    Ok(Namespaces {
        network: scope(options.network, &options.target_id)?,
        pid: scope(options.pid, &options.target_id)?,
        ipc: scope(options.ipc, &options.target_id)?,
        users,
    })
}

/// Returns the ID map of the pod's user namespace, or `None` if the pod uses the node's.
fn user_namespace(namespace: &api::UserNamespace) -> Result<Option<IdMap>> {
    let has_mappings = !namespace.uids.is_empty() || !namespace.gids.is_empty();
    match known(namespace.mode, "namespace mode")? {
        api::NamespaceMode::Node if !has_mappings => Ok(None),
        api::NamespaceMode::Pod => Ok(Some(id_map(&namespace.uids, &namespace.gids)?)),
        _ => bail_with_code!(
            InvalidArgument,
            "a user namespace is either the pod's, with mappings, or the node's, without"
        ),
    }
}

fn scope(mode: i32, target_id: &str) -> Result<Scope> {
    Ok(match known(mode, "namespace mode")? {
        api::NamespaceMode::Pod => Scope::Pod,
        api::NamespaceMode::Container => Scope::App,
        api::NamespaceMode::Node => Scope::Node,
        api::NamespaceMode::Target => Scope::Target(target_id.into()),
    })
}

fn id_map(uids: &[api::IdMapping], gids: &[api::IdMapping]) -> Result<IdMap> {
    Ok(IdMap {
        uids: id_range(uids)?,
        gids: id_range(gids)?,
    })
}

fn id_range(mappings: &[api::IdMapping]) -> Result<IdRange> {
    let triples: Vec<_> = mappings
        .iter()
        .map(|mapping| [mapping.container_id, mapping.host_id, mapping.length])
        .collect();
    IdRange::new(&triples)
}

fn image_name(spec: api::ImageSpec) -> ImageName {
    ImageName {
        reference: spec.image,
        as_written: spec.user_specified_image,
    }
}

fn volume(mount: api::Mount) -> Result<Volume> {
    let is_mapped = !mount.uid_mappings.is_empty() || !mount.gid_mappings.is_empty();
    let id_map = if is_mapped {
        let map = id_map(&mount.uid_mappings, &mount.gid_mappings)
            .with_context(|| format!("mount {}", mount.container_path))?;
        Some(map)
    } else {
        None
    };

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
        shares_label: false,
        id_map,
    })
}

#[allow(deprecated, reason = "older clients name their profiles in strings")]
fn security(context: api::LinuxContainerSecurityContext) -> Result<Security> {
    let user = match context.run_as_user {
        Some(uid) => Some(user_or_group_id(uid.value)?.to_string()),
        None => non_empty(context.run_as_username),
    };
    let capabilities = context.capabilities.unwrap_or_default();
    let policy: api::SupplementalGroupsPolicy = known(
        context.supplemental_groups_policy,
        "supplemental groups policy",
    )?;
    let namespace_options = context.namespace_options.unwrap_or_default();
    let Namespaces { pid, users, .. } = namespaces(&namespace_options)?;
    let group = match context.run_as_group {
        Some(gid) => Some(user_or_group_id(gid.value)?),
        None => None,
    };

    Ok(Security {
        privileged: context.privileged,
        pid,
        users,
        user,
        group,
        groups: context
            .supplemental_groups
            .into_iter()
            .map(user_or_group_id)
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
        own_cgroup_namespace: own_cgroup_namespace(namespace_options.cgroupns_options)?,
        writable_cgroup: match known(context.cgroup_mount_mode, "cgroup mount mode")? {
            api::CgroupMountMode::Unspecified => None,
            api::CgroupMountMode::ReadOnly => Some(false),
            api::CgroupMountMode::ReadWrite => Some(true),
        },
        ulimits: context
            .ulimits
            .into_iter()
            .map(ulimit)
            .collect::<Result<_>>()?,
    })
}

fn own_cgroup_namespace(options: Option<api::CgroupNamespace>) -> Result<Option<bool>> {
    let Some(options) = options else {
        return Ok(None);
    };
    match known(options.mode, "namespace mode")? {
        api::NamespaceMode::Container => Ok(Some(true)),
        api::NamespaceMode::Node => Ok(Some(false)),
        other => bail_with_code!(
            InvalidArgument,
            "cgroupns_options has the mode {}, and must have CONTAINER or NODE",
            other.as_str_name()
        ),
    }
}

fn ulimit(api::Ulimit { name, soft, hard }: api::Ulimit) -> Result<Ulimit> {
    let (Some(soft), Some(hard)) = (soft, hard) else {
        bail_with_code!(
            InvalidArgument,
            "the ulimit {name:.40} needs both a soft and a hard value"
        );
    };
    Ok(Ulimit {
        name,
        soft: soft.value,
        hard: hard.value,
    })
}

fn user_or_group_id(id: i64) -> Result<u32> {
    match u32::try_from(id) {
        Ok(valid) if valid != u32::MAX => Ok(valid),
        _ => bail_with_code!(
            InvalidArgument,
            "{id} is out of range for a user or group ID"
        ),
    }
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

/// Converts a seccomp or AppArmor profile, or else the string that older clients send.
///
/// An absent profile gives `None`. That differs from an empty one, which asks for the default.
fn profile(profile: Option<api::SecurityProfile>, legacy: &str) -> Result<Option<Profile>> {
    use api::security_profile::ProfileType;

    let Some(profile) = profile else {
        return legacy_profile(legacy);
    };
    Ok(Some(match known(profile.profile_type, "profile type")? {
        ProfileType::RuntimeDefault => Profile::Default,
        ProfileType::Unconfined => Profile::Unconfined,
        ProfileType::Localhost => local_profile(&profile.localhost_ref),
        ProfileType::Oci => bail_with_code!(
            InvalidArgument,
            "nacelle does not support {}",
            super::OCI_PROFILES
        ),
    }))
}

fn legacy_profile(name: &str) -> Result<Option<Profile>> {
    match name {
        "" => Ok(None),
        "unconfined" => Ok(Some(Profile::Unconfined)),
        "runtime/default" | "docker/default" => Ok(Some(Profile::Default)),
        _ if name.starts_with("localhost/") => Ok(Some(local_profile(name))),
        _ => bail_with_code!(
            InvalidArgument,
            "the profile {name:?} must begin with localhost/"
        ),
    }
}

fn local_profile(name: &str) -> Profile {
    Profile::Local(name.strip_prefix("localhost/").unwrap_or(name).into())
}
