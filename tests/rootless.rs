//! A daemon that an ordinary user runs.

use lab::api::{NamespaceMode, PodSandboxConfig, PortMapping};
use lab::image::{Image, Layer};
use lab::node::{assert_refused, nacelle};
use lab::request::{app, idle, number, pod};
use lab::rootless::{self, AS_USER, FIRST_SUBORDINATE_ID, HOME, STATE, UID};
use lab::shell::{try_sh, until, write};
use lab::{Code, Cri, Init, Node, in_node, sh};

fn users_pod(name: &str) -> PodSandboxConfig {
    pod(name).with(|pod| pod.log_directory = format!("{HOME}/logs/{name}"))
}

fn with_host_port(config: PodSandboxConfig) -> PodSandboxConfig {
    config.with(|pod| {
        pod.port_mappings = vec![PortMapping {
            host_port: 8080,
            container_port: 80,
            ..Default::default()
        }]
    })
}

/// `restart` kills the daemon and starts another.
fn serves_pods(node: &Node, cri: &Cri, restart: impl Fn()) {
    let upper = Layer::default()
        .file("var/www/.wh..wh..opq", "")
        .file("etc/.wh.group", "")
        .owned_by(33)
        .file("var/www/index.html", "page");
    node.registry.push(
        "library/busybox:latest",
        &Image::busybox()
            .layer(Layer::default().file("var/www/old", ""))
            .layer(upper),
    );
    cri.pull("busybox");
    let web = cri.run_pod(with_host_port(users_pod("web")));
    let server = cri.add(
        &web,
        app("server", "exec httpd -f -h /var/www")
            .with(|app| app.security().run_as_user = number(33)),
    );
    let fetch = || {
        until("the host port answers", || {
            try_sh("curl --silent --fail --max-time 2 192.0.2.2:8080")
        })
    };
    assert_eq!(fetch(), "page");
    assert_eq!(
        cri.exec(
            &server,
            "test ! -e /etc/group; ls -ln /var/www | awk '{ print $3, $9 }' | tail -n +2"
        ),
        "33 index.html"
    );
    let owner = |pid: i64| sh(&format!("ps -o uid= -p {pid}")).parse::<u32>().unwrap();
    assert_eq!(
        (owner(cri.pid(&server)), owner(cri.supervisor_pid(&web))),
        (FIRST_SUBORDINATE_ID + 32, UID)
    );
    assert_refused(
        cri.try_run_pod(with_host_port(users_pod("rival"))),
        Code::AlreadyExists,
        &["host port 8080"],
    );

    let pid = cri.pid(&server);
    restart();
    cri.wait_until_serving();
    assert_eq!((cri.pid(&server), fetch()), (pid, "page".into()));
    assert_eq!(
        sh(&format!(
            "echo streamed | {AS_USER} crictl exec -i {server} cat"
        )),
        "streamed"
    );
    // One pod reaches another, and through the real host's address the world outside.
    let script = format!("wget -qO- {}; wget -qO- 192.0.2.2:8080", cri.address(&web));
    let shared = cri
        .run_pod(users_pod("client").with(|pod| pod.namespaces().pid = NamespaceMode::Pod.into()));
    assert_eq!(
        cri.output_of(
            &shared,
            app("app", &script).in_pid_namespace(NamespaceMode::Pod)
        ),
        "pagepage"
    );
    let on_host = users_pod("host")
        .on_host_network()
        .with(|pod| (pod.namespaces().pid, pod.namespaces().ipc) = (2, 2));
    let agent = cri.add(
        &cri.run_pod(on_host),
        idle("app").in_pid_namespace(NamespaceMode::Node),
    );
    assert_eq!(cri.exec(&agent, "cat /proc/1/comm"), "systemd");

    cri.pods().iter().for_each(|pod| cri.remove_pod(&pod.id));
    cri.remove_image("busybox");
    try_sh("curl --silent 192.0.2.2:8080").unwrap_err();
    assert_eq!(
        sh(&format!(
            "cd {HOME}/.local/share/nacelle; find pods layers cni/networks/lab -mindepth 1 ! -name lock ! -name 'last*'"
        )),
        ""
    );
}

#[test]
fn with_the_users_systemd() {
    in_node(Init::Systemd, |node| {
        rootless::add_user(&nacelle(), &["crictl"]);
        rootless::start_user_manager();
        let cri = rootless::start_daemon("");
        serves_pods(node, &cri, || {
            assert!(
                sh(&format!(
                    "{AS_USER} systemctl --user list-units 'nacelle-*'"
                ))
                .contains("Pod lab/web")
            );
            sh(&format!(
                "{AS_USER} systemctl --user kill --signal KILL runtime; while {AS_USER} systemctl --user -q status runtime; do sleep 0.1; done"
            ));
            rootless::start_daemon("");
        });
    });
}

#[test]
fn with_only_a_delegated_cgroup() {
    in_node(Init::Systemd, |node| {
        rootless::add_user(&nacelle(), &["crictl"]);
        let supervise =
            format!("while :; do {HOME}/bin/nacelle daemon & echo $! >{HOME}/pid; wait; done");
        write(
            "/run/supervise",
            format!(
                "cgroup=$(findmnt -nt cgroup2 -o TARGET)$(sed -n s/^0:://p /proc/self/cgroup)/daemon; mkdir $cgroup; echo 0 >$cgroup/cgroup.procs; {supervise}"
            ),
        );
        sh(&format!(
            "systemd-run --quiet --uid tester --property Delegate=yes --setenv XDG_RUNTIME_DIR=/run/user/{UID} sh /run/supervise"
        ));
        serves_pods(node, &rootless::client(), || {
            drop(sh(&format!(
                "pid=$(<{HOME}/pid); kill -KILL $pid; while [ -e /proc/$pid ]; do sleep 0.1; done"
            )))
        });
    });
}

#[test]
fn a_limit_is_enforced_or_refused_unless_the_operator_ignores_it() {
    in_node(Init::Systemd, |_| {
        rootless::add_user(&nacelle(), &[]);
        rootless::start_user_manager();
        let cri = rootless::start_daemon("");
        cri.pull("busybox");
        let web = cri.run_pod(users_pod("web"));
        let glutton =
            || app("app", "exec dd if=/dev/zero of=/dev/null bs=20M count=1").limited_to_mib(15);
        if lab::node::has_cgroup_v2() {
            assert_eq!(
                cri.wait_for_exit(&cri.add(&web, glutton())).reason,
                "OOMKilled"
            );
        } else {
            assert_refused(
                cri.try_create(&web, glutton()),
                Code::FailedPrecondition,
                &["memory controller", "--ignore-limits"],
            );
            assert!(
                sh("journalctl --no-pager")
                    .contains("limits that need these controllers are refused: cpu cpuset memory")
            );
            sh(&format!("{AS_USER} systemctl --user stop runtime"));
            rootless::start_daemon("--ignore-limits").output_of(&web, glutton());
        }
        rootless::client().remove_pod(&web.id);
    });
}

#[test]
fn what_the_host_lacks_is_said_at_once_with_its_remedy() {
    in_node(Init::Systemd, |_| {
        rootless::add_user(&nacelle(), &[]);
        write("/etc/subuid", "");
        let complaint =
            try_sh(&format!("{AS_USER} PATH=/absent {HOME}/bin/nacelle daemon")).unwrap_err();
        for phrase in [
            "newuidmap is missing (install the package uidmap)",
            "usermod --add-subuids",
            "no cgroup is delegated to this user (log in",
        ] {
            assert!(complaint.contains(phrase), "{complaint}");
        }
        assert!(!std::fs::exists(format!("{STATE}/namespaces.pid")).unwrap());
    });
}
