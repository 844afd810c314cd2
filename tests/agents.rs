//! Tests what monitoring and security agents look for on a node: apps' cgroups, and containerd's
//! socket.

use std::fs;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use lab::cluster::{Cluster, container};
use lab::node::has_cgroup_v2;
use lab::request::{app, idle, pod};
use lab::runtime::Runtime;
use lab::shell::{try_sh, write};
use lab::{Cri, Init, eventually, in_node, sh};
use serde_json::json;

const CONTAINERDS_SOCKET: &str = "/run/containerd/containerd.sock";

/// What an agent learns of one app from the API server.
struct Watched {
    pod_uid: String,
    id: String,
}

/// Returns the hierarchy that the agents search.
fn cgroup_root() -> &'static Path {
    Path::new(if has_cgroup_v2() {
        "/sys/fs/cgroup"
    } else {
        "/sys/fs/cgroup/memory"
    })
}

/// Returns the cgroup of a process, from the root of that hierarchy.
fn cgroup_of(pid: i64) -> String {
    let marker = if has_cgroup_v2() { "0::" } else { ":memory:" };
    let membership = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
    let mut paths = membership
        .lines()
        .filter_map(|line| line.split_once(marker));
    paths.next().unwrap().1.to_owned()
}

/// Falco goes from a process's cgroup to its container. The path must end with a whole ID, between
/// one of a few pairs of words.
fn falco_finds(cgroup: &str) -> Option<&str> {
    let layouts = [
        ("/", ""),
        ("/cri-containerd-", ".scope"),
        ("/crio-", ".scope"),
    ];
    layouts.into_iter().find_map(|(before, after)| {
        let (_, id) = cgroup.strip_suffix(after)?.rsplit_once(before)?;
        Some(id).filter(|id| id.len() == 64 && id.chars().all(|digit| digit.is_ascii_hexdigit()))
    })
}

/// Tetragon searches for a cgroup that has the pod's UID in its name, and then among that one's
/// children for the app's ID.
fn tetragon_finds(app: &Watched) -> Option<PathBuf> {
    let pattern = app.pod_uid.replace('-', "[-_]");
    let root = cgroup_root().display();
    let of_pod = sh(&format!(
        "find {root} -type d -name '*{pattern}*' -print -quit"
    ));
    let mut children = fs::read_dir(of_pod).unwrap().map(|entry| entry.unwrap());
    let found = children.find(|child| child.file_name().to_string_lossy().contains(&app.id))?;
    Some(found.path())
}

/// Cilium works out the few paths that a best-effort pod's app may have, and tries those.
fn cilium_finds(app: &Watched) -> Option<PathBuf> {
    let Watched { pod_uid, id } = app;
    let slice = format!(
        "kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod{}.slice",
        pod_uid.replace('-', "_")
    );
    let mut paths = vec![format!("kubepods/besteffort/pod{pod_uid}/{id}")];
    for runtime in ["cri-containerd", "crio", "docker"] {
        paths.push(format!("{slice}/{runtime}-{id}.scope"));
    }
    paths
        .iter()
        .map(|path| cgroup_root().join(path))
        .find(|path| path.exists())
}

/// Runs a pod under kubelet, and returns whether Falco, Tetragon and Cilium each find its app.
fn agents_find_an_app(cluster: &Cluster, cri: &Cri, name: &str) -> [bool; 3] {
    cluster.run(
        name,
        json!({"containers": [container("app", "exec sleep 1000000")]}),
    );
    let object = format!("pod {name}");
    let prefixed = cluster.get(&object, ".status.containerStatuses[0].containerID");
    let app = Watched {
        pod_uid: cluster.get(&object, ".metadata.uid"),
        id: prefixed.split_once("://").unwrap().1.into(),
    };

    let cgroup = cgroup_of(cri.pid(&app.id));
    // Tetragon can also ask CRI for the path.
    assert_eq!(
        cri.info(&app.id)["runtimeSpec"]["linux"]["cgroupsPath"],
        cgroup
    );
    let directory = Some(cgroup_root().join(cgroup.trim_start_matches('/')));
    [
        falco_finds(&cgroup) == Some(&app.id),
        tetragon_finds(&app) == directory,
        cilium_finds(&app) == directory,
    ]
}

#[test]
fn falco_finds_every_app_and_tetragon_and_cilium_those_with_flat_cgroups() {
    in_node(Init::Systemd, |node| {
        let cluster = Cluster::start(json!({}));
        assert_eq!(
            agents_find_an_app(&cluster, node, "nested"),
            [true, false, false]
        );
        node.restart_daemon(&["--cgroup-layout", "flat"]);
        assert_eq!(agents_find_an_app(&cluster, node, "flat"), [true; 3]);
        cluster.kubectl("delete pods --all");
        assert_eq!(sh("find /sys/fs/cgroup -name 'cri-containerd-*'"), "");
    });
}

#[test]
fn without_systemd_a_flat_cgroup_has_the_bare_id() {
    in_node(Init::None, |node| {
        node.restart_daemon(&["--cgroup-layout", "flat"]);
        let parent = "/kubepods/besteffort/pod1-2";
        let web = node.run_pod(pod("web").with(|pod| pod.linux().cgroup_parent = parent.into()));
        let app = Watched {
            pod_uid: "1-2".into(),
            id: node.add(&web, idle("app")),
        };
        let cgroup = cgroup_of(node.pid(&app.id));
        assert_eq!(cgroup, format!("{parent}/{}", app.id));
        assert_eq!(falco_finds(&cgroup), Some(app.id.as_str()));
        assert!(tetragon_finds(&app).is_some() && tetragon_finds(&app) == cilium_finds(&app));

        node.remove_pod(&web.id);
        assert_eq!(sh(&format!("find /sys/fs/cgroup -name {}", app.id)), "");
    });
}

/// The name has `cgroups::` in it, so that `hack/test` runs these on cgroup v2 as well.
mod flat_cgroups {
    use super::*;

    #[test]
    fn apps_keep_their_limits_and_end_with_their_pod_however_that_ends() {
        in_node(Init::Systemd, |node| {
            node.restart_daemon(&["--cgroup-layout", "flat"]);
            let start = |name: &str| {
                let config = pod(name).on_host_network();
                let pod = node
                    .run_pod(config.with(|pod| pod.linux().cgroup_parent = "flat.slice".into()));
                let id = node.add(&pod, idle("app").limited_to_mib(64));
                (node.pid(&id), id, pod)
            };
            let [stopped, killed, unwatched, damaged, both] = ["a", "b", "c", "d", "e"].map(start);
            let wait_for_end = |pid: i64| {
                eventually("the app has ended", || {
                    !fs::exists(format!("/proc/{pid}")).unwrap()
                });
            };

            let (pid, id, web) = stopped;
            sh("systemctl daemon-reload");
            assert_eq!(
                cgroup_of(pid),
                format!("/flat.slice/cri-containerd-{id}.scope")
            );
            let limit =
                "cd /sys/fs/cgroup; cat memory.max 2>/dev/null || cat memory/memory.limit_in_bytes";
            assert_eq!(node.exec(&id, limit), (64 << 20).to_string());
            let hog = node.add(&web, app("hog", "exec tail /dev/zero").limited_to_mib(16));
            assert_eq!(node.wait_for_exit(&hog).reason, "OOMKilled");
            node.try_stop_pod(&web.id).unwrap();
            wait_for_end(pid);

            sh(&format!("kill -KILL {}", node.supervisor_pid(&killed.2)));
            wait_for_end(killed.0);

            let [first, second] = [&unwatched.2, &both.2].map(|pod| node.supervisor_pid(pod));
            node.kill_daemon();
            sh(&format!("kill -KILL {first} {second}"));
            for pod in [&damaged.2, &both.2] {
                write(format!("/var/lib/nacelle/pods/{}/pod.json", pod.id), "{");
            }
            // This pod's directory has been replaced by a file.
            let not_a_pod = "f".repeat(64);
            write(format!("/var/lib/nacelle/pods/{not_a_pod}"), "");
            // A pod keeps its layout, whatever the setting is later.
            node.start_daemon(&[]);
            wait_for_end(unwatched.0);
            wait_for_end(damaged.0);
            wait_for_end(both.0);
            for id in [damaged.2.id, both.2.id, not_a_pod] {
                lab::shell::until("the damaged pod is gone", || {
                    try_sh(&format!("test ! -e /var/lib/nacelle/pods/{id}"))
                });
            }
        });
    }
}

#[test]
fn cri_is_served_at_containerds_socket_and_containerds_own_api_is_refused_by_name() {
    in_node(Init::Systemd, |node| {
        let web = node.run_host_network_pod();
        let id = node.add(&web, idle("app"));
        assert_eq!(Cri::new(CONTAINERDS_SOCKET).apps()[0].id, id);

        let ctr = |arguments: &str| try_sh(&format!("ctr --namespace k8s.io {arguments}"));
        let info = ctr(&format!("containers info {id}")).unwrap();
        let info: serde_json::Value = info.parse().unwrap();
        assert_eq!(info["Labels"]["io.cri-containerd.kind"], "container");
        assert_eq!(info["Spec"]["process"]["args"][0], "sh");
        assert!(
            ctr(&format!("containers info {}", &id[..12]))
                .unwrap_err()
                .contains("not found")
        );
        let refusal = ctr("images list").unwrap_err();
        assert!(refusal.contains("this socket is nacelle's"), "{refusal}");

        sh(&format!("kill {}", node.daemon_pid()));
        let sockets = || sh("find /run/containerd /run/nri -type s");
        eventually("the sockets are removed", || sockets().is_empty());
        node.restart_daemon(&["--no-containerd-socket", "--no-nri"]);
        assert_eq!(sockets(), "");
    });
}

#[test]
fn a_live_containerd_keeps_its_sockets() {
    in_node(Init::Systemd, |node| {
        let start_containerd = || {
            let config = lab::runtime::containerd_config(
                CONTAINERDS_SOCKET,
                &lab::shell::tool("runc"),
                true,
            );
            write("/etc/containerd/config.toml", config);
            write(
                "/run/systemd/system/containerd.service",
                lab::runtime::containerd_unit(),
            );
            sh("systemctl start containerd");
            Cri::new(CONTAINERDS_SOCKET).wait_until_serving();
        };
        let owners = || {
            sh(
                "ss --unix --listening --processes --no-header | grep -E '(containerd|nri).sock ' | grep -o '((\"[a-z]*' | sort -u",
            )
        };
        let inodes = || {
            sh(&format!(
                "stat --format %i {CONTAINERDS_SOCKET} /run/nri/nri.sock"
            ))
        };

        // containerd takes the paths from a running nacelle, which must not remove them afterwards.
        start_containerd();
        let before = inodes();
        node.kill_daemon();
        Runtime::Nacelle.start(&node.program);
        assert_eq!((inodes(), owners()), (before, "((\"containerd".into()));
        let log = sh("journalctl --sync; journalctl --unit runtime --output cat");
        assert_eq!(
            log.matches("another program is listening there").count(),
            2,
            "{log}"
        );

        sh("systemctl stop containerd; systemctl restart runtime");
        assert_eq!(owners(), "((\"nacelle");
        start_containerd();
        let before = inodes();
        sh("systemctl stop runtime");
        assert_eq!(inodes(), before);
        sh("systemctl stop containerd");

        // A program that accepts no connection is still alive.
        let _stuck = UnixListener::bind(CONTAINERDS_SOCKET).unwrap();
        let before = sh(&format!("stat --format %i {CONTAINERDS_SOCKET}"));
        node.start_daemon(&[]);
        assert_eq!(
            sh(&format!("stat --format %i {CONTAINERDS_SOCKET}")),
            before
        );
    });
}
