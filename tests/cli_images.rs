//! Tests the command line's verbs for images.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use lab::cli::{self, error_of, json, stdout_of};
use lab::image::{Compression, Image, Layer};
use lab::registry::Response;
use lab::request::{app, idle};
use lab::shell::write;
use lab::{Init, eventually, in_node, sh};
use serde_json::json;

/// The start of a skopeo command that copies an image.
const COPY: &str = "skopeo copy --quiet --insecure-policy --src-tls-verify=false";

/// Returns busybox with a file `/mark` that holds `mark`.
fn marked(mark: &str) -> Image {
    Image::busybox().archive(
        Layer::default().file("mark", mark).finish(),
        Compression::Gzip,
    )
}

#[test]
fn pull_uses_dockers_logins_and_gc_spares_what_is_pinned_or_used() {
    in_node(Init::Systemd, |node| {
        let basic = format!("Basic {}", sh("printf ada:secret | base64"));
        let private = format!("{}/team/app:1", node.registry.host);
        node.registry
            .push("team/app:1", &marked("private").with("User", "33"));
        node.publish("lab/pinned:latest", &marked("pinned"));
        node.registry.filter_responses(move |request, response| {
            match request.headers.get("authorization") {
                Some(given) if *given == basic => response,
                _ => Response::new(401, "").header("WWW-Authenticate", "Basic realm=x"),
            }
        });

        let pull = format!("DOCKER_CONFIG=/var/docker nacelle image pull {private}");
        assert!(error_of(&pull).contains("401"));

        let logins =
            json!({"auths": {&node.registry.host: {"auth": sh("printf ada:secret | base64")}}});
        write("/var/docker/config.json", logins.to_string());
        let (_, _, stderr) = cli::run(&pull);
        assert_eq!(stderr, "", "there are no progress bars without a terminal");
        assert_eq!(
            json(&format!("image inspect {private}"))["config"]["config"]["User"],
            "33"
        );

        stdout_of("nacelle image pin lab/pinned");
        node.restart_daemon(&[]);
        assert!(node.image("lab/pinned").unwrap().pinned);

        node.add(&node.run_host_network_pod(), idle("user"));
        assert_eq!(
            stdout_of("nacelle image gc --dry-run"),
            format!("would remove {private}")
        );

        stdout_of("nacelle image gc; nacelle image rm lab/pinned");
        assert_eq!(
            stdout_of("nacelle image list -o json | jq -r '.[].tags[]'"),
            "docker.io/library/busybox:latest"
        );
        assert!(error_of("nacelle image rm lab/pinned").contains("not found"));
    });
}

#[test]
fn dockers_config_file_is_read_as_docker_reads_it() {
    in_node(Init::Systemd, |node| {
        let host = &node.registry.host;
        let encoded = sh("printf ada:secret | base64");
        write(format!("{}/{host}/hosts.toml", lab::runtime::CERTS_DIR), "");
        node.registry
            .push("team/app:1", &Image::empty().layer(Layer::default()));
        let accepted = [format!("Basic {encoded}"), "Bearer t".into()];
        node.registry.filter_responses(move |request, response| {
            match request.headers.get("authorization") {
                Some(given) if accepted.contains(given) => response,
                _ => Response::new(401, "").header("WWW-Authenticate", "Basic realm=x"),
            }
        });

        lab::shell::write_script(
            "/var/docker/docker-credential-lab",
            r#"echo '{"Username": "ada", "Secret": "secret"}'"#,
        );

        let pull = format!(
            "PATH=$PATH:/var/docker DOCKER_CONFIG=/var/docker nacelle image pull {host}/team/app:1"
        );
        let warnings_for = |file: serde_json::Value| {
            write("/var/docker/config.json", file.to_string());
            stdout_of(&format!("{pull} 2>&1 >/dev/null"))
        };

        // Each of these files gives a valid login, and causes no warning.
        for file in [
            json!({
                "Auths": {host: {"AUTH": encoded}},
                "credsStore": "",
                "psFormat": "x",
                "HttpHeaders": null,
            }),
            json!({
                "auths": {
                    host: {"auth": encoded, "username": "old", "password": "old", "email": "a@b"},
                },
            }),
            json!({"auths": {format!("https://{host}/v1/"): {"registrytoken": "t"}}}),
            json!({
                "auths": {host: {"auth": encoded}},
                "credsStore": "absent",
                "credHelpers": {host: ""},
            }),
            json!({"auths": null, "credsStore": "lab"}),
        ] {
            assert_eq!(warnings_for(file.clone()), "", "{file}");
        }

        let warnings =
            warnings_for(json!({"auths": {host: {"auth": encoded}}, "credStore": "lab"}));
        assert!(
            warnings.contains("/var/docker/config.json: the key credStore is unknown"),
            "{warnings}"
        );

        write("/var/docker/config.json", "");
        assert!(error_of(&pull).contains("401"));
    });
}

#[test]
fn image_pulls_shows_a_pull_that_kubelet_began_with_progress_bars_on_a_terminal() {
    in_node(Init::Systemd, |node| {
        let image = Image::empty().layer(Layer::default().file("file", vec![1; 4 << 20]));
        node.registry.push("lab/slow:latest", &image);

        // The registry breaks off the layer after 1 MiB, and holds back the rest until the test
        // allows it.
        let may_finish = Arc::new(AtomicBool::new(false));
        let gate = may_finish.clone();
        node.registry
            .filter_responses(move |request, mut response| {
                if request.headers.contains_key("range") {
                    eventually("the pull may finish", || gate.load(Ordering::Relaxed));
                }
                if response.body.len() > 4 << 20 {
                    response.cut_at = Some(1 << 20);
                }
                response
            });

        std::thread::scope(|scope| {
            scope.spawn(|| node.pull("lab/slow"));
            eventually("the pull is listed", || {
                json("image pulls")[0]["layers"][0]["fetched"] == 1 << 20
            });
            assert!(stdout_of("nacelle image pulls").contains("fetching  1.0 MiB of 4.0 MiB"));

            let terminal = cli::Terminal::open();
            for verb in ["pulls", "pull lab/slow"] {
                terminal.type_line(&format!("clear; nacelle image {verb}"));
                terminal.wait_for("1.00 MiB of 4.00 MiB");
                terminal.press("C-c");

                // The shell answers only once the command has ended.
                terminal.type_line("clear; echo $((6 * 7))");
                terminal.wait_for("42\n");
            }
            may_finish.store(true, Ordering::Relaxed);
        });
        assert_eq!(json("image pulls"), json!([]));
    });
}

#[test]
fn import_keeps_digests_so_a_node_needs_no_registry() {
    in_node(Init::Systemd, |node| {
        let manifest = node.registry.push("lab/app:1", &marked("imported"));
        let digest = manifest["digest"].as_str().unwrap();
        let source = format!("docker://{}/lab/app:1", node.registry.host);
        sh(&format!(
            "cd /var; {COPY} --preserve-digests {source} oci:layout:far.example/app:1
             {COPY} --preserve-digests {source} oci-archive:nameless.tar
             {COPY} {source} docker-archive:saved.tar:far.example/saved:1; gzip saved.tar"
        ));

        // From here on, nothing can be pulled.
        node.registry
            .filter_responses(|_, _| Response::new(404, ""));
        let host_pod = node.run_host_network_pod();
        for (arguments, name) in [
            ("layout", format!("far.example/app@{digest}")),
            (
                "nameless.tar --name far.example/named:2",
                format!("far.example/named@{digest}"),
            ),
            ("saved.tar.gz", "far.example/saved:1".into()),
        ] {
            stdout_of(&format!("cd /var; nacelle image import {arguments}"));
            assert_eq!(
                node.output_of(&host_pod, app("app", "cat /mark").of_image(&name)),
                "imported"
            );
            node.remove_image(&name);
        }

        assert!(error_of("nacelle image import /var/nameless.tar").contains("give a name"));
        assert!(error_of("nacelle image import /etc/hosts").contains("it is no tar archive"));
    });
}

#[test]
fn skopeo_reads_an_exported_image_and_an_exited_apps_files() {
    in_node(Init::Systemd, |node| {
        node.publish(
            "lab/app:latest",
            &marked("original").with("Env", json!(["PATH=/bin", "KEPT=yes"])),
        );
        let (code, _, stderr) = cli::run("nacelle image export lab/app /var/image.tar");
        assert_eq!(code, 0, "{stderr}");
        assert!(stderr.contains("digests differ"), "{stderr}");

        stdout_of(
            "nacelle run --name builder --network host lab/app -- \
             sh -c 'rm /mark; echo made >/new; chown 5:6 /new'",
        );
        // The app holds all that its export needs, even once its image is gone.
        node.remove_image("lab/app");
        stdout_of(
            "nacelle image export --app builder lab/built:1 /var/app.tar; nacelle rm builder",
        );
        assert!(error_of("nacelle image export busybox /var/app.tar").contains("File exists"));

        for (file, expected) in [("image", "yes original"), ("app", "yes made 5:6")] {
            sh(&format!(
                "{COPY} oci-archive:/var/{file}.tar \
                 docker-archive:/var/{file}-copy.tar:lab/{file}-copy:latest"
            ));
            stdout_of(&format!("nacelle image import /var/{file}-copy.tar"));
            let look = "sh -c 'echo $KEPT $(cat /mark /new; stat -c %u:%g /new)' 2>/dev/null";
            assert_eq!(
                stdout_of(&format!(
                    "nacelle run --rm --network host lab/{file}-copy -- {look}"
                )),
                expected
            );
        }
    });
}

#[test]
fn verify_drops_only_the_image_with_a_damaged_layer_and_a_pull_repairs_it() {
    in_node(Init::Systemd, |node| {
        node.publish("lab/sound:latest", &marked("sound"));
        node.publish("lab/rotten:latest", &marked("rotten"));
        assert_eq!(stdout_of("nacelle image verify"), "");

        // Change one byte of the second image's unpacked layer.
        sh("printf R | dd conv=notrunc status=none \
            of=$(grep -l rotten /var/lib/nacelle/layers/*/fs/mark)");

        let (code, dropped, _) = cli::run("nacelle image verify");
        assert_eq!(code, 1);
        assert_eq!(dropped, "docker.io/lab/rotten:latest\n");
        assert!(node.image("lab/rotten").is_none());
        assert!(node.image("lab/sound").is_some());
        assert!(stdout_of("nacelle doctor").contains("1 damaged"));

        node.pull("lab/rotten");
        assert_eq!(
            node.output_of(
                &node.run_host_network_pod(),
                app("app", "cat /mark").of_image("lab/rotten")
            ),
            "rotten"
        );
    });
}

#[test]
fn names_are_added_and_removed_and_archives_pass_through_pipes() {
    in_node(Init::None, |node| {
        let id = node.publish("lab/app:1", &marked("app"));
        let tags = || {
            stdout_of(&format!(
                "nacelle image inspect {id} | jq -r '.tags[]' | xargs"
            ))
        };
        stdout_of("nacelle image tag lab/app:1 lab/app:2; nacelle image tag lab/app:2 lab/app:3");
        stdout_of("nacelle image untag lab/app:3");
        node.restart_daemon(&[]);
        assert_eq!(tags(), "docker.io/lab/app:1 docker.io/lab/app:2");

        stdout_of(
            "cd /var; nacelle image export lab/app:1 - | gzip | nacelle image import --name a -
             nacelle image import --name b <(nacelle image export lab/app:1 /dev/stdout)
             nacelle image export lab/app:1 - >app.tar; nacelle image import --name c /dev/stdin <app.tar
             test ! -e ./-",
        );
        for name in ["a", "b", "c"] {
            let read_mark = format!("nacelle run --rm --network host {name} -- cat /mark");
            assert_eq!(stdout_of(&read_mark), "app");
        }
        assert!(error_of("nacelle image export lab/absent -").contains("not found"));
        assert!(error_of("head -c 9999 /var/app.tar | nacelle image import -").contains("import"));
        assert_eq!(sh("ls /run/nacelle | grep -c transfer || true"), "0");

        assert_eq!(
            stdout_of("nacelle image rm lab/app:2"),
            "removed docker.io/lab/app:1\nremoved docker.io/lab/app:2"
        );
    });
}

#[test]
fn pull_takes_a_login_from_a_flag_or_podmans_file_and_says_what_it_sent() {
    in_node(Init::None, |node| {
        let login = sh("printf ada:secret | base64");
        let basic = format!("Basic {login}");
        let host = node.registry.host.clone();
        node.registry.push("team/app:1", &marked("private"));
        node.registry.filter_responses(move |request, response| {
            match request.headers.get("authorization") {
                Some(given) if *given == basic => response,
                _ => Response::new(401, "").header("WWW-Authenticate", "Basic realm=x"),
            }
        });

        let pull = format!("nacelle pull {host}/team/app:1");
        let without = error_of(&pull);
        let wrong = error_of(&format!("{pull} --creds ada:wrong"));
        assert!(
            without.contains("no login") && !wrong.contains("no login"),
            "{without}{wrong}"
        );
        stdout_of(&format!(
            "{pull} --creds ada:secret; printf 'secret\\r\\n' | {pull} --creds ada"
        ));

        let logins = json!({"auths": {
            format!("{host}/other"): {"auth": sh("printf ada:wrong | base64")},
            format!("{host}/team"): {"auth": login},
        }});
        write("/var/auth.json", logins.to_string());
        stdout_of(&format!("REGISTRY_AUTH_FILE=/var/auth.json {pull}"));

        // The login is for the name that the user types, wherever hosts.toml sends that.
        write(
            "/etc/nacelle/certs.d/reg.test/hosts.toml",
            format!("server = 'http://{host}'"),
        );
        write(
            "/var/docker/config.json",
            json!({"auths": {"reg.test": {"auth": login}}}).to_string(),
        );
        stdout_of("DOCKER_CONFIG=/var/docker nacelle pull reg.test/team/app:1");
        sh("cd /etc/nacelle/certs.d; mv reg.test _default");
        let through_default =
            error_of("DOCKER_CONFIG=/var/docker nacelle pull reg.test/team/app:1");
        assert!(
            through_default.contains("401 Unauthorized"),
            "{through_default}"
        );
    });
}
