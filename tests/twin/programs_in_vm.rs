//! Compares the runtimes on real programs that manage cgroups themselves, under a real kubelet. The
//! programs need cgroup v2, and their pods can change the kernel's settings, so they run only in
//! the test VM.

use lab::debian;
use lab::image::{Image, Layer};
use lab::node::is_emulated;
use lab::shell::until;
use lab::standalone::Kubelet;
use lab::twin::{Side, twin};
use serde_json::{Value, json};

/// The two programs share a kubelet and their images' base, because both are slow to set up in the
/// test VM.
#[test]
#[ignore = "needs the test VM: cgroup v2, and a kernel that privileged pods may change"]
fn systemd_and_podman() {
    assert!(is_emulated(), "this must run in the test VM; see hack/vm");

    twin(|side| {
        publish_systemd(side);
        publish_podman(side);
        let kubelet = Kubelet::start(side);

        // A privileged app is in the node's cgroup namespace, with the whole tree writable.
        let privileged = json!({"securityContext": {"privileged": true}});
        check_systemd(side, &kubelet, "systemd-privileged", privileged);
        // This one has a cgroup namespace of its own, and makes its part of the tree writable.
        let with_sys_admin = json!({
            "securityContext": {
                "capabilities": {"add": ["SYS_ADMIN"]},
                "appArmorProfile": {"type": "Unconfined"},
            },
            "command": [
                "sh",
                "-c",
                "mount -o remount,bind,rw /sys/fs/cgroup && exec /lib/systemd/systemd",
            ],
        });
        check_systemd(side, &kubelet, "systemd-sys-admin", with_sys_admin);
        check_podman(side, &kubelet);
    });
}

/// Publishes an image that boots systemd, with one unit that has a memory limit.
fn publish_systemd(side: &Side) {
    let unit = "[Service]
                Type=oneshot
                RemainAfterExit=yes
                MemoryMax=32M
                ExecStart=/bin/sh -c 'cat /sys/fs/cgroup$$(cut -d : \
                -f 3 /proc/self/cgroup)/memory.max >/run/limit'
                ExecStop=/bin/sh -c 'echo the unit was stopped >/dev/console'";
    let files = Layer::default()
        // Without this file it would be a first boot, which asks questions.
        .file("etc/machine-id", "")
        .file("etc/systemd/system/limited.service", unit)
        .symlink(
            "etc/systemd/system/multi-user.target.wants/limited.service",
            "../limited.service",
        )
        .symlink(
            "etc/systemd/system/default.target",
            "/lib/systemd/system/multi-user.target",
        )
        // A login prompt would hang up on the console's other writers.
        .symlink("etc/systemd/system/console-getty.service", "/dev/null");
    let image = debian::image("systemd")
        .layer(files)
        .with("Env", json!(["PATH=/usr/sbin:/usr/bin", "container=other"]))
        .with("Cmd", json!(["/lib/systemd/systemd"]))
        .with("StopSignal", "SIGRTMIN+3");
    side.publish("library/systemd:latest", &image);
}

/// Checks that systemd boots, limits its unit, and shuts down. `app` has the settings that give it
/// a cgroup that it can write to.
fn check_systemd(side: &Side, kubelet: &Kubelet, name: &str, mut app: Value) {
    app["name"] = name.into();
    app["image"] = "systemd".into();
    // systemd logs to the console.
    app["tty"] = true.into();
    let app = kubelet.run(app, &[]);
    // The test reads the log and does not exec yet. An exec in the app's own cgroup would keep
    // systemd from enabling controllers there.
    until("systemd has reached its target", || {
        let status = side.status(&app.id);
        let log = side.log(&app.id);
        assert_eq!(
            status.finished_at, 0,
            "systemd has ended: {status:?} {log:?}"
        );

        if log.stdout.contains("Multi-User System") {
            Ok(())
        } else {
            Err(log)
        }
    });

    let key = |what: &str| format!("{name}: {what}");
    let run = |script: &str| side.exec(&app.id, script);
    side.expect(
        key("state"),
        run("systemctl is-system-running --wait || systemctl --failed"),
        "running",
    );
    side.expect(
        key("its target"),
        run("systemctl is-active multi-user.target"),
        "active",
    );
    side.expect(key("PID 1"), run("cat /proc/1/comm"), "systemd");
    side.expect(
        key("a unit's memory limit"),
        run("cat /run/limit"),
        (32 << 20).to_string(),
    );

    // The app's own cgroup now hands controllers down, so it can hold no process.
    side.expect(
        key("an exec's cgroup"),
        run("basename $(cat /proc/self/cgroup)"),
        "init.scope",
    );

    // systemd ends with reboot(2) if it may, which the kernel reports as death by SIGINT.
    side.note(key("exit code"), kubelet.stop(&app));

    let log = side.log(&app.id).stdout;
    side.expect(
        key("stopped its unit"),
        log.contains("the unit was stopped"),
        true,
    );
    side.expect(key("halted"), log.contains("System Halt"), true);
}

/// Publishes an image that has podman, and an archive of busybox for it to run.
fn publish_podman(side: &Side) {
    let (_, busybox) = &Image::busybox().layers[0];
    let config = "containers.netns = 'none'\n[engine]\ncgroup_manager = 'cgroupfs'\n\
                  events_logger = 'file'\n";
    let files = Layer::default()
        .file("etc/containers/containers.conf", config)
        .file("busybox.tar", busybox);
    side.publish(
        "library/podman:latest",
        &debian::image("podman").layer(files),
    );
}

/// Checks that podman runs a container inside a privileged app, and enforces its memory limit.
fn check_podman(side: &Side, kubelet: &Kubelet) {
    let app = json!({
        "name": "podman",
        "image": "podman",
        "command": ["sh", "-c", "trap 'exit 0' TERM; sleep infinity & wait"],
        "securityContext": {"privileged": true},
        // An overlay cannot be another's writable layer.
        "volumeMounts": [{"name": "storage", "mountPath": "/var/lib/containers"}],
    });
    let app = kubelet.run(app, &[json!({"name": "storage", "emptyDir": {}})]);

    let run = |script: &str| side.exec(&app.id, script);
    run("podman import --quiet /busybox.tar inner");
    let limited = |script: &str| {
        run(&format!(
            "podman --log-level error run --rm --memory 32m \
             --memory-swap 32m inner /bin/sh -c '{script}' 2>&1; echo exit $?"
        ))
    };

    let look =
        "echo pid $$; grep \" / \" /proc/mounts | cut -d \" \" -f 3; cat /sys/fs/cgroup/memory.max";
    side.expect(
        "podman: a container",
        limited(look),
        format!("pid 1\noverlay\n{}\nexit 0", 32 << 20),
    );
    side.expect(
        "podman: one over its limit",
        limited("exec dd if=/dev/zero of=/dev/null bs=64M count=1"),
        "exit 137",
    );
    side.expect("podman: exit code", kubelet.stop(&app), 0);
}
