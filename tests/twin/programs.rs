//! Compares the runtimes on real programs from Debian's packages, under a real kubelet.

use lab::cluster::{Cluster, container};
use lab::image::{Image, Layer};
use lab::shell::until;
use lab::standalone::{App, Kubelet};
use lab::twin::{Side, twin};
use lab::{debian, eventually, sh};
use serde_json::json;

/// The four programs share a kubelet. debootstrap is the slowest, so it runs while the others are
/// checked.
#[test]
fn postgresql_nginx_java_and_debootstrap() {
    twin(|side| {
        let kubelet = Kubelet::start(side);
        let debootstrap = start_debootstrap(side, &kubelet);
        let postgresql = start_postgresql(side, &kubelet);
        let nginx = start_nginx(side, &kubelet);
        let java = start_java(side, &kubelet);

        check_postgresql(side, &kubelet, &postgresql);
        check_nginx(side, &kubelet, &nginx);
        check_java(side, &java);
        check_debootstrap(side, &debootstrap);
    });
}

/// Starts PostgreSQL as a chart for the restricted Pod Security Standard would, and with a
/// read-only root.
fn start_postgresql(side: &Side, kubelet: &Kubelet) -> App {
    let accounts = Layer::default()
        .file(
            "etc/passwd",
            "root:x:0:0::/root:/bin/sh\npostgres:x:999:999::/var/lib/postgresql:/bin/sh\n",
        )
        .file("etc/group", "root:x:0:\npostgres:x:999:\n");
    let path = format!(
        "PATH={}:/usr/bin",
        debian::directory_of("postgresql", "initdb")
    );
    let image = debian::image("postgresql")
        .layer(accounts)
        .with("Env", json!([path, "PGDATA=/var/lib/postgresql/data"]))
        .with("User", "999")
        .with("StopSignal", "SIGINT");
    side.publish("library/postgresql:latest", &image);

    let app = |name: &str, command: &[&str]| {
        json!({
            "name": name,
            "image": "postgresql",
            "command": command,
            "securityContext": {
                "readOnlyRootFilesystem": true,
                "allowPrivilegeEscalation": false,
                "capabilities": {"drop": ["ALL"]},
            },
            "volumeMounts": [
                {"name": "data", "mountPath": "/var/lib/postgresql"},
                {"name": "socket", "mountPath": "/var/run/postgresql"},
            ],
        })
    };

    let spec = json!({
        "securityContext": {
            "runAsNonRoot": true,
            "fsGroup": 2000,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "initContainers": [app("initdb", &["initdb", "--no-sync", "--auth", "trust"])],
        "volumes": [
            {"name": "data", "emptyDir": {}},
            {"name": "socket", "emptyDir": {"medium": "Memory"}},
        ],
    });
    kubelet.run_with_spec(app("postgresql", &["postgres"]), spec)
}

/// Checks that PostgreSQL answers queries, runs as its own user, and shuts down cleanly.
fn check_postgresql(side: &Side, kubelet: &Kubelet, app: &App) {
    let run = |script: &str| side.exec(&app.id, script);
    eventually("PostgreSQL is ready", || {
        run("pg_isready --timeout 0 || true").ends_with("accepting connections")
    });
    let query = |sql: &str| {
        run(&format!(
            "psql --quiet --no-align --tuples-only --command \"{sql}\""
        ))
    };

    let sum = "create table numbers as select generate_series(1, 100000) as n; \
               select sum(n) from numbers";
    side.expect("postgresql: a query", query(sum), "5000050000");

    // initdb chooses POSIX shared memory only if it can use /dev/shm.
    side.expect(
        "postgresql: shared memory",
        query("show dynamic_shared_memory_type"),
        "posix",
    );

    let server_says = |command: &str| {
        query(&format!(
            "create temp table said (line text); copy said from program '{command}'; table said"
        ))
    };

    side.expect(
        "postgresql: the server's user",
        server_says("id -un"),
        "postgres",
    );
    side.expect(
        "postgresql: the server's groups",
        server_says("id -G"),
        "999 2000",
    );

    let refusal = "touch: cannot touch '/var/tmp/file': Read-only file system";
    side.expect(
        "postgresql: a write to the root",
        run("touch /var/tmp/file 2>&1 || true"),
        refusal,
    );

    side.expect("postgresql: exit code", kubelet.stop(app), 0);

    let log = side.log(&app.id).stderr;
    // SIGTERM would ask for a "smart" shutdown.
    side.expect(
        "postgresql: got its stop signal",
        log.contains("received fast shutdown request"),
        true,
    );
    side.expect(
        "postgresql: shut down cleanly",
        log.contains("database system is shut down"),
        true,
    );
}

/// Starts nginx as its official image does. The master is root, the workers are not, and the logs
/// are links into `/dev`.
fn start_nginx(side: &Side, kubelet: &Kubelet) -> App {
    let config = "daemon off; user www-data; worker_processes 2; pid /run/nginx.pid;
                  error_log /var/log/nginx/error.log notice;
                  events {}
                  http {
                      log_format short '$request_method $uri $status';
                      access_log /var/log/nginx/access.log short;
                      server { listen 80; root /srv; }
                  }";
    let files = Layer::default()
        .file("etc/nginx/nginx.conf", config)
        .file("srv/page", "hello\n")
        .symlink("var/log/nginx/access.log", "/dev/stdout")
        .symlink("var/log/nginx/error.log", "/dev/stderr");
    let image = debian::image("nginx")
        .layer(files)
        .with("Cmd", json!(["nginx"]))
        .with("StopSignal", "SIGQUIT");
    side.publish("library/nginx:latest", &image);

    kubelet.run(json!({"name": "nginx", "image": "nginx"}), &[])
}

/// Checks that nginx serves a page, can reopen its logs, and gets its stop signal.
fn check_nginx(side: &Side, kubelet: &Kubelet, app: &App) {
    let run = |script: &str| side.exec(&app.id, script);
    let log = || side.log(&app.id);
    eventually("nginx has started both workers", || {
        log().stderr.matches("start worker process ").count() == 2
    });
    let address = run("hostname --ip-address");
    let fetch = |path: &str| {
        sh(&format!(
            "curl --silent --show-error http://{address}{path}"
        ))
    };

    side.expect("nginx: a page", fetch("/page"), "hello");

    let users = "for pid in 1 $(cat /proc/1/task/1/children); \
                 do awk '/^Uid/ { print $2 }' /proc/$pid/status; done";
    side.expect(
        "nginx: the users of the master and the workers",
        run(users),
        "0\n33\n33",
    );

    // The master gives the logs to the workers' user, and then each worker opens them for itself.
    run("nginx -s reopen");
    eventually("all three have reopened the logs", || {
        log().stderr.matches(": reopening logs").count() >= 3
    });
    fetch("/missing");

    side.expect("nginx: exit code", kubelet.stop(app), 0);
    side.expect(
        "nginx: stdout",
        log().stdout.trim(),
        "GET /page 200\nGET /missing 404",
    );

    let errors = log().stderr;
    side.expect(
        "nginx: a worker's error is on stderr",
        errors.contains("open() \"/srv/missing\" failed"),
        true,
    );
    side.expect(
        "nginx: was denied something",
        errors.contains("Permission denied"),
        false,
    );
    side.expect(
        "nginx: got its stop signal",
        errors.contains("signal 3 (SIGQUIT) received"),
        true,
    );
}

/// Starts a JVM that prints its limits. A JVM finds its cgroup through `/proc/self/cgroup` and
/// `/proc/self/mountinfo`, and sizes itself by the limits there.
fn start_java(side: &Side, kubelet: &Kubelet) -> App {
    let source = r#"
        import com.sun.management.HotSpotDiagnosticMXBean;
        import com.sun.management.OperatingSystemMXBean;
        import java.lang.management.ManagementFactory;

        class Limits {
            public static void main(String[] arguments) {
                var system = ManagementFactory.getPlatformMXBean(OperatingSystemMXBean.class);
                var machine = ManagementFactory.getPlatformMXBean(HotSpotDiagnosticMXBean.class);
                System.out.println("Processors: " + Runtime.getRuntime().availableProcessors());
                System.out.println("Memory: " + system.getTotalMemorySize());
                System.out.println("Heap: " + machine.getVMOption("MaxHeapSize").getValue());
            }
        }"#;
    side.publish(
        "library/java:latest",
        &debian::image("java").layer(Layer::default().file("Limits.java", source)),
    );

    let java = format!("{}/java", debian::directory_of("java", "java"));
    let app = json!({
        "name": "java", "image": "java",
        "command": [java, "-XshowSettings:system", "-XX:MaxRAMPercentage=50", "/Limits.java"],
        "resources": {"limits": {"memory": "384Mi", "cpu": "900m"}},
    });
    kubelet.run(app, &[])
}

/// Checks that the JVM has found the app's limits.
fn check_java(side: &Side, app: &App) {
    let log = output_after_success(side, app);

    let reported = |name: &str| {
        log.lines()
            .find_map(|line| line.trim().strip_prefix(name))
            .unwrap_or("nothing")
            .trim()
    };

    side.expect("java: processors", reported("Processors:"), "1");
    side.expect("java: CPU quota", reported("CPU Quota:"), "90000us");
    side.expect("java: CPU period", reported("CPU Period:"), "100000us");
    side.expect("java: memory", reported("Memory:"), (384 << 20).to_string());
    side.expect("java: heap", reported("Heap:"), (192 << 20).to_string());
    side.note("java: CPU shares", reported("CPU Shares:"));
    side.note("java: memory and swap", reported("Memory & Swap Limit:"));
}

/// Starts debootstrap as root in a default pod. It makes device nodes and uses them, enters a
/// chroot, and runs dpkg there.
fn start_debootstrap(side: &Side, kubelet: &Kubelet) -> App {
    side.publish("library/debootstrap:latest", &debian::image("debootstrap"));
    let script = r#"
        debootstrap --variant=minbase --no-check-gpg "$(ls /srv/mirror/dists)" \
            /target file:///srv/mirror ||
            { echo it has failed; tail /target/debootstrap/debootstrap.log; exit 1; }
        chroot /target sh -c '
            echo "result: states:" \
                $(dpkg-query --show --showformat "\${db:Status-Status}\n" | sort -u)
            echo "result: packages:" $(dpkg-query --show | wc -l)
            echo "result: zeroes:" $(head -c 4 /dev/zero | wc -c)
            echo "result: chage:" $(stat --format "%a %U:%G" /usr/bin/chage)'"#;
    let app =
        json!({"name": "debootstrap", "image": "debootstrap", "command": ["sh", "-c", script]});
    kubelet.run(app, &[])
}

/// Checks that debootstrap has installed a working system.
fn check_debootstrap(side: &Side, app: &App) {
    // On a busy machine the whole run takes longer than one wait may, so each stage has its own
    // wait.
    for stage in [
        "Unpacking required packages",
        "Configuring required packages",
    ] {
        until(&format!("debootstrap is {stage}"), || {
            let log = side.log(&app.id).stdout;
            if log.contains(stage) || log.contains("has failed") {
                Ok(())
            } else {
                Err(log)
            }
        });
    }

    let log = output_after_success(side, app);

    let result = |name: &str| {
        let prefix = format!("result: {name}: ");
        log.lines()
            .find_map(|line| line.strip_prefix(&prefix))
            .unwrap_or("nothing")
    };

    side.expect(
        "debootstrap: the packages' states",
        result("states"),
        "installed",
    );
    side.note("debootstrap: packages", result("packages"));
    side.expect(
        "debootstrap: bytes read from the new /dev/zero",
        result("zeroes"),
        "4",
    );
    side.expect(
        "debootstrap: a setgid program",
        result("chage"),
        "2755 root:shadow",
    );

    let warnings: Vec<_> = log.lines().filter(|line| line.starts_with("W: ")).collect();
    side.note("debootstrap: warnings", warnings.join("\n"));
}

/// Waits until an app has exited with code 0, and returns both of its streams.
#[track_caller]
fn output_after_success(side: &Side, app: &App) -> String {
    let code = side.wait_for_exit(&app.id).exit_code;
    let log = side.log(&app.id);
    assert_eq!(code, 0, "{log:?}");
    log.stdout + &log.stderr
}

/// kubectl's `sysadmin` profile adds a privileged container to a pod that was made without any.
#[test]
fn kubectl_debug_as_sysadmin() {
    twin(|side| {
        side.registry
            .push("library/busybox:latest", &Image::busybox());
        let cluster = Cluster::start(json!({}));
        cluster.run(
            "plain",
            json!({"containers": [container("app", "exec sleep 1000")]}),
        );
        let capabilities = "grep CapEff /proc/self/status";
        let before = cluster.exec("plain", capabilities);

        cluster.kubectl(
            "debug plain --quiet --profile sysadmin --image busybox --target app \
             --container debugger -- sleep 1000",
        );
        let state = until("kubelet has tried to start the debugger", || {
            let state = cluster.get("pod plain", ".status.ephemeralContainerStatuses[0].state");
            if state.contains("running") || state.contains("Error") {
                Ok(state)
            } else {
                Err(state)
            }
        });
        assert!(state.contains("running"), "{state}");

        let debug = |script: &str| {
            cluster.kubectl(&format!(
                "exec plain --container debugger -- sh -c '{script}'"
            ))
        };

        side.expect("the target", debug("cat /proc/1/comm"), "sleep");
        side.expect("capabilities", debug(capabilities), sh(capabilities));
        side.expect(
            "the node's devices are there",
            debug("ls /dev/kmsg"),
            "/dev/kmsg",
        );
        side.expect(
            "masked paths",
            debug("cut -d \" \" -f 2 /proc/mounts | grep -c ^/proc/ || true"),
            "0",
        );
        side.expect(
            "/sys is writable",
            debug("grep -c \"^sysfs /sys sysfs rw\" /proc/mounts || true"),
            "1",
        );
        side.expect(
            "the app has gained no capability",
            cluster.exec("plain", capabilities),
            before,
        );
    });
}

/// kubelet reads the image's user through CRI, which has no field for a group, and sends back the
/// user alone.
#[test]
fn an_image_with_a_user_and_a_group() {
    twin(|side| {
        side.registry.push(
            "library/numbered:latest",
            &Image::busybox().with("User", "1003:1004"),
        );
        let kubelet = Kubelet::start(side);
        let script = "trap 'exit 0' TERM; id; sleep 1000 & wait";
        let app = kubelet.run(
            json!({"name": "app", "image": "numbered", "command": ["sh", "-c", script]}),
            &[],
        );
        side.wait_for_output(&app.id, "\n");
        side.expect(
            "id",
            side.log(&app.id).stdout.trim(),
            "uid=1003 gid=0(root) groups=0(root)",
        );
        side.expect("exit code", kubelet.stop(&app), 0);
    });
}
