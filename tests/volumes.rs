//! Tests an app's root filesystem, and what is mounted in it.

use lab::api::{Mount, MountPropagation, NamespaceMode};
use lab::image::{Image, Layer};
use lab::node::assert_refused;
use lab::request::{self, app, idle, pod, volume};
use lab::shell::write;
use lab::{Code, Init, in_node, sh};
use serde_json::json;

/// Returns a script that prints each of `dirs` that it can write to.
fn writable(dirs: &str) -> String {
    format!("for dir in {dirs}; do touch $dir/probe 2>/dev/null && echo $dir; done; true")
}

#[test]
fn each_app_has_its_own_root_and_the_pod_one_shm() {
    in_node(Init::Systemd, |node| {
        let web = node.run_pod(pod("web"));
        node.output_of(
            &web,
            app("first", "rm /etc/group; touch /mine /dev/shm/ours"),
        );

        let look = || {
            app(
                "second",
                "ls /etc/group /mine /dev/shm/ours 2>/dev/null; stat -c %a /",
            )
        };

        assert_eq!(
            node.output_of(&web, look()),
            "/dev/shm/ours\n/etc/group\n755"
        );
        assert_eq!(
            node.output_of(&node.run_host_network_pod(), look()),
            "/etc/group\n755"
        );

        // A pod in the host's IPC namespace has the host's /dev/shm.
        let host_ipc =
            node.run_pod(pod("host").with(|pod| pod.namespaces().ipc = NamespaceMode::Node.into()));
        node.output_of(&host_ipc, app("app", "echo shared >/dev/shm/hosts"));
        assert_eq!(sh("cat /dev/shm/hosts"), "shared");
    });
}

#[test]
fn volumes_nest_follow_links_and_stay_inside_the_root() {
    in_node(Init::Systemd, |node| {
        node.publish(
            "library/busybox:latest",
            &Image::busybox().layer(Layer::default().symlink("out", "../../../var/escaped")),
        );
        write("/var/data/file", "from the host\n");
        sh("ln -s /var/data /var/link");

        let config = app(
            "app",
            "cat /a/b/file /etc/hosts /var/escaped/file; echo from the app >/a/note",
        )
        .mounting(volume("/var/link", "/a/b"))
        .mounting(volume("/var/made/here", "/a"))
        .mounting(volume("/var/data/file", "/etc/hosts"))
        .mounting(volume("/var/data", "/out"));
        assert_eq!(
            node.output_of(&node.run_host_network_pod(), config),
            ["from the host"; 3].join("\n")
        );
        assert_eq!(
            sh("cat /var/made/here/note; test ! -e /var/escaped"),
            "from the app"
        );
    });
}

#[test]
fn read_only_is_recursive_only_when_asked_and_options_hold() {
    in_node(Init::Systemd, |node| {
        sh(
            "mkdir -p /var/data/sub; mount -t tmpfs tmpfs /var/data/sub; \
             install $(command -v busybox-static) /var/data/true",
        );
        let script = format!(
            "{}; /rw/true && ! /noexec/true",
            writable("/ /rw /ro /ro/sub /rro /rro/sub")
        );
        let config = app("app", &script)
            .with(|app| app.security().readonly_rootfs = true)
            .mounting(volume("/var/data", "/rw"))
            .mounting(Mount {
                readonly: true,
                ..volume("/var/data", "/ro")
            })
            .mounting(Mount {
                readonly: true,
                recursive_read_only: true,
                ..volume("/var/data", "/rro")
            })
            .mounting(Mount {
                mount_options: vec!["noexec".into()],
                ..volume("/var/data", "/noexec")
            });
        assert_eq!(
            node.output_of(&node.run_host_network_pod(), config),
            "/rw\n/ro/sub"
        );
    });
}

#[test]
fn mounts_propagate_as_far_as_asked() {
    in_node(Init::Systemd, |node| {
        let web = node.run_pod(pod("web").privileged());
        let app_with = |propagation: MountPropagation, path: &str| {
            let mount = Mount {
                propagation: propagation.into(),
                ..volume(path, "/data")
            };
            idle(propagation.as_str_name()).privileged().mounting(mount)
        };

        let kinds = [
            MountPropagation::PropagationPrivate,
            MountPropagation::PropagationHostToContainer,
            MountPropagation::PropagationBidirectional,
        ];
        let ids = kinds.map(|propagation| node.add(&web, app_with(propagation, "/var/data")));

        // The host and each app mount a filesystem in the volume. Its mark shows who can see it.
        let mount =
            |dir: &str| format!("mkdir {dir}; mount -t tmpfs tmpfs {dir}; touch {dir}/mark");
        sh(&mount("/var/data/host"));
        for (id, name) in ids.iter().zip(["private", "slave", "shared"]) {
            node.exec(id, &mount(&format!("/data/{name}")));
        }
        let marks = ids
            .each_ref()
            .map(|id| node.exec(id, "cd /data; echo */mark"));
        assert_eq!(
            marks,
            [
                "private/mark",
                "host/mark shared/mark slave/mark",
                "host/mark shared/mark"
            ]
        );
        assert_eq!(sh("cd /var/data; echo */mark"), "host/mark shared/mark");

        // Mounts cannot propagate to the host through a private mount.
        sh("mkdir /var/private; mount -t tmpfs --make-private tmpfs /var/private");
        let other = node.run_pod(pod("other").privileged());
        assert_refused(
            node.try_add(
                &other,
                app_with(MountPropagation::PropagationBidirectional, "/var/private"),
            ),
            Code::FailedPrecondition,
            &["/var/private", "a shared mount"],
        );
    });
}

#[test]
fn a_csi_driver_can_detach_a_volume_as_soon_as_its_user_has_exited() {
    in_node(Init::Systemd, |node| {
        sh("truncate --size 8M /var/disk.img; mkfs.ext4 -q /var/disk.img");
        let shared = Mount {
            propagation: MountPropagation::PropagationBidirectional.into(),
            ..volume("/var/csi", "/csi")
        };
        let driver = idle("driver")
            .privileged()
            .mounting(shared)
            .mounting(volume("/var/disk.img", "/disk.img"));
        let driver = node.add(&node.run_pod(pod("driver").privileged()), driver);
        // If the test fails, the loop device is still freed when the node's last mount of it goes.
        node.exec(
            &driver,
            "mkdir /csi/volume; mount -t ext4 -o loop /disk.img /csi/volume",
        );
        let device = sh("findmnt --noheadings --output SOURCE /var/csi/volume");

        let user = node.add(
            &node.run_pod(pod("user")),
            app("app", "echo data >/data/file").mounting(volume("/var/csi/volume", "/data")),
        );
        assert_eq!(node.wait_for_exit(&user).exit_code, 0);
        assert_eq!(
            node.exec(&driver, "cat /csi/volume/file; umount /csi/volume"),
            "data"
        );

        // The kernel has released the filesystem and the loop device, so no other mount of them is
        // left.
        let name = &device["/dev/".len()..];
        let in_use = sh(&format!(
            "test ! -e /sys/fs/ext4/{name}; losetup --associated /var/disk.img"
        ));
        assert_eq!(in_use, "");
    });
}

#[test]
fn an_agent_enters_a_pods_network_through_the_netns_directory() {
    in_node(Init::Systemd, |node| {
        let pins = Mount {
            propagation: MountPropagation::PropagationHostToContainer.into(),
            ..volume("/var/run/netns", "/netns")
        };
        let agent = node.add(
            &node.run_pod(pod("agent").on_host_network().privileged()),
            idle("app").privileged().mounting(pins),
        );
        let web = node.run_pod(pod("web"));
        let script = format!("nsenter -n/netns/nacelle-{} ip -4 addr show eth0", web.id);
        assert!(node.exec(&agent, &script).contains(&node.address(&web)));

        // The pod can be removed even while another app has a private copy of its namespace's
        // mount.
        node.add(
            &node.run_host_network_pod(),
            idle("holder").mounting(volume("/var/run", "/host")),
        );
        node.remove_pod(&web.id);
        assert_eq!(node.exec(&agent, "ls /netns"), "");
    });
}

#[test]
fn image_volumes_and_an_images_own_volumes() {
    in_node(Init::Systemd, |node| {
        let content = Layer::default()
            .dir("models", 0o755)
            .file("models/weights", "heavy\n")
            .symlink("link", "/models");
        let id = node.publish("lab/data:latest", &Image::empty().layer(content));

        let seeded = Layer::default()
            .owned_by(33)
            .dir("db", 0o700)
            .file("db/seed", "seeded\n");
        node.publish(
            "library/busybox:latest",
            &Image::busybox()
                .layer(seeded)
                .with("Volumes", json!({"/db": {}})),
        );

        let image = |sub_path: &str, to| Mount {
            image: request::image(&id),
            image_sub_path: sub_path.into(),
            readonly: true,
            ..volume("", to)
        };

        let web = node.run_host_network_pod();
        let config = idle("app")
            .mounting(image("", "/whole"))
            .mounting(image("link", "/part"))
            .with(|app| app.security().readonly_rootfs = true);
        let user = node.add(&web, config);

        // The app keeps its volumes after their image is removed.
        node.remove_image(&id);
        let script = format!(
            "cat /whole/models/weights /part/weights /db/seed; stat -c %u:%a /db; {}",
            writable("/whole /part /db")
        );
        assert_eq!(
            node.exec(&user, &script),
            "heavy\nheavy\nseeded\n33:700\n/db"
        );
        assert_eq!(
            node.status(&user).mounts[0].image.as_ref().unwrap().image,
            id
        );

        node.pull("lab/data");
        assert_refused(
            node.try_add(&web, idle("lost").mounting(image("absent", "/part"))),
            Code::InvalidArgument,
            &["mount /part", "has no absent"],
        );
    });
}
