//! Builds the requests that kubelet would send for a case.

use super::case::{Access, AppChoice, PodChoice, Propagation};
use super::images::PROBE;
use crate::api::security_profile::ProfileType;
use crate::api::*;
use crate::node::has_cgroup_v2;
use crate::request::{self, number, volume};

/// The node's ID for root in a pod's user namespace.
const FIRST_HOST_ID: u32 = 1 << 20;

/// Returns the plain pod, varied by the choices.
pub fn pod(choices: &[PodChoice]) -> PodSandboxConfig {
    let mut pod = request::pod("twin");
    for choice in choices {
        match choice.clone() {
            PodChoice::HostNetwork => pod = pod.on_host_network(),
            PodChoice::PrivilegedPod => pod = pod.privileged(),
            PodChoice::HostPid => pod.namespaces().pid = NamespaceMode::Node.into(),
            PodChoice::HostIpc => pod.namespaces().ipc = NamespaceMode::Node.into(),
            PodChoice::SharedPid => pod.namespaces().pid = NamespaceMode::Pod.into(),
            PodChoice::UserNamespace => pod.namespaces().userns_options = Some(user_namespace()),
            PodChoice::Dns {
                servers,
                searches,
                options,
            } => {
                pod.dns_config = Some(DnsConfig {
                    servers,
                    searches,
                    options,
                })
            }
            PodChoice::Sysctl(key, value) => {
                pod.linux().sysctls.insert(key, value);
            }
        }
    }
    pod
}

fn user_namespace() -> UserNamespace {
    let range = vec![IdMapping {
        container_id: 0,
        host_id: FIRST_HOST_ID,
        length: 65536,
    }];
    UserNamespace {
        mode: NamespaceMode::Pod.into(),
        uids: range.clone(),
        gids: range,
    }
}

/// Returns the plain app, varied by the choices. `image` is the status of the app's image.
pub fn app(choices: &[AppChoice], pod: &PodSandboxConfig, image: &Image) -> ContainerConfig {
    let mut app = plain_app(pod, image);
    for choice in choices {
        vary(&mut app, choice.clone(), &image.id);
    }

    // kubelet always names a user: the image's, without its group, or else root.
    if app.security().run_as_user.is_none() {
        if image.username.is_empty() {
            app.security().run_as_user = image.uid.or(number(0));
        } else {
            app.security().run_as_username = image.username.clone();
        }
    }
    // In a user namespace, kubelet asks for every volume to be idmapped.
    if let Some(users) = app.namespaces().userns_options.clone() {
        for mount in &mut app.mounts {
            mount.uid_mappings = users.uids.clone();
            mount.gid_mappings = users.gids.clone();
        }
    }
    app
}

/// Returns what kubelet sends for an app whose manifest names nothing but an image.
fn plain_app(pod: &PodSandboxConfig, image: &Image) -> ContainerConfig {
    let mut app = request::app("app", "").of_image(&image.id);
    app.command.clear();
    *app.namespaces() = pod.clone().namespaces().clone();
    app.security().seccomp = Some(SecurityProfile {
        profile_type: ProfileType::Unconfined.into(),
        ..Default::default()
    });
    app.resources().cpu_period = 100_000;
    app.resources().cpu_shares = 2;
    app.resources().oom_score_adj = 1000;
    if has_cgroup_v2() {
        app.resources()
            .unified
            .insert("memory.oom.group".into(), "1".into());
    }
    app
}

fn vary(app: &mut ContainerConfig, choice: AppChoice, image_id: &str) {
    match choice {
        AppChoice::Privileged => app.security().privileged = true,
        AppChoice::User(uid) => app.security().run_as_user = number(uid),
        AppChoice::Group(gid) => app.security().run_as_group = number(gid),
        AppChoice::SupplementalGroup(gid) => app.security().supplemental_groups.push(gid),
        AppChoice::StrictGroups => {
            app.security().supplemental_groups_policy = SupplementalGroupsPolicy::Strict.into()
        }
        AppChoice::AddCapability(name) => capabilities(app).add_capabilities.push(name),
        AppChoice::DropCapability(name) => capabilities(app).drop_capabilities.push(name),
        AppChoice::NoNewPrivileges => app.security().no_new_privs = true,
        AppChoice::ReadOnlyRoot => app.security().readonly_rootfs = true,
        AppChoice::DefaultSeccomp => app.security().seccomp = Some(SecurityProfile::default()),
        AppChoice::UnmaskedProc => {
            app.security().masked_paths.clear();
            app.security().readonly_paths.clear();
        }
        AppChoice::Terminal => app.tty = true,
        AppChoice::Stdin => app.stdin = true,
        AppChoice::Command => app.command = vec![PROBE.into(), "from-command".into()],
        AppChoice::Argument(word) => app.args.push(word),
        AppChoice::Variable(key, value) => app.envs.push(KeyValue {
            key,
            value: value.into(),
        }),
        AppChoice::WorkingDirectory(path) => app.working_dir = path,
        AppChoice::KubeletsMounts => add_kubelets_mounts(app),
        AppChoice::Volume {
            source,
            destination,
            access,
            propagation,
        } => {
            let mut mount = volume(&source, &destination);
            mount.readonly = access != Access::Writable;
            mount.recursive_read_only = access == Access::RecursivelyReadOnly;
            mount.set_propagation(match propagation {
                Propagation::Private => MountPropagation::PropagationPrivate,
                Propagation::FromHost => MountPropagation::PropagationHostToContainer,
                Propagation::Bidirectional => MountPropagation::PropagationBidirectional,
            });
            add_mount(app, mount);
        }
        AppChoice::ImageVolume {
            sub_path,
            destination,
        } => {
            let mut mount = volume("", &destination);
            mount.image = request::image(image_id);
            mount.image_sub_path = sub_path;
            mount.readonly = true;
            add_mount(app, mount);
        }
        AppChoice::Device {
            source,
            destination,
            permissions,
        } => {
            app.devices.push(Device {
                host_path: source,
                container_path: destination,
                permissions,
            });
        }
        AppChoice::CpuShares(shares) => app.resources().cpu_shares = shares,
        AppChoice::CpuQuota(quota) => app.resources().cpu_quota = quota,
        AppChoice::Cpus(list) => app.resources().cpuset_cpus = list,
        AppChoice::MemoryMib(mib) => {
            app.resources().memory_limit_in_bytes = mib << 20;
            app.resources().memory_swap_limit_in_bytes = mib << 20;
        }
        AppChoice::OomScore(score) => app.resources().oom_score_adj = score,
        AppChoice::StopSignal(name) => app.set_stop_signal(Signal::from_str_name(&name).unwrap()),
    }
}

fn add_kubelets_mounts(app: &mut ContainerConfig) {
    let mut account = volume(
        "/var/twin/plain/kubelet/account",
        "/var/run/secrets/kubernetes.io/serviceaccount",
    );
    account.readonly = true;
    let hosts = volume("/var/twin/plain/kubelet/hosts", "/etc/hosts");
    let termination_log = volume(
        "/var/twin/plain/kubelet/termination-log",
        "/dev/termination-log",
    );
    for mount in [account, hosts, termination_log] {
        add_mount(app, mount);
    }
}

/// Adds a mount, unless an earlier one spells its destination the same way. The API server would
/// refuse such a pod.
fn add_mount(app: &mut ContainerConfig, mount: Mount) {
    if app
        .mounts
        .iter()
        .all(|earlier| earlier.container_path != mount.container_path)
    {
        app.mounts.push(mount);
    }
}

fn capabilities(app: &mut ContainerConfig) -> &mut Capability {
    app.security().capabilities.get_or_insert_default()
}
