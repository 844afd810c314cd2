//! Full disks, dead volumes, tight limits, and a short run of `hack/chaos`.

use std::time::Duration;

use lab::api::{ContainerState, ListContainerStatsRequest, ListPodSandboxStatsRequest};
use lab::image::{Image, Layer};
use lab::load::pods::pod_with_limits;
use lab::node::{fill_disk, mount_small_disk};
use lab::request::{BUSYBOX, app, idle, pod, volume};
use lab::{Init, Node, call, eventually, in_node, sh};

/// Restarts the daemon with its store on a fresh disk of 64 MiB, and pulls busybox.
fn move_store_to_small_disk(node: &mut Node) {
    node.kill_daemon();
    mount_small_disk("/var/lib", 64);
    node.start_daemon(&[]);
    node.pull(BUSYBOX);
}

/// Fills the store's disk so that exactly this many blocks are free.
fn fill_disk_but_for(blocks: u32) {
    let bytes = blocks * 4096;
    sh(&format!(
        "cd /var/lib; head -c {bytes} /dev/zero >spare; sync -f ."
    ));
    fill_disk("/var/lib");
    sh("cd /var/lib; rm spare; sync -f .");
}

#[test]
fn nothing_is_lost_or_left_under_random_faults() {
    in_node(Init::Systemd, |node| {
        assert!(lab::chaos::run(node, 1, 60).contains_key("KillDaemon"))
    });
}

#[test]
fn each_scenario_of_the_chaos_run_passes() {
    in_node(Init::Systemd, |node| {
        for (name, total) in lab::chaos::run_each_scenario(node, 1) {
            println!("{} of {name} took {:.1?}", total.count, total.time);
        }
    });
}

#[test]
fn the_supervisor_survives_a_log_flood_within_16_mib() {
    in_node(Init::Systemd, |node| {
        let tight = pod_with_limits(node, "MemoryMax=16M");
        let id = node.add(
            &tight,
            app("flood", "yes $(printf %099d 0) | head -n 1000000"),
        );
        let status = node.wait_for_exit(&id);
        assert_eq!((status.exit_code, node.is_ready(&tight)), (0, true));
        assert_eq!(
            sh(&format!("grep -c ' stdout F 0*$' {}", status.log_path)),
            "1000000"
        );
    });
}

#[test]
fn probes_are_answered_within_a_hundredth_of_a_cpu() {
    in_node(Init::Systemd, |node| {
        let tight = pod_with_limits(node, "");
        let id = node.add(&tight, idle("app"));
        sh("systemctl set-property --runtime tight.slice CPUQuota=1%");
        for _ in 0..10 {
            assert_eq!(node.try_exec(&id, &["true"], 0).unwrap().exit_code, 0);
        }
        let times_throttled = sh("cat $(find /sys/fs/cgroup -path '*/tight.slice/cpu.stat') |
            sed -n 's/nr_throttled //p'");
        assert_ne!(times_throttled, "0");
        assert!(node.is_ready(&tight));
    });
}

#[test]
fn a_dead_volume_holds_up_its_own_app_alone() {
    in_node(Init::Systemd, |node| {
        // Mount a FUSE filesystem whose server, `sleep`, never answers.
        sh("mkdir /var/dead
            exec 3<>/dev/fuse
            mount -i -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0 dead /var/dead
            sleep 1000 &>/dev/null &");
        let affected = node.run_pod(pod("affected"));
        let healthy = node.run_pod(pod("healthy"));
        let neighbour = node.add(&affected, idle("neighbour"));
        let stuck = node
            .try_create(
                &affected,
                idle("stuck").mounting(volume("/var/dead/data", "/data")),
            )
            .unwrap();
        std::thread::scope(|scope| {
            let start = scope.spawn(|| node.try_start(&stuck));
            // The three processes are the two supervisors and the helper that starts the app.
            eventually("the helper hangs", || {
                sh("pgrep --count nacelle-stage1") == "3"
            });
            let threads = || {
                sh(&format!("ls /proc/{}/task | wc -l", node.daemon_pid()))
                    .parse::<u32>()
                    .unwrap()
            };
            let before = threads();
            let impatient = node.with_deadline(Duration::from_millis(5));
            for _ in 0..50 {
                impatient.try_start(&stuck).unwrap_err();
            }
            assert!(
                threads() < before + 10 && sh("pgrep --count nacelle-stage1") == "3",
                "retries pile up"
            );

            assert_eq!(
                node.status(&stuck).state(),
                ContainerState::ContainerCreated
            );
            let request = ListContainerStatsRequest::default();
            let apps = call!(node.runtime.list_container_stats(request)).unwrap();
            assert_eq!(apps.stats.len(), 1);
            let request = ListPodSandboxStatsRequest::default();
            let pods = call!(node.runtime.list_pod_sandbox_stats(request)).unwrap();
            assert_eq!(pods.stats.len(), 2);
            assert_eq!(node.exec(&neighbour, "hostname"), "affected");
            assert_eq!(node.output_of(&healthy, app("app", "hostname")), "healthy");
            node.remove_pod(&affected.id);
            let error = start.join().unwrap().unwrap_err();
            assert!(
                error.message().contains("open the volume /var/dead/data"),
                "{error}"
            );
        });
    });
}

#[test]
fn on_a_full_disk_exits_are_kept_the_daemon_starts_and_removal_works() {
    in_node(Init::Systemd, |node| {
        move_store_to_small_disk(node);
        node.registry.push(
            "lab/more:latest",
            &Image::empty().layer(Layer::default().file("file", vec![1; 1 << 20])),
        );
        let web = node.run_pod(pod("web"));
        let id = node.add(
            &web,
            app("app", "trap 'exit 7' TERM; echo ready; sleep 1000 & wait"),
        );
        node.wait_for_output(&id, "ready");

        fill_disk("/var/lib");
        let errors = [
            node.try_pull("lab/more", None).unwrap_err(),
            node.try_run_pod(pod("more")).unwrap_err(),
            node.try_create(&web, idle("more")).unwrap_err(),
        ];
        for error in errors {
            assert!(error.message().contains("No space left"), "{error}");
        }
        node.stop(&id, 60);
        node.try_stop_pod(&web.id).unwrap();
        fill_disk("/var/lib");
        node.restart_daemon(&[]);
        assert_eq!((node.status(&id).exit_code, node.pods().len()), (7, 1));
        node.remove_pod(&web.id);
        node.remove_image(BUSYBOX);
        node.pull("lab/more");
    });
}

#[test]
fn on_a_nearly_full_disk_no_app_starts_with_a_root_that_it_cannot_write() {
    in_node(Init::Systemd, |node| {
        move_store_to_small_disk(node);
        let web = node.run_host_network_pod();

        let mut overlayfs_has_refused = false;
        for free_blocks in 0..8 {
            let config = idle(&format!("app-{free_blocks}"));
            let id = node.try_create(&web, config).unwrap();
            fill_disk_but_for(free_blocks);
            let outcome = node.try_start(&id);
            sh("rm /var/lib/filler*");
            match outcome {
                Ok(()) => assert_eq!(node.exec(&id, "touch /file; echo done"), "done"),
                Err(error) if error.message().contains("disk may be full") => {
                    overlayfs_has_refused = true;
                }
                Err(error) => assert!(error.message().contains("No space left"), "{error}"),
            }
        }
        assert!(overlayfs_has_refused);
    });
}

#[test]
fn a_lease_that_lost_its_owner_in_a_power_cut_is_released() {
    in_node(Init::Systemd, |node| {
        let old = node.run_pod(pod("old"));
        let running = node.run_pod(pod("running"));
        // A power cut can leave a lease's file empty, so that it no longer names its pod.
        let leases = "/var/lib/cni/networks/lab";
        sh(&format!(
            "truncate --size 0 {leases}/{}; ip netns delete nacelle-{}",
            node.address(&old),
            old.id
        ));
        node.remove_pod(&old.id);
        assert_eq!(
            sh(&format!("cd {leases}; echo 10.*")),
            node.address(&running)
        );
    });
}
