//! Logs on a tmpfs, whose pages cannot be written back to make room.

use lab::api::ReopenContainerLogRequest;
use lab::load::pods::{LOG_FLOOD, assert_flood_is_logged, mount_tmpfs, pod_with_limits};
use lab::node::{has_cgroup_v2, nacelle};
use lab::request::{app, pod, volume};
use lab::rootless::{self, AS_USER, HOME};
use lab::shell::write;
use lab::{Init, call, eventually, in_node, sh};

#[test]
fn they_are_not_charged_to_the_pod_even_while_the_daemon_is_dead() {
    in_node(Init::Systemd, |node| {
        mount_tmpfs("/var/log/pods");
        let tight = pod_with_limits(node, "MemoryMax=32M");
        let script = format!(
            "until [ -e /cues/go ]; do sleep 0.05; done; {LOG_FLOOD}; touch /cues/done; exec sleep 1000"
        );
        let id = node.add(
            &tight,
            app("app", &script).mounting(volume("/var/cues", "/cues")),
        );
        let path = node.status(&id).log_path;
        let supervisor = node.supervisor_pid(&tight);
        let cgroups = || sh(&format!("cat /proc/{supervisor}/cgroup"));
        let cgroups_before = cgroups();

        node.kill_daemon();
        write("/var/cues/go", "");
        eventually("the last line is logged", || {
            assert!(
                std::fs::exists(format!("/proc/{supervisor}/fd/0")).unwrap(),
                "the supervisor has died"
            );
            sh(&format!("tail -n 1 {path}")).contains(" F 300000 ")
        });
        assert_flood_is_logged(&path);
        assert_eq!(cgroups(), cgroups_before);
        assert_eq!(sh("pgrep --count nacelle-stage1"), "1");

        node.start_daemon(&[]);
        assert!(node.is_ready(&tight));
        node.stop(&id, 0);
        // A finished log has no more pages than its length needs.
        let spare = sh(&format!("echo $(($(stat -c '%b * %B - %s' {path})))"));
        assert!(spare.parse::<u32>().unwrap() < 4096, "{spare}");
    });
}

#[test]
fn rotated_files_are_not_charged_either() {
    in_node(Init::Systemd, |node| {
        mount_tmpfs("/var/log/pods");
        let tight = pod_with_limits(node, "MemoryMax=16M");
        let script = format!("{LOG_FLOOD}; exec sleep 1000");
        let id = node.add(&tight, app("app", &script));
        let path = node.status(&id).log_path;

        let mut rotations = 1000;
        eventually("the last line is logged", || {
            rotations += 1;
            std::fs::rename(&path, format!("{path}.{rotations}")).unwrap();
            let request = ReopenContainerLogRequest {
                container_id: id.clone(),
            };
            call!(node.runtime.reopen_container_log(request)).unwrap();
            sh(&format!("tail -n 1 {path}.{rotations}")).contains(" F 300000 ")
        });
        assert_flood_is_logged(&format!("{path}.*"));
    });
}

#[test]
fn logs_on_a_disk_need_no_cgroup() {
    in_node(Init::Systemd, |node| {
        node.output_of(&node.run_host_network_pod(), app("app", "seq 100000"));
        assert_eq!(sh("find /sys/fs/cgroup -name nacelle.logs"), "");
    });
}

#[test]
#[ignore = "a rootless pod has a memory limit only on cgroup v2; run it with hack/test --vm"]
fn they_are_not_charged_to_a_rootless_pod() {
    in_node(Init::Systemd, |_| {
        assert!(has_cgroup_v2());
        mount_tmpfs("/var/log/pods");
        rootless::add_user(&nacelle(), &[]);
        write(
            format!("{HOME}/.config/systemd/user/tight.slice"),
            "[Slice]\nMemoryMax=32M\nMemorySwapMax=0\n",
        );
        rootless::start_user_manager();
        let cri = rootless::start_daemon("");
        cri.pull("busybox");
        let config = pod("tight").on_host_network();
        let tight =
            cri.run_pod(config.with(|pod| pod.linux().cgroup_parent = "tight.slice".into()));
        assert_eq!(
            sh("cat $(find /sys/fs/cgroup -path '*/tight.slice/memory.max')"),
            (32 << 20).to_string()
        );

        let status = cri.wait_for_exit(&cri.add(&tight, app("app", LOG_FLOOD)));
        assert_eq!((status.exit_code, cri.is_ready(&tight)), (0, true));
        assert_flood_is_logged(&status.log_path);
        cri.remove_pod(&tight.id);
        sh(&format!("{AS_USER} systemctl --user stop runtime"));
    });
}
