//! Tests a daemon that an ordinary user runs.

use lab::api::{ContainerConfig, NamespaceMode, PodSandboxConfig, PortMapping};
use lab::image::{Image, Layer};
use lab::node::{assert_refused, has_cgroup_v2, nacelle};
use lab::request::{app, idle, number, pod};
use lab::rootless::{self, AS_USER, FIRST_SUBORDINATE_ID, HOME, STATE, UID};
use lab::shell::{try_sh, until, write};
use lab::{Code, Cri, Init, Node, in_node, sh};

/// Returns a pod whose logs are in the user's home.
fn users_pod(name: &str) -> PodSandboxConfig {
    pod(name).with(|pod| pod.log_directory = format!("{HOME}/logs/{name}"))
}

/// Maps the host's port 8080 to the pod's port 80.
fn with_host_port(config: PodSandboxConfig) -> PodSandboxConfig {
    config.with(|pod| {
        pod.port_mappings = vec![PortMapping {
            host_port: 8080,
            container_port: 80,
            ..Default::default()
        }]
    })
}

/// Kills the daemon that the user's systemd runs, and starts another.
fn restart_users_daemon() {
    sh(&format!(
        "{AS_USER} systemctl --user kill --signal KILL runtime; \
         while {AS_USER} systemctl --user -q status runtime; do sleep 0.1; done"
    ));
    rootless::start_daemon("");
}

/// Checks that the daemon behind `cri` runs pods, keeps them across a restart, and removes them.
/// `restart` must kill the daemon and start another.
fn assert_serves_pods(node: &Node, cri: &Cri, restart: impl Fn()) {
    // The top layer has whiteouts and a file of another user, which need care without root.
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
    assert_eq!(owner(cri.pid(&server)), FIRST_SUBORDINATE_ID + 32);
    assert_eq!(owner(cri.supervisor_pid(&web)), UID);
    assert_refused(
        cri.try_run_pod(with_host_port(users_pod("same-port"))),
        Code::AlreadyExists,
        &["host port 8080"],
    );

    let pid = cri.pid(&server);
    restart();
    cri.wait_until_serving();
    assert_eq!(cri.pid(&server), pid);
    assert_eq!(fetch(), "page");
    assert_eq!(
        sh(&format!(
            "echo streamed | {AS_USER} crictl exec -i {server} cat"
        )),
        "streamed"
    );

    // A second pod reaches the first at its own address, and at the host port on the real host's
    // address.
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

    let on_host = users_pod("host").on_host_network().with(|pod| {
        pod.namespaces().pid = NamespaceMode::Node.into();
        pod.namespaces().ipc = NamespaceMode::Node.into();
    });
    let agent = cri.add(
        &cri.run_pod(on_host),
        idle("app").in_pid_namespace(NamespaceMode::Node),
    );
    assert_eq!(cri.exec(&agent, "cat /proc/1/comm"), "systemd");

    for pod in cri.pods() {
        cri.remove_pod(&pod.id);
    }
    cri.remove_image("busybox");
    try_sh("curl --silent 192.0.2.2:8080").unwrap_err();
    assert_eq!(
        sh(&format!(
            "cd {HOME}/.local/share/nacelle; \
             find pods layers cni/networks/lab -mindepth 1 ! -name lock ! -name 'last*'"
        )),
        ""
    );
}

#[test]
fn an_unread_pod_keeps_its_host_port() {
    in_node(Init::Systemd, |node| {
        rootless::add_user(&nacelle(), &[]);
        rootless::start_user_manager();
        let cri = rootless::start_daemon("");
        node.registry
            .push("library/busybox:latest", &Image::busybox());
        cri.pull("busybox");
        let web = cri.run_pod(with_host_port(users_pod("web")));
        cri.add(&web, app("server", "exec httpd -f -h /etc"));
        let fetch = || try_sh("curl --silent --fail --max-time 20 192.0.2.2:8080/group");
        until("the host port answers", fetch);

        // The daemon has no power over a file of the real root.
        let record = format!("{HOME}/.local/share/nacelle/pods/{}/pod.json", web.id);
        sh(&format!("chown root {record}"));
        restart_users_daemon();
        cri.wait_until_serving();
        assert_eq!(cri.pods(), []);
        fetch().unwrap();

        sh(&format!("chown {UID} {record}"));
        until("the pod is read", || cri.try_pod_status(&web.id));
        cri.remove_pod(&web.id);
        fetch().unwrap_err();
    });
}

#[test]
fn with_the_users_systemd() {
    in_node(Init::Systemd, |node| {
        rootless::add_user(&nacelle(), &["crictl"]);
        rootless::start_user_manager();
        let cri = rootless::start_daemon("");
        assert_serves_pods(node, &cri, || {
            assert!(
                sh(&format!(
                    "{AS_USER} systemctl --user list-units 'nacelle-*'"
                ))
                .contains("Pod lab/web")
            );

            restart_users_daemon();
        });
    });
}

#[test]
fn a_holder_whose_ids_were_never_mapped_is_replaced() {
    in_node(Init::Systemd, |_| {
        rootless::add_user(&nacelle(), &[]);
        rootless::start_user_manager();
        let file = format!("{STATE}/namespaces.pid");
        write(
            "/run/holder",
            format!(
                "mkdir -p {STATE}; echo $$ >{file}; exec <{file}; flock 0; \
                 exec unshare --user --mount --net sleep infinity"
            ),
        );
        sh("systemd-run --quiet --uid tester sh /run/holder");
        lab::eventually("it holds", || try_sh("pgrep -u tester -x sleep").is_ok());

        let cri = rootless::start_daemon("");
        cri.pull("busybox");
        cri.remove_pod(&cri.run_pod(users_pod("web")).id);
    });
}

#[test]
fn with_only_a_delegated_cgroup() {
    in_node(Init::Systemd, |node| {
        rootless::add_user(&nacelle(), &["crictl"]);

        // The script moves into a cgroup below the delegated one, and restarts the daemon whenever
        // it ends.
        let supervise =
            format!("while :; do {HOME}/bin/nacelle daemon & echo $! >{HOME}/pid; wait; done");
        write(
            "/run/supervise",
            format!(
                "cgroup=$(findmnt -nt cgroup2 -o TARGET)$(sed \
                 -n s/^0:://p /proc/self/cgroup)/daemon; mkdir $cgroup; \
                 echo 0 >$cgroup/cgroup.procs; {supervise}"
            ),
        );
        sh(&format!(
            "systemd-run --quiet --uid tester --property Delegate=yes \
             --setenv XDG_RUNTIME_DIR=/run/user/{UID} sh /run/supervise"
        ));
        assert_serves_pods(node, &rootless::client(), || {
            sh(&format!(
                "pid=$(<{HOME}/pid); kill -KILL $pid; while [ -e /proc/$pid ]; do sleep 0.1; done"
            ));
        });
    });
}

/// Starts a daemon under the user's systemd, and has it pull busybox.
fn start_with_busybox() -> Cri {
    rootless::add_user(&nacelle(), &[]);
    rootless::start_user_manager();
    let cri = rootless::start_daemon("");
    cri.pull("busybox");
    cri
}

/// Returns an app that uses more memory than its limit allows.
fn over_its_limit() -> ContainerConfig {
    app("app", "exec dd if=/dev/zero of=/dev/null bs=20M count=1").limited_to_mib(15)
}

#[test]
#[ignore = "needs cgroup v2, which the test VM has"]
fn a_memory_limit_is_enforced() {
    assert!(has_cgroup_v2(), "this needs cgroup v2");

    in_node(Init::Systemd, |_| {
        let cri = start_with_busybox();
        let web = cri.run_pod(users_pod("web"));

        let id = cri.add(&web, over_its_limit());
        assert_eq!(cri.wait_for_exit(&id).reason, "OOMKilled");
        cri.remove_pod(&web.id);
    });
}

/// On cgroup v1, systemd delegates no controller to a user.
#[test]
fn a_limit_is_accepted_on_v2_and_refused_on_v1_unless_the_operator_ignores_it() {
    in_node(Init::Systemd, |_| {
        let cri = start_with_busybox();
        let web = cri.run_pod(users_pod("web"));

        let created = cri.try_create(&web, over_its_limit());
        if has_cgroup_v2() {
            cri.remove(&created.unwrap());
        } else {
            assert_refused(
                created,
                Code::FailedPrecondition,
                &["memory controller", "--ignore-limits"],
            );

            let warning = "limits that need these controllers are refused: cpu cpuset memory";
            assert!(sh("journalctl --no-pager").contains(warning));

            sh(&format!("{AS_USER} systemctl --user stop runtime"));
            rootless::start_daemon("--ignore-limits").output_of(&web, over_its_limit());
        }
        rootless::client().remove_pod(&web.id);
    });
}

#[test]
fn one_error_lists_all_that_the_host_lacks_with_the_remedies() {
    in_node(Init::Systemd, |_| {
        rootless::add_user(&nacelle(), &[]);
        write("/etc/subuid", "");
        let error =
            try_sh(&format!("{AS_USER} PATH=/absent {HOME}/bin/nacelle daemon")).unwrap_err();
        for phrase in [
            "newuidmap is missing (install the package uidmap)",
            "usermod --add-subuids",
            "no cgroup is delegated to this user (log in",
        ] {
            assert!(error.contains(phrase), "{error}");
        }
        assert!(!std::fs::exists(format!("{STATE}/namespaces.pid")).unwrap());
    });
}
