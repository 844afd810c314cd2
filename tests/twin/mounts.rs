//! Compares the order, overlap and flags of an app's mounts, and its devices.

use lab::api::*;
use lab::request::{app, idle, number, pod, volume};
use lab::twin::generated::case::{Access, AppChoice, Case, ImageChoice, PodChoice, Propagation};
use lab::twin::generated::with_twins;
use lab::twin::twin;
use lab::{node, sh};

/// Returns the choice of a read-only volume.
fn read_only(source: &str, destination: &str, propagation: Propagation) -> AppChoice {
    AppChoice::Volume {
        source: source.into(),
        destination: destination.into(),
        access: Access::ReadOnly,
        propagation,
    }
}

/// Returns a case whose app has these choices, in a privileged pod on the host's network.
fn with_app(app: Vec<AppChoice>) -> Case {
    Case {
        pod: vec![PodChoice::HostNetwork, PodChoice::PrivilegedPod],
        app,
        image: Vec::new(),
    }
}

#[test]
fn node_agents_see_the_hosts_trees_and_leave_the_host_as_it_was() {
    with_twins(|twins| {
        let agent = twins.run(&with_app(vec![read_only(
            "/sys",
            "/sys",
            Propagation::Private,
        )]));
        assert!(
            agent
                .get("app: order of the mounts on /")
                .contains(" /sys/fs/cgroup /sys ")
        );
        // On cgroup v2 the app has a cgroup namespace, and the host's tree begins above that.
        let top = if node::has_cgroup_v2() {
            " from=/../"
        } else {
            " from=/ "
        };
        assert!(agent.get("app: mount /sys > /sys/fs/cgroup").contains(top));

        // Calico's init container and storage drivers ask for volumes like these.
        for path in ["/sys/fs", "/dev", "/etc"] {
            let shared = read_only(path, path, Propagation::Bidirectional);
            let notes = twins.run(&with_app(vec![AppChoice::Privileged, shared]));
            assert_eq!(
                [
                    notes.get("host: mounts meanwhile"),
                    notes.get("host: mounts afterwards")
                ],
                ["", ""],
                "{path}"
            );
            assert!(notes.get("app: mount /").contains("[shared]"), "{path}");
            assert_eq!(
                notes.get("app: mounts listed before their parents"),
                "",
                "{path}"
            );
        }

        // A link in the image must not lead the pod's /etc/hosts into a volume that propagates to
        // the host.
        let shared = read_only("/run", "/run", Propagation::Bidirectional);
        let image = vec![ImageChoice::Symlink {
            path: "etc/hosts".into(),
            target: "../run/shield/panic".into(),
        }];
        let linked = twins.run(&Case {
            image,
            ..with_app(vec![AppChoice::Privileged, shared])
        });
        assert_eq!(
            [linked.get("outcome"), linked.get("host: mounts afterwards")],
            ["ran", ""]
        );

        let host_dev = twins.run(&with_app(vec![read_only(
            "/dev",
            "/dev",
            Propagation::Private,
        )]));
        assert!(
            host_dev
                .get("app: mount /dev > /dev/shm > /dev/shm")
                .contains("size=65536k")
        );
    });
}

/// The file that says whether the kernel is in FIPS mode. Not every kernel has it.
const FIPS_ENABLED: &str = "/proc/sys/crypto/fips_enabled";

#[test]
fn only_what_runc_allows_is_mounted_in_proc() {
    with_twins(|twins| {
        let mut outcome = |volumes: &[(&str, &str)]| {
            let volumes = volumes
                .iter()
                .map(|(source, path)| read_only(source, path, Propagation::Private));
            twins
                .run(&with_app(volumes.collect()))
                .get("outcome")
                .to_owned()
        };

        let file = "/var/twin/plain/file";
        assert_eq!(outcome(&[(file, "/proc/sys/kernel/ns_last_pid")]), "ran");

        // A file that the kernel lacks cannot be covered, even if runc allows its path.
        if !std::fs::exists(FIPS_ENABLED).unwrap() {
            assert_eq!(outcome(&[(file, FIPS_ENABLED)]), "refused");
        }
        assert_eq!(
            outcome(&[("/proc", "/host/proc"), ("/proc/sys", "/host/proc/sys")]),
            "ran"
        );
        assert_eq!(
            outcome(&[(file, "/proc/sys/kernel/core_pattern")]),
            "refused"
        );
        assert_eq!(outcome(&[("/var/twin/plain/empty", "/proc")]), "refused");
    });
}

#[test]
#[ignore = "needs a kernel with /proc/sys/crypto/fips_enabled, which the test VM has"]
fn a_volume_may_cover_fips_enabled_in_proc() {
    assert!(
        std::fs::exists(FIPS_ENABLED).unwrap(),
        "this needs {FIPS_ENABLED}"
    );

    with_twins(|twins| {
        let cover = read_only("/var/twin/plain/file", FIPS_ENABLED, Propagation::Private);
        assert_eq!(twins.run(&with_app(vec![cover])).get("outcome"), "ran");
    });
}

#[test]
fn an_images_odd_root_and_dev_do_not_keep_it_from_running() {
    with_twins(|twins| {
        for mode in [0o700, 0o555] {
            let image = vec![ImageChoice::Directory {
                path: "./".into(),
                mode,
                owner: 1000,
            }];
            let mounted = AppChoice::ImageVolume {
                sub_path: String::new(),
                destination: "/mnt".into(),
            };
            let notes = twins.run(&Case {
                image,
                ..with_app(vec![AppChoice::User(1003), mounted])
            });
            assert_eq!(
                [notes.get("app: file /"), notes.get("app: file /mnt")],
                ["mode=40755 owner=0:0"; 2]
            );
        }

        let image = vec![ImageChoice::Symlink {
            path: "dev".into(),
            target: "/devices".into(),
        }];
        let notes = twins.run(&Case {
            image,
            ..with_app(Vec::new())
        });
        assert!(
            notes
                .get("exec: file /devices/null")
                .contains("device=1:3 read=ok write=ok")
        );
    });
}

/// On cgroup v2 an app has a cgroup namespace of its own, so its cgroup's path is `/` instead.
#[test]
fn an_app_finds_its_id_in_its_cgroups_path_on_v1() {
    with_twins(|twins| {
        let notes = twins.run(&with_app(Vec::new()));
        if node::has_cgroup_v2() {
            assert_eq!(notes.get("app: cgroup in v2"), "/");
        } else {
            assert!(notes.get("app: cgroup in memory").ends_with("/APP_ID"));
        }
    });
}

#[test]
fn devices_and_programs_work_wherever_an_app_puts_them() {
    twin(|side| {
        let pod = side.run_host_network_pod();
        let run = |script: &str| side.output_of(&pod, app("app", script));
        side.expect(
            "a harmless node",
            run("mkdir /c; mknod /c/null c 1 3; echo x >/c/null && echo written"),
            "written",
        );

        let refused = "head: /kmsg: Operation not permitted";
        side.expect(
            "any other node",
            run("mknod /kmsg c 1 11; head -c 1 /kmsg 2>&1 || true"),
            refused,
        );
        side.expect(
            "a node for tun",
            run("mknod /dev/tun c 10 200; true </dev/tun && echo opened"),
            "opened",
        );
        side.expect(
            "a program in /dev/shm",
            run("cp /bin/busybox /dev/shm/echo; /dev/shm/echo ran"),
            "ran",
        );

        sh("mkdir /var/hardened; mount -t tmpfs -o noexec,nosuid,nodev tmpfs /var/hardened");
        let copy = app("copy", "cp /bin/busybox /data/echo; /data/echo ran")
            .mounting(volume("/var/hardened", "/data"));
        side.expect(
            "a program on a noexec mount of the host",
            side.output_of(&pod, copy),
            "ran",
        );
    });
}

#[test]
fn a_read_only_mount_of_the_host_stays_so_unless_the_operator_says_otherwise() {
    twin(|side| {
        sh("mkdir /var/kept; mount --bind -o ro /var/kept /var/kept");
        let pod = side.run_host_network_pod();
        let write = app("write", "touch /data/file && echo written || echo denied")
            .mounting(volume("/var/kept", "/data"));
        side.expect(
            "writing to a read-only mount of the host",
            side.output_of(&pod, write.clone()),
            "denied",
        );

        side.configure("containerd-quirk = ['remount-read-only-volumes']", "");
        side.expect(
            "writing with the quirk",
            side.output_of(&pod, write),
            "written",
        );
    });
}

#[test]
fn a_device_can_belong_to_the_apps_user() {
    twin(|side| {
        let pod = side.run_host_network_pod();
        let owner = |uid, gid| {
            let config = app("owner", "stat -c %u:%g /dev/given").with(|app| {
                app.security().run_as_user = number(uid);
                app.security().run_as_group = number(gid);
                let host_path = "/dev/zero".into();
                let container_path = "/dev/given".into();
                app.devices.push(Device {
                    host_path,
                    container_path,
                    permissions: "rw".into(),
                });
            });
            side.output_of(&pod, config)
        };

        sh("chown 0:6 /dev/zero");
        side.expect("by default", owner(107, 108), "0:6");

        side.configure(
            "device-ownership-from-security-context = true",
            "device_ownership_from_security_context = true",
        );
        side.expect("with the setting", owner(107, 108), "107:108");
        side.expect("with root's group", owner(107, 0), "107:6");
    });
}

#[test]
fn probes_run_in_an_app_that_has_no_dev_null() {
    twin(|side| {
        let pod = side.run_pod(pod("probed").on_host_network().privileged());
        let replaced = side.add(&pod, idle("replaced"));
        side.exec(&replaced, "echo text >/dev/file; mv /dev/file /dev/null");
        side.expect(
            "after it was replaced",
            side.exec(&replaced, "cat; echo probed"),
            "probed",
        );

        let emptied = side.add(
            &pod,
            idle("emptied")
                .privileged()
                .mounting(volume("/var/empty-dev", "/dev")),
        );
        side.expect(
            "with an empty volume at /dev",
            side.exec(&emptied, "cat; echo probed"),
            "probed",
        );
    });
}

#[test]
fn an_images_volume_starts_with_its_files_as_they_are() {
    with_twins(|twins| {
        let image = vec![
            ImageChoice::DeclaredVolume("/data".into()),
            ImageChoice::Directory {
                path: "data".into(),
                mode: 0o2770,
                owner: 1000,
            },
            ImageChoice::File {
                path: "data/file".into(),
                mode: 0o4755,
                owner: 0,
                text: "text".into(),
            },
            ImageChoice::LinkedFiles("data/a/first".into(), "data/second".into()),
        ];
        let notes = twins.run(&Case {
            image,
            ..with_app(Vec::new())
        });
        assert_eq!(
            notes.get("app: file /data"),
            "mode=42770 owner=1000:1000 writable"
        );
        assert_eq!(
            notes.get("app: file /data/file"),
            "mode=104755 owner=0:0 links=1 text=text attribute=kept writable"
        );
        assert!(notes.get("app: file /data/second").contains("links=2"));
    });
}
