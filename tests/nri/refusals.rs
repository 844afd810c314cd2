//! Adjustments that are invalid, or that nacelle cannot apply.

use lab::node::assert_refused;
use lab::nri::Plugin;
use lab::request::{app, idle};
use lab::{Code, Init, in_node, sh};
use serde_json::json;

use super::allow_plugins_time;

#[test]
fn a_bad_adjustment_is_refused_with_its_plugin_and_its_field() {
    use Code::{InvalidArgument, Unimplemented};

    in_node(Init::Systemd, |node| {
        allow_plugins_time(node);
        let plugin = Plugin::start("10-wrong", json!({}));
        let web = node.run_host_network_pod();
        let linux = |section| json!({"linux": section});
        let limits = |resources| json!({"linux": {"resources": resources}});
        let bind = |source| json!({"destination": "/in", "source": source, "type": "bind"});

        #[rustfmt::skip]
        let cases = [
            (json!({"env": [{"key": "A=B"}]}), InvalidArgument, "env: "),
            (json!({"args": ["a\u{0}b"]}), InvalidArgument, "args: "),
            (json!({"rlimits": [{"type": "RLIMIT_FILES"}]}), InvalidArgument, "rlimits: "),
            (json!({"hooks": {"poststop": [{"path": "true"}]}}), InvalidArgument, "hooks: "),
            (json!({"mounts": [bind("/no/such")]}), InvalidArgument, "mounts: mount /in"),
            (json!({"mounts": [bind("etc")]}), InvalidArgument, "mounts: mount /in"),
            (json!({"CDI_devices": [{"name": "no.example/gpu=0"}]}), InvalidArgument, "CDI_devices: "),
            (linux(json!({"devices": [{"path": "/dev/x", "type": "z"}]})), InvalidArgument, "linux.devices: "),
            (linux(json!({"oom_score_adj": {"value": 5000}})), InvalidArgument, "linux.oom_score_adj: "),
            (linux(json!({"sysctl": {"vm.swappiness": "1"}})), InvalidArgument, "linux.sysctl: "),
            (linux(json!({"sysctl": {"net.ipv4.ip_forward": "1"}})), InvalidArgument, "linux.sysctl: "),
            (linux(json!({"net_devices": {"eth0": {}}})), InvalidArgument, "linux.net_devices: "),
            (linux(json!({"scheduler": {"policy": "SCHED_FIFO"}})), InvalidArgument, "linux.scheduler: "),
            (linux(json!({"scheduler": {"policy": 99}})), InvalidArgument, "linux.scheduler: "),
            (linux(json!({"io_priority": {"class": 2, "priority": 8}})), InvalidArgument, "linux.io_priority: "),
            (linux(json!({"memory_policy": {"mode": 2, "nodes": "all"}})), InvalidArgument, "linux.memory_policy: "),
            (linux(json!({"seccomp_policy": {"default_action": "SCMP_ACT_MAYBE"}})), InvalidArgument, "linux.seccomp_policy: "),
            (linux(json!({"seccomp_policy": {"default_action": "SCMP_ACT_NOTIFY"}})), InvalidArgument, "linux.seccomp"),
            (linux(json!({"rdt": {"clos_id": {"value": "gold"}}})), InvalidArgument, "linux.rdt: "),
            (linux(json!({"cgroups_path": "/elsewhere"})), Unimplemented, "linux.cgroups_path"),
            (linux(json!({"namespaces": [{"type": "-pid"}]})), Unimplemented, "linux.namespaces"),
            (limits(json!({"blockio_class": {"value": "slow"}})), Unimplemented, "linux.resources.blockio_class"),
            (limits(json!({"cpu": {"shares": {"value": u64::MAX}}})), InvalidArgument, "linux.resources.cpu.shares"),
            (limits(json!({"cpu": {"cpus": "all"}})), InvalidArgument, "linux.resources.cpu.cpus"),
            (limits(json!({"unified": {"cgroup.procs": "1"}})), InvalidArgument, "linux.resources.unified"),
            (limits(json!({"hugepage_limits": [{"page_size": "../x"}]})), InvalidArgument, "linux.resources.hugepage_limits"),
            (limits(json!({"devices": [{"access": "x"}]})), InvalidArgument, "linux.resources.devices: "),
        ];
        for (adjustment, code, field) in cases {
            plugin.adjust(adjustment);
            assert_refused(
                node.try_create(&web, idle("app")),
                code,
                &["NRI plugin 10-wrong", field],
            );
        }
        assert_eq!(sh(&format!("ls /var/lib/nacelle/pods/{}/apps", web.id)), "");

        // The plugin is still connected, and never hears of a request that is wrong by itself.
        plugin.adjust(json!({"env": [{"key": "A", "value": "right"}]}));
        assert_eq!(node.output_of(&web, app("app", "echo $A")), "right");
        plugin.take_calls();
        let wrong = idle("app").with(|app| app.log_path = "../up".into());
        let error = node.try_create(&web, wrong).unwrap_err();
        assert!(!error.message().contains("plugin"), "{error}");
        assert_eq!(plugin.take_methods(), "");
    });
}
