//! From a case to its image and to the requests that kubelet would send for it.

use serde_json::json;

use super::case::{Access, AppChoice, ImageChoice, PodChoice, Propagation};
use crate::api::security_profile::ProfileType;
use crate::api::*;
use crate::image::{EntryType, Layer};
use crate::node::has_cgroup_v2;
use crate::request::{self, number, volume};
use crate::twin::inside;

const PROBE: &str = "/probe";
const FIRST_HOST_ID: u32 = 1 << 20;

/// The probe, with a few directories and accounts.
pub fn base_image() -> crate::image::Image {
    let layer = Layer::default()
        .dir("etc", 0o755)
        .dir("tmp", 0o1777)
        .dir("var", 0o755)
        .dir("run", 0o755);
    let layer = layer
        .file(
            "etc/passwd",
            "root:x:0:0::/root:/bin/sh\napp:x:1000:1001::/home/app:/bin/sh\n",
        )
        .file(
            "etc/group",
            "root:x:0:\nwheel:x:10:root\nstaff:x:50:app\napp:x:1001:\n",
        )
        .program(&PROBE[1..], inside::PROBE);
    crate::image::Image::empty()
        .layer(layer)
        .with("Entrypoint", json!([PROBE]))
        .with("Env", json!([]))
}

pub fn image(base: &crate::image::Image, choices: &[ImageChoice]) -> crate::image::Image {
    let (mut image, mut layer, mut variables) = (base.clone(), Layer::default(), Vec::new());
    for choice in choices {
        match choice {
            ImageChoice::ImageUser(user) => image = image.with("User", user.as_str()),
            ImageChoice::ImageVariable(entry) => variables.push(entry.as_str()),
            ImageChoice::ImageWorkingDirectory(path) => {
                image = image.with("WorkingDir", path.as_str())
            }
            ImageChoice::DeclaredVolume(path) => image = image.with("Volumes", json!({path: {}})),
            ImageChoice::ImageStopSignal(name) => image = image.with("StopSignal", name.as_str()),
            ImageChoice::Cmd(word) => image = image.with("Cmd", json!([word])),
            ImageChoice::NextLayer => image = image.layer(std::mem::take(&mut layer)),
            ImageChoice::Directory { path, mode, owner } => {
                layer = layer.owned_by(*owner).dir(path, *mode).owned_by(0)
            }
            ImageChoice::File {
                path,
                mode,
                owner,
                text,
            } => {
                layer = layer
                    .pax("SCHILY.xattr.user.twin", b"kept")
                    .owned_by(*owner);
                layer = layer
                    .entry(EntryType::Regular, path, *mode, "", text.as_bytes())
                    .owned_by(0);
            }
            ImageChoice::Symlink { path, target } => layer = layer.symlink(path, target),
            ImageChoice::LinkedFiles(first, second) => {
                layer = layer.program(first, "linked").hard_link(second, first)
            }
            ImageChoice::Fifo(path) => layer = layer.entry(EntryType::Fifo, path, 0o644, "", &[]),
            ImageChoice::NullDevice(path) => layer = layer.null_device(path),
        }
    }
    image.layer(layer).with("Env", variables)
}

pub fn pod(choices: &[PodChoice]) -> PodSandboxConfig {
    let mut pod = request::pod("twin");
    for choice in choices {
        match choice.clone() {
            PodChoice::HostNetwork => pod = pod.on_host_network(),
            PodChoice::PrivilegedPod => pod = pod.privileged(),
            PodChoice::HostPid => pod.namespaces().pid = NamespaceMode::Node.into(),
            PodChoice::HostIpc => pod.namespaces().ipc = NamespaceMode::Node.into(),
            PodChoice::SharedPid => pod.namespaces().pid = NamespaceMode::Pod.into(),
            PodChoice::UserNamespace => {
                let range = vec![IdMapping {
                    container_id: 0,
                    host_id: FIRST_HOST_ID,
                    length: 65536,
                }];
                let users = UserNamespace {
                    mode: NamespaceMode::Pod.into(),
                    uids: range.clone(),
                    gids: range,
                };
                pod.namespaces().userns_options = Some(users);
            }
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
            PodChoice::Sysctl(key, value) => drop(pod.linux().sysctls.insert(key, value)),
        }
    }
    pod
}

/// `image` is what ImageStatus has said of the app's image.
pub fn app(choices: &[AppChoice], pod: &PodSandboxConfig, image: &Image) -> ContainerConfig {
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
    if let Some(users) = app.namespaces().userns_options.clone() {
        for mount in &mut app.mounts {
            (mount.uid_mappings, mount.gid_mappings) = (users.uids.clone(), users.gids.clone());
        }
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
        AppChoice::KubeletsMounts => {
            let account = volume(
                "/var/twin/plain/kubelet/account",
                "/var/run/secrets/kubernetes.io/serviceaccount",
            );
            add_mount(
                app,
                Mount {
                    readonly: true,
                    ..account
                },
            );
            add_mount(app, volume("/var/twin/plain/kubelet/hosts", "/etc/hosts"));
            add_mount(
                app,
                volume(
                    "/var/twin/plain/kubelet/termination-log",
                    "/dev/termination-log",
                ),
            );
        }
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
            let image = request::image(image_id);
            add_mount(
                app,
                Mount {
                    image,
                    image_sub_path: sub_path,
                    readonly: true,
                    ..volume("", &destination)
                },
            );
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

/// The API server admits one mount for each path, as it is spelled.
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
