//! Tests pods that have a user namespace of their own, which Kubernetes calls `hostUsers: false`.

use lab::api::*;
use lab::client::Pod;
use lab::cluster::{Cluster, container};
use lab::image::{EntryType, Image, Layer, compile};
use lab::node::{assert_refused, has_cgroup_v2};
use lab::request::{self, FIRST_HOST_ID, app, idle, number, pod, volume};
use lab::shell::{tool, try_sh, until, write};
use lab::{Code, Init, Node, in_node, sh};
use serde_json::json;

/// Returns a mapping of the pod's first 65,536 IDs to those that begin at `host_id`.
fn range(host_id: u32) -> Vec<IdMapping> {
    vec![IdMapping {
        container_id: 0,
        host_id,
        length: 65536,
    }]
}

/// Returns a pod whose user namespace has these mappings, for both users and groups.
fn mapped(name: &str, mappings: Vec<IdMapping>) -> PodSandboxConfig {
    let users = UserNamespace {
        mode: NamespaceMode::Pod.into(),
        uids: mappings.clone(),
        gids: mappings,
    };
    pod(name).with(|pod| pod.namespaces().userns_options = Some(users))
}

/// Runs an app in the pod's user namespace, and returns its output.
fn output_inside(node: &Node, pod: &Pod, config: ContainerConfig) -> String {
    node.output_of(pod, config.inside(pod))
}

/// Adds a capability to an app's request.
fn with_capability(config: ContainerConfig, capability: &str) -> ContainerConfig {
    config.with(|app| {
        app.security()
            .capabilities
            .get_or_insert_default()
            .add_capabilities
            .push(capability.into())
    })
}

/// The pods have different IDs on the host, but see the same owners. The image's files on disk stay
/// as they are.
#[test]
fn under_kubelet_two_pods_share_an_image_and_a_volume() {
    in_node(Init::Systemd, |node| {
        node.publish(
            "library/busybox:latest",
            &Image::busybox().layer(Layer::default().owned_by(33).file("owned", "")),
        );
        let store =
            || sh("find /var/lib/nacelle/layers -printf '%p %U %G %b %C@\\n' | sort | sha256sum");
        let before = store();
        let cluster = Cluster::start(json!({}));
        sh("install -d -o 33 -g 34 /var/data");

        let mut host_ids = Vec::new();
        for name in ["one", "two"] {
            let mut app = container("app", "exec sleep 1000");
            app["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
            cluster.run(
                name,
                json!({
                    "hostUsers": false,
                    "containers": [app],
                    "volumes": [{"name": "data", "hostPath": {"path": "/var/data"}}],
                }),
            );
            let script = format!(
                "touch /data/{name} /new; \
                 stat -c %u:%g / /bin/sh /owned /new /data /data/{name} /etc/hosts /etc/hostname \
                 /dev/shm"
            );
            assert_eq!(
                cluster.kubectl(&format!("exec {name} -- sh -c '{script}' | xargs")),
                "0:0 0:0 33:33 0:0 33:34 0:0 0:0 0:0 0:0"
            );

            let id = cluster.get(
                &format!("pod {name}"),
                ".status.containerStatuses[0].containerID",
            );
            let pid = node.pid(&id["nacelle://".len()..]);
            let host_id: u32 = sh(&format!("stat -c %u /proc/{pid}")).parse().unwrap();
            host_ids.push(host_id);
        }

        assert!(host_ids[0] != host_ids[1], "{host_ids:?}");
        assert!(host_ids.iter().all(|id| *id >= 65536), "{host_ids:?}");
        assert_eq!(sh("stat -c %u /var/data/{one,two}"), "0\n0");
        assert_eq!(store(), before);
        cluster.kubectl("delete pods one two");
    });
}

#[test]
fn the_user_namespace_owns_the_pods_other_namespaces() {
    in_node(Init::Systemd, |node| {
        for mode in [NamespaceMode::Container, NamespaceMode::Pod] {
            let sysctls = [
                ("net.ipv4.ping_group_range", "0 100"),
                ("kernel.shmmni", "1234"),
                ("kernel.domainname", "lab"),
                ("user.max_user_namespaces", "7"),
            ];
            let read = "cd /proc/sys; \
                        echo $(cat net/ipv4/ping_group_range kernel/shmmni kernel/domainname \
                        user/max_user_namespaces)";
            let before = sh(read);

            let web = node.run_pod(
                mapped(mode.as_str_name(), range(FIRST_HOST_ID)).with(|pod| {
                    pod.namespaces().pid = mode.into();
                    pod.linux().sysctls = sysctls
                        .map(|(key, value)| (key.into(), value.into()))
                        .into();
                }),
            );
            let config = with_capability(with_capability(idle("app"), "NET_ADMIN"), "SYS_ADMIN");
            let id = node.add(&web, config.inside(&web));

            // Each row has a namespace's type, its number, and the number of its owner.
            let owners = sh(&format!(
                "lsns --task {} --noheadings --output TYPE,NS,ONS",
                node.pid(&id)
            ));
            let rows: Vec<Vec<_>> = owners
                .lines()
                .map(|line| line.split_whitespace().collect())
                .collect();
            let users = rows.iter().find(|row| row[0] == "user").unwrap()[1];
            let mut owned: Vec<_> = rows
                .iter()
                .filter(|row| row[2] == users)
                .map(|row| row[0])
                .collect();
            owned.sort_unstable();
            let kinds = if has_cgroup_v2() {
                "cgroup ipc mnt net pid uts"
            } else {
                "ipc mnt net pid uts"
            };
            assert_eq!(owned.join(" "), kinds);

            // The pod has its sysctls, and its root may change its hostname and its network.
            assert_eq!(node.exec(&id, read), "0 100 1234 lab 7");
            assert_eq!(sh(read), before);
            assert_eq!(
                node.exec(
                    &id,
                    "hostname renamed; ip link set eth0 mtu 1300; echo $(cat /proc/self/uid_map)"
                ),
                format!("0 {FIRST_HOST_ID} 65536")
            );
        }
    });
}

#[test]
fn setuid_file_capabilities_image_volumes_and_terminals_work_inside() {
    in_node(Init::Systemd, |node| {
        let euid = compile(
            "#include <stdio.h>\n#include <unistd.h>\n\
             int main(void) { printf(\"%d\\n\", geteuid()); }",
        );
        // This is the attribute that `setcap cap_net_raw=ep` writes.
        let net_raw = [0x0200_0001_u32, 1 << 13, 0, 0, 0]
            .map(u32::to_le_bytes)
            .concat();
        let layer = Layer::default()
            .entry(EntryType::Regular, "bin/euid", 0o4755, "", &euid)
            .pax("SCHILY.xattr.security.capability", &net_raw)
            .program(
                "capable/grep",
                std::fs::read(tool("busybox-static")).unwrap(),
            )
            .owned_by(33)
            .dir("db", 0o700);
        let id = node.publish(
            "library/busybox:latest",
            &Image::busybox()
                .layer(layer)
                .with("Volumes", json!({"/db": {}, "/fresh": {}})),
        );

        let web = node.run_pod(mapped("web", range(FIRST_HOST_ID)));
        let script = "euid; /capable/grep CapEff /proc/self/status; \
                      stat -c %u /db /fresh /image/db; echo reopened >/dev/stdout";
        let user = |config: ContainerConfig| {
            let image = Mount {
                image: request::image(&id),
                readonly: true,
                ..volume("", "/image")
            };
            config
                .mounting(image)
                .with(|app| app.security().run_as_user = number(33))
        };

        let expected = "0\nCapEff:\t0000000000002000\n33\n0\n33\nreopened";
        let piped = user(app("app", script));
        assert_eq!(output_inside(node, &web, piped), expected);

        let on_terminal = user(app("app", script)).with(|app| app.tty = true);
        assert_eq!(output_inside(node, &web, on_terminal), expected);

        let server = node.add(
            &web,
            user(app("server", "exec httpd -f -h /etc")).inside(&web),
        );
        assert_eq!(node.exec(&server, script), expected);

        let in_terminal = sh(&format!(
            "sleep 1 | script -qec \"crictl exec -it {server} sh -c 'tty >/dev/stdout'\" /dev/null"
        ));
        assert!(in_terminal.ends_with("/dev/pts/0"), "{in_terminal:?}");

        sh(&format!(
            "systemd-run --quiet \"$(command -v crictl)\" port-forward {} 8080:80",
            web.id
        ));
        let page = until("it forwards", || {
            try_sh("curl --silent --fail 127.0.0.1:8080/hostname")
        });
        assert_eq!(page, "web");
    });
}

#[test]
fn not_even_its_root_makes_a_read_only_volume_or_its_limits_writable() {
    in_node(Init::Systemd, |node| {
        let web = node.run_pod(mapped("web", range(FIRST_HOST_ID)).privileged());
        let script = "mount -t tmpfs tmpfs /tmp && echo mounts; \
                      mount -o remount,bind,rw /data 2>/dev/null; touch /data/file 2>&1; \
                      cd /sys/fs/cgroup; cd memory 2>/dev/null; \
                      mount -o remount,bind,rw . 2>/dev/null; mkdir child 2>&1; true";
        let config = app("app", script).privileged().mounting(Mount {
            readonly: true,
            ..volume("/var/data", "/data")
        });
        let output = output_inside(node, &web, config);
        assert_eq!(output.matches("Read-only file system").count(), 2);
    });
}

#[test]
fn bad_mappings_and_volumes_are_refused_by_name() {
    in_node(Init::Systemd, |node| {
        let one = |container_id, host_id, length| {
            vec![IdMapping {
                container_id,
                host_id,
                length,
            }]
        };

        for (config, phrase) in [
            (
                mapped("web", range(0)),
                "[0:0:65536] includes the host's root",
            ),
            (
                mapped("web", one(1, FIRST_HOST_ID, 9)),
                "[1:1048576:9] leaves out the pod's root",
            ),
            (
                mapped("web", one(0, u32::MAX, 9)),
                "runs past the highest ID",
            ),
            (mapped("web", Vec::new()), "[] must be exactly one range"),
            (
                mapped("web", range(FIRST_HOST_ID)).on_host_network(),
                "cannot use the host's network namespace",
            ),
        ] {
            assert_refused(node.try_run_pod(config), Code::InvalidArgument, &[phrase]);
        }

        let web = node.run_pod(mapped("web", range(FIRST_HOST_ID)));
        assert_refused(
            node.try_create(&web, idle("app")),
            Code::InvalidArgument,
            &["user namespace differs from its pod's"],
        );

        let unmapped_user = idle("app")
            .inside(&web)
            .with(|app| app.security().run_as_user = number(70000));
        assert_refused(
            node.try_create(&web, unmapped_user),
            Code::InvalidArgument,
            &["user 70000 is not among the 65536 IDs"],
        );

        let unmappable = idle("app")
            .mounting(volume("/sys/class", "/data"))
            .inside(&web);
        assert_refused(
            node.try_add(&web, unmappable),
            Code::FailedPrecondition,
            &["map the IDs of the volume /sys/class"],
        );
    });
}

#[test]
fn harmless_devices_can_be_made_where_the_operator_allows_it() {
    in_node(Init::Systemd, |node| {
        let web = node.run_pod(mapped("web", range(FIRST_HOST_ID)));
        assert!(
            output_inside(node, &web, app("app", "mknod /null c 1 3 2>&1; true"))
                .ends_with("Operation not permitted")
        );

        // The link `out` must be followed inside the app's root, and not on the host.
        node.restart_daemon(&["--emulate-mknod"]);
        let script = "mkdir /d; cd /d; ln -s /var/../../.. out; mknod zero c 1 5; \
                      mknod /d/out/null c 1 3; mknod full c 1 7; mknod pipe p; \
                      head -c 3 zero | xxd -p; echo gone >/null; wc -c </null; \
                      ! echo x 2>/dev/null >full";
        assert_eq!(output_inside(node, &web, app("app", script)), "000000\n0");
        assert!(!std::fs::exists("/null").unwrap());

        sh("install -d -o 70000 /var/data");
        let id = node.add(
            &web,
            idle("app")
                .mounting(volume("/var/data", "/foreign"))
                .inside(&web),
        );
        assert_eq!(node.exec(&id, script), "000000\n0");

        for (command, why) in [
            ("mknod /mem c 1 1", "Operation not permitted"),
            ("mknod /disk b 1 3", "Operation not permitted"),
            ("mknod /etc/passwd c 1 3", "File exists"),
            ("mknod /foreign/null c 1 3", "Permission denied"),
            (
                "su nobody -s /bin/sh -c 'mknod /tmp/null c 1 3'",
                "Operation not permitted",
            ),
        ] {
            let error = node.exec(&id, &format!("! {command} 2>&1"));
            assert!(error.ends_with(why), "{command}: {error}");
        }
    });
}

#[test]
fn an_unprivileged_pod_with_an_unmasked_proc_builds_an_image() {
    in_node(Init::Systemd, |node| {
        let policy = json!({"default": [{"type": "insecureAcceptAnything"}]});
        let tools = Layer::default()
            // A newer buildah refuses to start without netavark, even where it makes no network.
            .with_libraries(&["/usr/bin/buildah", "/usr/lib/podman/netavark"])
            .file("etc/containers/policy.json", policy.to_string())
            .dir("var/tmp", 0o1777);
        node.publish("lab/builder:latest", &Image::busybox().layer(tools));
        sh(&format!(
            "mkdir -p /var/work; \
             skopeo copy --quiet --insecure-policy \
             --src-tls-verify=false docker://{}/library/busybox oci:/var/work/base",
            node.registry.host
        ));
        write(
            "/var/work/context/Containerfile",
            "FROM oci:base\nRUN echo \"built by $(id -u)\" >/made && chown 33 /made\n",
        );

        let web = node.run_pod(mapped("web", range(FIRST_HOST_ID)));
        let builder = |script: &str| {
            let config = app("app", script)
                .of_image("lab/builder")
                .mounting(volume("/var/work", "/work"));
            config.with(|app| {
                app.security().masked_paths.clear();
                app.security().readonly_paths.clear();
                app.security().seccomp = None;
                // Where the host has AppArmor, the default profile forbids every mount.
                app.security().apparmor = Some(SecurityProfile {
                    profile_type: security_profile::ProfileType::Unconfined.into(),
                    ..Default::default()
                });
            })
        };

        // First the app takes a builder's steps by hand, and then it runs buildah.
        let nested = "cd /work; mkdir -p upper work root; unshare -Urmpf sh -ec '
            mount -t overlay -o lowerdir=/bin,upperdir=upper,workdir=work,userxattr overlay \
                      root; cd root; mkdir proc old
            mount -t proc proc proc; pivot_root . old; /busybox cat /proc/1/comm'";
        assert_eq!(output_inside(node, &web, builder(nested)), "busybox");

        let build = "cd /work; export BUILDAH_ISOLATION=chroot; \
                     buildah() { /usr/bin/buildah --root /work/store --runroot /work/run \
                     --storage-driver overlay \"$@\"; }
            buildah build --quiet --tag made context >/dev/null && \
                     buildah run \"$(buildah from made)\" -- sh -c 'cat /made; stat -c %u /made'";
        assert_eq!(output_inside(node, &web, builder(build)), "built by 0\n33");
    });
}

#[test]
fn attach_reaches_an_app_inside() {
    in_node(Init::Systemd, |node| {
        let web = node.run_pod(mapped("web", range(FIRST_HOST_ID)));
        let config = app("app", "wc -l").with(|app| {
            app.stdin = true;
            app.stdin_once = true;
        });
        let id = node.add(&web, config.inside(&web));
        assert_eq!(sh(&format!("seq 1000 | crictl attach -i {id}")), "1000");
    });
}
