//! Compares what an NRI plugin is told, and what its adjustments do to an app.

use lab::api::*;
use lab::nri::{Plugin, update};
use lab::request::{app, idle, pod, volume};
use lab::shell::write;
use lab::twin::{Side, twin};
use lab::{call, sh};
use serde_json::{Value, json};

/// Starts a plugin, and gives it as long for each call as a busy machine needs.
fn start_plugin(side: &Side) -> Plugin {
    if !side.is_nacelle() {
        sh(
            "printf '[plugins.\"io.containerd.nri.v1.nri\"]\\nplugin_request_timeout = \"60s\"\\n' \
            >>/etc/containerd/config.toml",
        );
    }
    side.configure("nri-timeout-seconds = 60", "");
    let plugin = Plugin::start("10-twin", json!({}));
    // containerd lists a plugin only after its answer to Synchronize, and a creation waits for that.
    side.remove_pod(&side.run_host_network_pod().id);
    plugin.take_calls();
    plugin
}

/// Notes some fields of a request, which are given as JSON pointers with spaces between them.
fn note_fields(side: &Side, method: &str, request: &Value, pointers: &str) {
    for pointer in pointers.split_whitespace() {
        let value = request.pointer(pointer).unwrap_or(&Value::Null);
        assert!(
            !value.is_null() || !side.is_nacelle(),
            "{method} has no {pointer}"
        );
        side.note(format!("{method}: {pointer}"), value);
    }
}

#[test]
fn a_plugin_gets_the_same_events() {
    twin(|side| {
        let plugin = start_plugin(side);
        let limits = |cpu_shares| LinuxContainerResources {
            cpu_shares,
            memory_limit_in_bytes: 64 << 20,
            ..Default::default()
        };
        let web = side.run_pod(pod("web").with(|pod| {
            pod.labels.insert("team".into(), "a".into());
            pod.annotations.insert("note".into(), "b".into());
            pod.linux().resources = Some(limits(100));
            pod.linux().overhead = Some(limits(10));
        }));
        let id = side.add(
            &web,
            idle("app").with(|app| {
                app.labels.insert("part".into(), "c".into());
                app.annotations.insert("remark".into(), "d".into());
                *app.resources() = limits(100);
            }),
        );
        let resize = UpdatePodSandboxResourcesRequest {
            pod_sandbox_id: web.id.clone(),
            resources: Some(limits(200)),
            overhead: Some(limits(20)),
        };
        call!(side.runtime.update_pod_sandbox_resources(resize)).unwrap();
        side.try_resize_to_mib(&id, 80).unwrap();
        side.stop(&id, 0);
        side.remove(&id);
        side.remove_pod(&web.id);

        let calls = plugin.take_calls();
        let methods: Vec<_> = calls.iter().map(|call| call.method.as_str()).collect();
        side.expect(
            "events",
            methods.join(" "),
            "RunPodSandbox CreateContainer ValidateContainerAdjustment PostCreateContainer \
             StartContainer PostStartContainer UpdatePodSandbox PostUpdatePodSandbox \
             UpdateContainer PostUpdateContainer StopContainer RemoveContainer StopPodSandbox \
             RemovePodSandbox",
        );
        for call in &calls {
            let pointers = match call.method.as_str() {
                "RunPodSandbox" => {
                    "/pod/name /pod/namespace /pod/uid /pod/labels/team /pod/annotations/note \
                     /pod/linux/cgroup_parent /pod/linux/pod_resources/cpu/shares \
                     /pod/linux/pod_overhead/memory/limit"
                }
                "CreateContainer" => {
                    "/container/name /container/args /container/env /container/user \
                     /container/labels/part /container/annotations/remark /container/image/name \
                     /container/image/config_digest /container/linux/resources/cpu/shares \
                     /container/linux/resources/memory/limit /container/linux/seccomp_profile \
                     /container/linux/seccomp_policy/default_action"
                }
                "StartContainer" | "PostStartContainer" => "/container/state",
                "UpdatePodSandbox" => {
                    "/linux_resources/cpu/shares /overhead_linux_resources/cpu/shares"
                }
                "UpdateContainer" => {
                    "/linux_resources/memory/limit /container/linux/resources/memory/limit"
                }
                "PostUpdateContainer" => "/container/linux/resources/memory/limit",
                "StopContainer" => "/container/state /container/exit_code",
                _ => "/pod/name",
            };
            note_fields(side, &call.method, &call.request, pointers);
            if call.method.ends_with("StartContainer") {
                let has_pid = call.request["container"]["pid"].is_number();
                side.note(format!("{}: has a PID", call.method), has_pid);
            }
        }
    });
}

/// A script that prints one of the app's cgroup files, by its names on v2 and on v1.
fn cgroup_file(v2: &str, v1: &str) -> String {
    format!("cd /sys/fs/cgroup; cat {v2} 2>/dev/null || cat {v1}")
}

#[test]
fn each_kind_of_adjustment_has_the_same_effect() {
    twin(|side| {
        let plugin = start_plugin(side);
        let web = side.run_pod(pod("web"));
        write("/var/given/file", "given");
        write("/var/other/file", "other");
        let cdi = json!({"name": "0", "containerEdits": {"env": ["GPU=0"]}});
        let cdi = json!({"cdiVersion": "0.7.0", "kind": "lab.example/gpu", "devices": [cdi]});
        write("/etc/cdi/gpu.json", cdi.to_string());
        side.restart();
        drop(plugin);
        let plugin = Plugin::start("10-twin", json!({}));
        sh("ip link add spare type veth peer name eth0-spare");

        let linux = |section| json!({"linux": section});
        let limits = |resources| json!({"linux": {"resources": resources}});
        let bind = |destination: &str, options: Value| json!({"destination": destination, "source": "/var/other", "type": "bind", "options": options});
        let tmpfs = json!({"destination": "/new", "source": "tmpfs", "type": "tmpfs", "options": ["size=1m"]});
        let kmsg = json!({"path": "/dev/log0", "type": "c", "major": 1, "minor": 11, "file_mode": {"value": 0o640}, "gid": {"value": 7}});
        let rule = json!({"allow": true, "type": "c", "major": {"value": 1}, "minor": {"value": 11}, "access": "w"});
        let no_mkdir = json!({"default_action": "SCMP_ACT_ALLOW", "syscalls": [
            {"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO", "errno_ret": {"value": 28}},
        ]});
        let hook = json!({"path": "/bin/sh", "args": ["sh", "-c", "jq -r .annotations.added >/var/given/hooked"]});
        let memory = cgroup_file("memory.max", "memory/memory.limit_in_bytes");
        let cpu = cgroup_file("cpu.max", "cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us") + " | xargs";
        let pids = cgroup_file("pids.max", "pids/pids.max");

        #[rustfmt::skip]
        let cases = [
            ("a new variable", json!({"env": [{"key": "NEW", "value": "a=b"}]}), "echo $NEW $OLD", "a=b old"),
            ("a changed variable", json!({"env": [{"key": "OLD", "value": "new"}]}), "echo $OLD", "new"),
            ("a removed variable", json!({"env": [{"key": "-OLD"}]}), "echo ${OLD-gone}", "gone"),
            ("arguments", json!({"args": ["echo", "replaced"]}), "echo original", "replaced"),
            ("a new mount", json!({"mounts": [bind("/new", json!(["rbind", "ro"]))]}), "cat /new/file; touch /new/x 2>/dev/null || echo ' ro'", "other ro"),
            ("a replaced mount", json!({"mounts": [bind("/given", json!(["rbind"]))]}), "cat /given/file", "other"),
            ("a removed mount", json!({"mounts": [{"destination": "-/given"}]}), "test -e /given || echo gone", "gone"),
            ("a tmpfs", json!({"mounts": [tmpfs]}), "df -k /new | awk 'END {print $2}'", "1024"),
            ("a hook and an annotation", json!({"annotations": {"added": "yes"}, "hooks": {"create_runtime": [hook]}}), "cat /given/hooked", "yes"),
            ("an rlimit", json!({"rlimits": [{"type": "RLIMIT_NOFILE", "soft": 100, "hard": 200}]}), "echo $(ulimit -Sn) $(ulimit -Hn)", "100 200"),
            ("a CDI device", json!({"CDI_devices": [{"name": "lab.example/gpu=0"}]}), "echo $GPU", "0"),
            ("a device", linux(json!({"devices": [kmsg]})), "stat -c '%t:%T %a %g' /dev/log0; exec 3>/dev/log0", "1:b 640 7"),
            ("a device rule", limits(json!({"devices": [rule]})), "mknod /dev/made c 1 11; exec 3>/dev/made; echo open", "open"),
            ("memory", limits(json!({"memory": {"limit": {"value": 32 << 20}}})), &memory, "33554432"),
            ("a CPU quota", limits(json!({"cpu": {"quota": {"value": 30000}, "period": {"value": 50000}}})), &cpu, "30000 50000"),
            ("a cpuset", limits(json!({"cpu": {"cpus": "0", "mems": "0"}})), "awk '/_allowed_list/ {print $2}' /proc/1/status | xargs", "0 0"),
            ("processes", limits(json!({"pids": {"limit": 42}})), &pids, "42"),
            ("the OOM score", linux(json!({"oom_score_adj": {"value": 321}})), "cat /proc/1/oom_score_adj", "321"),
            ("the I/O priority", linux(json!({"io_priority": {"class": "IOPRIO_CLASS_BE", "priority": 6}})), "ionice -p 1", "best-effort: prio 6"),
            ("the scheduler", linux(json!({"scheduler": {"policy": "SCHED_BATCH", "nice": 5}})), "cut -d ' ' -f 19,41 /proc/1/stat", "5 3"),
            ("seccomp", linux(json!({"seccomp_policy": no_mkdir})), "mkdir /x 2>&1 | cut -d : -f 3", "No space left on device"),
            ("a sysctl", linux(json!({"sysctl": {"net.ipv4.tcp_syn_retries": "3"}})), "cat /proc/sys/net/ipv4/tcp_syn_retries", "3"),
            ("a network interface", linux(json!({"net_devices": {"spare": {"name": "net1"}}})), "ls /sys/class/net | grep net1", "net1"),
        ];
        let run = |name: &str, adjustment, script: &str| {
            plugin.adjust(adjustment);
            let config = app(&name.replace(['/', ' '], "-"), script)
                .mounting(volume("/var/given", "/given"))
                .with(|app| {
                    let (key, value) = ("OLD".into(), "old".into());
                    app.envs.push(KeyValue { key, value });
                });
            side.output_of(&web, config)
        };
        for (name, adjustment, script, expected) in cases {
            side.expect(name, run(name, adjustment, script), expected);
        }
        if std::fs::exists("/proc/self/numa_maps").unwrap() {
            let policy = linux(json!({"memory_policy": {"mode": "MPOL_INTERLEAVE", "nodes": "0"}}));
            let seen = run("numa", policy, "awk 'NR == 1 {print $2}' /proc/1/numa_maps");
            side.expect("the memory policy", seen, "interleave:0");
        }

        plugin.follow(json!({}));
        let id = side.add(&web, idle("resized").limited_to_mib(40));
        let instead = update(&id, json!({"memory": {"limit": {"value": 48 << 20}}}));
        plugin.follow(json!({"UpdateContainer": {"answer": {"update": [instead]}}}));
        side.try_resize_to_mib(&id, 64).unwrap();
        side.expect("a changed resize", side.exec(&id, &memory), 48 << 20);
    });
}
