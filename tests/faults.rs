//! Full disks, dead volumes, tight limits, and a short run of `hack/chaos`.

use std::time::Duration;

use lab::api::{ContainerState, ListContainerStatsRequest, ListPodSandboxStatsRequest};
use lab::image::{Image, Layer};
use lab::node::{fill_disk, mount_small_disk};
use lab::request::{BUSYBOX, app, idle, pod, volume};
use lab::shell::write;
use lab::{Init, Node, call, eventually, in_node, sh};

fn pod_in_slice(node: &Node, limits: &str) -> lab::client::Pod {
    write(
        "/run/systemd/system/tight.slice",
        format!("[Slice]\n{limits}\n"),
    );
    node.run_pod(
        pod("tight")
            .on_host_network()
            .with(|pod| pod.linux().cgroup_parent = "tight.slice".into()),
    )
}

#[test]
fn nothing_is_lost_or_left_under_random_faults() {
    in_node(Init::Systemd, |node| {
        assert!(lab::chaos::run(node, 1, 60).contains_key("KillDaemon"))
    });
}

#[test]
fn the_supervisor_survives_a_log_flood_within_16_mib() {
    in_node(Init::Systemd, |node| {
        let tight = pod_in_slice(node, "MemoryMax=16M\nMemorySwapMax=0");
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
        let tight = pod_in_slice(node, "");
        let id = node.add(&tight, idle("app"));
        sh("systemctl set-property --runtime tight.slice CPUQuota=1%");
        (0..10).for_each(|_| assert_eq!(node.try_exec(&id, &["true"], 0).unwrap().exit_code, 0));
        let throttled = "cat $(find /sys/fs/cgroup -path '*/tight.slice/cpu.stat') | sed -n 's/nr_throttled //p'";
        assert!(sh(throttled) != "0" && node.is_ready(&tight));
    });
}

#[test]
fn a_dead_volume_holds_up_its_own_app_alone() {
    in_node(Init::Systemd, |node| {
        // A FUSE server that never answers.
        sh("mkdir /var/dead; exec 3<>/dev/fuse
            mount -i -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0 dead /var/dead; sleep 1000 &>/dev/null &");
        let (sick, sound) = (node.run_pod(pod("sick")), node.run_pod(pod("sound")));
        let neighbour = node.add(&sick, idle("neighbour"));
        let stuck = node
            .try_create(
                &sick,
                idle("stuck").mounting(volume("/var/dead/data", "/data")),
            )
            .unwrap();
        std::thread::scope(|scope| {
            let start = scope.spawn(|| node.try_start(&stuck));
            // Two supervisors, the helper, and its child that has loaded the device filter.
            eventually("the helper hangs", || {
                sh("pgrep --count nacelle-stage1") == "4"
            });
            let threads = || {
                sh(&format!("ls /proc/{}/task | wc -l", node.daemon_pid()))
                    .parse::<u32>()
                    .unwrap()
            };
            let before = threads();
            (0..50).for_each(|_| {
                drop(
                    node.within(Duration::from_millis(5))
                        .try_start(&stuck)
                        .unwrap_err(),
                )
            });
            assert!(
                threads() < before + 10 && sh("pgrep --count nacelle-stage1") == "4",
                "retries pile up"
            );

            assert_eq!(
                node.status(&stuck).state(),
                ContainerState::ContainerCreated
            );
            assert_eq!(
                call!(
                    node.runtime
                        .list_container_stats(ListContainerStatsRequest::default())
                )
                .unwrap()
                .stats
                .len(),
                1
            );
            assert_eq!(
                call!(
                    node.runtime
                        .list_pod_sandbox_stats(ListPodSandboxStatsRequest::default())
                )
                .unwrap()
                .stats
                .len(),
                2
            );
            assert_eq!(node.exec(&neighbour, "hostname"), "sick");
            assert_eq!(node.output_of(&sound, app("app", "hostname")), "sound");
            node.remove_pod(&sick.id);
            let complaint = start.join().unwrap().unwrap_err();
            assert!(
                complaint
                    .message()
                    .contains("open the volume /var/dead/data"),
                "{complaint}"
            );
        });
    });
}

#[test]
fn on_a_full_disk_exits_are_kept_the_daemon_starts_and_removal_works() {
    in_node(Init::Systemd, |node| {
        node.kill_daemon();
        mount_small_disk("/var/lib", 64);
        node.start_daemon(&[]);
        node.pull(BUSYBOX);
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
        let refusals = [
            node.try_pull("lab/more", None).map(drop),
            node.try_run_pod(pod("more")).map(drop),
            node.try_create(&web, idle("more")).map(drop),
        ];
        refusals.into_iter().for_each(|it| {
            assert!(
                it.as_ref().unwrap_err().message().contains("No space left"),
                "{it:?}"
            )
        });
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
        node.kill_daemon();
        mount_small_disk("/var/lib", 64);
        node.start_daemon(&[]);
        node.pull(BUSYBOX);
        let web = node.quick_pod();
        let start_with_room = |blocks: u32| {
            let id = node
                .try_create(&web, idle(&format!("app-{blocks}")))
                .unwrap();
            sh(&format!(
                "cd /var/lib; head -c {} /dev/zero >spare; sync -f .",
                blocks * 4096
            ));
            fill_disk("/var/lib");
            sh("cd /var/lib; rm spare; sync -f .");
            let outcome = node.try_start(&id);
            sh("rm /var/lib/filler*");
            outcome
                .map(|()| assert_eq!(node.exec(&id, "touch /file; echo done"), "done"))
                .err()
        };
        let refusals: Vec<_> = (0..8)
            .filter_map(start_with_room)
            .map(|status| status.message().to_owned())
            .collect();
        let (by_overlayfs, others): (Vec<_>, Vec<_>) = refusals
            .iter()
            .partition(|it| it.contains("disk may be full"));
        assert!(
            !by_overlayfs.is_empty() && others.iter().all(|it| it.contains("No space left")),
            "{refusals:?}"
        );
    });
}

#[test]
fn a_lease_that_lost_its_owner_in_a_power_cut_is_released() {
    in_node(Init::Systemd, |node| {
        let (old, running) = (node.run_pod(pod("old")), node.run_pod(pod("running")));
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
