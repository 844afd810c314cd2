//! Tests `nacelle run -f`.

use lab::cli::{self, error_of, json, stdout_of};
use lab::shell::{try_sh, until, write};
use lab::{Init, eventually, in_node, rootless, sh};
use serde_json::json;

use super::starting::wait_for_nothing;

const OBJECTS: &str = "
apiVersion: v1
kind: ConfigMap
metadata: {name: settings}
data: {COLOUR: blue, app.conf: from the map}
---
apiVersion: v1
kind: Secret
metadata: {name: login}
data: {password: aHVudGVyMg==}
";

/// Writes /var/pod.yaml, with a pod named `web`, and the objects that it may use.
fn write_pod(spec: &str) {
    let head = "apiVersion: v1\nkind: Pod\nmetadata: {name: web, labels: {tier: front}}\nspec:";
    write("/var/pod.yaml", format!("{head}{spec}\n---{OBJECTS}"));
}

#[test]
fn init_containers_and_sidecars_run_in_order_with_their_volumes() {
    in_node(Init::Systemd, |_| {
        write_pod(
            r#"
  restartPolicy: Never
  securityContext: {runAsUser: 1000, runAsGroup: 1001, fsGroup: 2000, runAsNonRoot: true}
  volumes:
  - {name: work, emptyDir: {}}
  - {name: fast, emptyDir: {medium: Memory, sizeLimit: 2Mi}}
  - {name: map, configMap: {name: settings}}
  - {name: claim, persistentVolumeClaim: {claimName: store}}
  - {name: host, hostPath: {path: /var/made, type: DirectoryOrCreate}}
  - name: all
    projected:
      defaultMode: 0400
      sources:
      - secret: {name: login, items: [{key: password, path: deep/password}]}
      - downwardAPI: {items: [{path: labels, fieldRef: {fieldPath: metadata.labels}}]}
  initContainers:
  - name: first
    image: busybox
    command: [sh, -c, "echo prepared >/work/file; echo first"]
    volumeMounts: [{name: work, mountPath: /work}]
  - name: side
    image: busybox
    restartPolicy: Always
    command: [sh, -c, "trap 'echo side stopped; exit 9' TERM; touch /fast/up; while :; do usleep 5000; done"]
    volumeMounts: [{name: fast, mountPath: /fast}]
  containers:
  - name: main
    image: busybox
    resources: {limits: {memory: 64Mi}}
    securityContext: {capabilities: {drop: [ALL]}, allowPrivilegeEscalation: false}
    envFrom: [{configMapRef: {name: settings}}]
    env:
    - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
    - {name: MIB, valueFrom: {resourceFieldRef: {resource: limits.memory, divisor: 1Mi}}}
    command:
    - sh
    - -c
    - |
      until [ -e /fast/up ]; do usleep 5000; done
      echo $(COLOUR) $POD $MIB `id -G` `cat /prepared /etc/app.conf` `cat /all/labels`
      echo `cat /all/deep/password` `stat -c %a:%g /all/deep/password` `stat -fc %T /all`
      echo `grep -E 'CapBnd|NoNew' /proc/self/status` `df -k /fast | grep -o ' 2048 ' | head -n 1`
      touch /claim/kept
      exit 6
    volumeMounts:
    - {name: work, mountPath: /prepared, subPath: file}
    - {name: map, mountPath: /etc/app.conf, subPath: app.conf}
    - {name: claim, mountPath: /claim, subPathExpr: $(POD)/data}
    - {name: fast, mountPath: /fast}
    - {name: all, mountPath: /all}
    - {name: host, mountPath: /host}
"#,
        );
        let (code, stdout, stderr) = cli::run("nacelle run --rm -f - </var/pod.yaml");
        assert_eq!(
            stdout,
            "first\nblue web 64 1001 2000 prepared from the map tier=\"front\"\nhunter2 440:2000 tmpfs\n\
             CapBnd: 0000000000000000 NoNewPrivs: 1 2048\nside stopped\n",
            "{stderr}"
        );
        assert_eq!(code, 6);
        assert_eq!(
            sh("stat -c %u:%g /var/lib/nacelle/volumes/store/web/data/kept"),
            "1000:2000"
        );
        assert_eq!(
            sh("find /var/made /var/lib/nacelle/sub-paths -mindepth 1"),
            ""
        );
    });
}

#[test]
fn a_detached_pod_is_kept_running_and_its_secrets_stay_off_the_disk() {
    in_node(Init::Systemd, |_| {
        write_pod(
            "
  terminationGracePeriodSeconds: 0
  volumes: [{name: login, secret: {secretName: login}}]
  containers:
  - name: server
    image: busybox
    command: [sh, -c, 'httpd -f -h /login; true']
    ports: [{containerPort: 80, hostPort: 8080}]
    volumeMounts: [{name: login, mountPath: /login}]",
        );
        let expect_page = |expected: &str| {
            let page = until("it answers", || {
                try_sh("curl --silent --fail --max-time 5 192.0.2.2:8080/password")
            });
            assert_eq!(page, expected);
        };
        stdout_of("nacelle run -d -f /var/pod.yaml");
        expect_page("hunter2");
        let search = "find /var/lib/nacelle/pods -xdev -type f | xargs grep -lE 'hunter2|aHVudGVyMg' || true";
        assert_eq!(sh(search), "");

        cli::run("nacelle enter web -- killall httpd");
        eventually("it is restarted", || {
            json("list")[0]["apps"][1]["state"] == "running"
        });
        stdout_of("nacelle restart web");
        expect_page("hunter2");

        // A reboot takes the tmpfs away.
        stdout_of("nacelle stop web; umount /var/lib/nacelle/pods/*/volumes/login");
        assert!(error_of("nacelle start web").contains("`nacelle start web -f FILE`"));
        stdout_of("sed s/aHVudGVyMg==/bmV3/ /var/pod.yaml | nacelle start web -f -");
        expect_page("new");
        assert!(
            error_of("sed s/8080/8081/ /var/pod.yaml | nacelle restart web -f -")
                .contains("changes web itself")
        );
        stdout_of("nacelle rm web");
        wait_for_nothing();
    });
}

#[test]
fn a_manifest_that_is_refused_takes_nothing_from_the_pod() {
    in_node(Init::Systemd, |_| {
        write_pod(
            "
  terminationGracePeriodSeconds: 0
  volumes: [{name: work, emptyDir: {}}]
  initContainers: [{name: init, image: busybox, command: [sleep, '1000']}]
  containers: [{name: main, image: busybox, securityContext: {}}]",
        );
        stdout_of("nacelle run -d -f /var/pod.yaml");
        let restart_with = |key: &str, value: &str| {
            error_of(&format!(
                "sed 's/{key}: {{}}/{key}: {{{value}}}/' /var/pod.yaml | nacelle restart web -f -"
            ))
        };
        let apps = || json("list")[0]["apps"].as_array().unwrap().clone();
        let first = apps()[0]["id"].clone();
        for (key, value, cause) in [
            ("securityContext", "runAsNonRoot: true", "would run as root"),
            (
                "securityContext",
                "capabilities: {add: [NET_RWA]}",
                "no capability",
            ),
            ("emptyDir", "medium: Memory", "of the volume work"),
        ] {
            let error = restart_with(key, value);
            assert!(error.contains(cause), "{error}");
            assert_eq!(
                (&apps()[0]["id"], &apps()[0]["state"]),
                (&first, &json!("running"))
            );
        }

        // Only the daemon can refuse this one. The app that has never run must outlast that.
        let profile = "seccompProfile: {type: Localhost, localhostProfile: absent}";
        assert!(restart_with("securityContext", profile).contains("absent"));
        assert!(apps().iter().any(|app| app["name"] == "main"));
        stdout_of("nacelle rm web");
        wait_for_nothing();
    });
}

#[test]
fn a_stop_ends_the_sidecars_in_reverse_and_cp_still_finds_a_sub_path() {
    in_node(Init::Systemd, |_| {
        let container = |name: &str, pause: &str, more: &str| {
            format!(
                "
  - name: {name}
    image: busybox
    command: [sh, -c, \"trap 'sleep {pause}; echo {name} >>/var/www/order; exit' TERM; \
      touch /var/www/{name}; while :; do usleep 5000; done\"]
    volumeMounts: [{{name: work, mountPath: /var/www, subPath: part}}]
    {more}"
            )
        };
        let sidecar = "restartPolicy: Always";
        write_pod(&format!(
            "\n  volumes: [{{name: work, emptyDir: {{}}}}]\n  initContainers:{}{}\n  containers:{}",
            container("proxy", "0", sidecar),
            container("shipper", "0.3", sidecar),
            container("main", "0", ""),
        ));
        stdout_of("nacelle run -d -f /var/pod.yaml");
        until("all have set their traps", || {
            try_sh("cd /var/lib/nacelle/pods/*/volumes/work/part; ls proxy shipper main")
        });
        stdout_of("nacelle stop web; nacelle cp web:/var/www/order /var/order");
        assert_eq!(sh("cat /var/order"), "main\nshipper\nproxy");
        stdout_of("nacelle cp /var/order web:/var/www/copy");
        sh("test -f /var/lib/nacelle/pods/*/volumes/work/part/copy");

        for paths in [
            "web:/var/www/order /var/absent/",
            "/var/order web:/var/absent/",
        ] {
            assert!(error_of(&format!("nacelle cp {paths}")).contains("directory"));
        }
        stdout_of("nacelle cp web:/var/www /var/backup/; test -f /var/backup/order");

        // The image's own directory must not stand in for a volume that has gone.
        sh("rm -r /var/lib/nacelle/pods/*/volumes/work/part");
        let (_, _, stderr) = cli::run("nacelle cp web:/var/www /var/copy");
        assert!(stderr.contains("/var/www"), "{stderr}");
        sh("test ! -e /var/copy");
        stdout_of("nacelle rm web");
        wait_for_nothing();
    });
}

#[test]
fn what_cannot_be_honoured_runs_nothing() {
    in_node(Init::Systemd, |_| {
        assert!(error_of("nacelle run pod.yaml").contains("`nacelle run -f pod.yaml`"));
        assert_eq!(cli::run("nacelle run -f /var/pod.yaml -e A=1").0, 2);

        let main = "\n  restartPolicy: Never\n  containers:\n  - {name: main, image: busybox, command: [echo, ran]";
        write_pod(&format!("{main}}}\n  priority: 3"));
        assert!(
            error_of("nacelle run -f /var/pod.yaml")
                .contains("/var/pod.yaml, document 1: spec.priority")
        );
        assert_eq!(
            stdout_of("nacelle run --rm -f /var/pod.yaml --ignore priority"),
            "ran"
        );

        write_pod(&format!(
            "{main}, securityContext: {{runAsNonRoot: true}}}}"
        ));
        assert!(error_of("nacelle run -f /var/pod.yaml").contains("would run as root"));

        write_pod(&format!(
            "{main}}}\n  initContainers: [{{name: init, image: busybox, command: [sh, -c, exit 3]}}]"
        ));
        assert_eq!(
            cli::run("nacelle run --rm -f /var/pod.yaml"),
            (3, "".into(), "".into())
        );

        write_pod(&format!(
            "{main}, volumeMounts: [{{name: work, mountPath: /part, subPath: link}}]}}
  volumes: [{{name: work, hostPath: {{path: /var/work}}}}]"
        ));
        sh("mkdir /var/work; ln -s /etc /var/work/link");
        assert!(
            error_of("nacelle run -f /var/pod.yaml").contains("a link leads out of the volume")
        );

        write_pod(&format!(
            "{main}, volumeMounts: [{{name: deep, mountPath: /deep}}]}}
  securityContext: {{fsGroup: 2000}}
  volumes: [{{name: deep, persistentVolumeClaim: {{claimName: deep}}}}]"
        ));
        sh("mkdir -p /var/lib/nacelle/volumes/deep/$(printf 'd/%.0s' {1..200})");
        assert!(error_of("nacelle run -f /var/pod.yaml").contains("more than 128 deep"));
        assert_eq!(json("list"), json!([]));
    });
}

#[test]
fn run_as_non_root_leaves_the_images_group_alone() {
    in_node(Init::Systemd, |node| {
        let image = lab::image::Image::busybox().with("User", "1234:2345");
        node.publish("lab/user:latest", &image);
        write_pod(
            "
  restartPolicy: Never
  containers:
  - {name: main, image: lab/user, command: [id, -g], securityContext: {runAsNonRoot: true}}",
        );
        assert_eq!(stdout_of("nacelle run --rm -f /var/pod.yaml"), "2345");
    });
}

#[test]
fn following_the_logs_shows_short_attempts_and_ends_with_the_pod() {
    in_node(Init::Systemd, |_| {
        write_pod(
            "
  restartPolicy: Never
  initContainers: [{name: init, image: busybox, command: [sh, -c, 'echo broken; exit 3']}]
  containers: [{name: main, image: busybox}]",
        );
        stdout_of("nacelle run -d -f /var/pod.yaml");
        assert_eq!(stdout_of("timeout 60 nacelle logs -f web"), "init | broken");
        stdout_of("nacelle rm web");

        write_pod(
            "
  containers:
  - {name: main, image: busybox, command: [sleep, '1000']}
  - {name: short, image: busybox, command: [echo, attempt]}",
        );
        stdout_of("nacelle run -d -f /var/pod.yaml");
        stdout_of("nacelle logs -f web >/var/followed 2>&1 &");
        eventually("three attempts have been shown", || {
            sh("grep -c attempt /var/followed || true")
                .parse()
                .unwrap_or(0)
                >= 3
        });
        stdout_of("nacelle rm web");
    });
}

#[test]
fn a_user_without_root_runs_a_manifest_and_starts_it_again() {
    in_node(Init::Systemd, |_| {
        rootless::add_user(&lab::node::nacelle(), &[]);
        rootless::start_user_manager();
        rootless::start_daemon("--ignore-limits");
        write_pod(
            "
  restartPolicy: Never
  volumes:
  - {name: login, secret: {secretName: login}}
  - {name: claim, persistentVolumeClaim: {claimName: store}}
  containers:
  - name: main
    image: busybox
    command: [sh, -c, 'cat /password >>/claim/seen; cat /claim/seen']
    volumeMounts:
    - {name: login, mountPath: /password, subPath: password}
    - {name: claim, mountPath: /claim}",
        );
        let nacelle = |verb: &str| sh(&format!("{} nacelle {verb}", rootless::AS_USER));
        assert_eq!(nacelle("run -f /var/pod.yaml"), "hunter2");
        nacelle("start web");
        assert_eq!(nacelle("wait web"), "0");
        assert_eq!(nacelle("logs web"), "hunter2hunter2");
        nacelle("rm web");
        nacelle("volume rm store");
        sh(&format!("systemctl stop user@{}", rootless::UID));
    });
}
