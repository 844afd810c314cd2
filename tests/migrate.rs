//! Tests `nacelle migrate` against a real containerd.

use lab::cli::{self, error_of, stdout_of};
use lab::image::{Image, Layer};
use lab::request::app;
use lab::runtime::{containerd_config, containerd_unit};
use lab::shell::{tool, write};
use lab::{Cri, Init, in_node, request, sh};
use serde_json::{Value, json};

const CONTAINERD_SOCKET: &str = "/run/other/containerd.sock";
const CONFIG: &str = "/etc/containerd/config.toml";

/// Starts containerd beside nacelle, and returns a client of it.
fn start_containerd() -> Cri {
    write(
        CONFIG,
        containerd_config(CONTAINERD_SOCKET, &tool("runc"), true),
    );
    write("/run/systemd/system/containerd.service", containerd_unit());
    sh("systemctl start containerd");
    let containerd = Cri::new(CONTAINERD_SOCKET);
    containerd.wait_until_serving();
    containerd
}

fn settings_from(file: &str) -> Value {
    cli::json(&format!("migrate {file}"))["settings"].take()
}

#[test]
fn images_come_along_with_their_ids_and_digests_and_run_without_a_registry() {
    in_node(Init::Systemd, |node| {
        let containerd = start_containerd();
        let marked = |mark: &str| Image::busybox().layer(Layer::default().file("mark", mark));
        node.registry.push("lab/tagged:1", &marked("tagged"));
        node.registry.push("lab/tagged:2", &marked("tagged"));
        let pinned = node.registry.push("lab/pinned:1", &marked("pinned"));
        let by_digest = format!("lab/pinned@{}", pinned["digest"].as_str().unwrap());
        // containerd fetches only one platform of an index.
        let mut own = node.registry.push("lab/index:own", &marked("index"));
        let mut other = node.registry.push("lab/index:other", &marked("other"));
        own["platform"] = json!({"os": "linux", "architecture": marked("").config["architecture"]});
        other["platform"] = json!({"os": "linux", "architecture": "mips"});
        node.registry.push_index("lab/index:1", &[other, own]);
        let names = ["lab/tagged:1", "lab/tagged:2", &by_digest, "lab/index:1"];
        for name in names {
            containerd.pull(name);
        }
        node.registry.take_requests();

        assert!(stdout_of("nacelle migrate --images").contains("docker.io/lab/tagged:2"));
        assert_eq!(node.image(names[0]), None);
        sh("test ! -e /etc/nacelle/config.toml");

        stdout_of("nacelle migrate --images --apply");
        node.restart_daemon(&[]);
        let web = node
            .try_run_pod_as("runc", request::pod("web").on_host_network())
            .unwrap();
        for (name, mark) in names
            .into_iter()
            .zip(["tagged", "tagged", "pinned", "index"])
        {
            let [copy, original] = [&**node, &containerd].map(|cri| cri.image(name).unwrap());
            assert_eq!(copy.id, original.id, "{name}");
            assert_eq!(copy.repo_digests, original.repo_digests, "{name}");
            let reader = app("reader", "cat /mark").with(|app| app.image = request::image(name));
            assert_eq!(node.output_of(&web, reader), mark);
        }
        assert_eq!(node.registry.take_requests().len(), 0);
        assert_eq!(sh("find /var/tmp -name 'nacelle-migrate*'"), "");
    });
}

#[test]
fn an_image_whose_layers_containerd_has_discarded_is_named_and_the_others_are_copied() {
    in_node(Init::Systemd, |node| {
        let containerd = start_containerd();
        let own_layer = Layer::default().file("mark", "");
        node.registry.push("lab/whole:1", &Image::busybox());
        let image = Image::busybox().layer(own_layer);
        node.registry.push("lab/discarded:1", &image);
        containerd.pull("lab/whole:1");
        containerd.pull("lab/discarded:1");
        let layer = lab::image::digest(&image.layers.last().unwrap().1);
        sh(&format!(
            "ctr -a {CONTAINERD_SOCKET} -n k8s.io content delete {layer}"
        ));

        let (code, _, messages) = cli::run("nacelle migrate --images --apply");
        assert_eq!(code, 1);
        assert!(
            messages.contains("copy docker.io/lab/discarded:1: ") && messages.contains(&layer),
            "{messages}"
        );
        assert!(node.image("lab/whole:1").is_some());
        assert_eq!(node.image("lab/discarded:1"), None);
    });
}

#[test]
fn imports_are_merged_as_containerd_merges_them() {
    in_node(Init::None, |_| {
        write(
            CONFIG,
            "version = 2\nimports = ['conf.d/*.toml']\n[plugins.'io.containerd.grpc.v1.cri']
             enable_selinux = true\ncdi_spec_dirs = ['/one']\ncni.bin_dir = '/old'
             registry.config_path = '/certs'\ncontainerd.runtimes.first.runtime_type = 'io.containerd.runc.v2'",
        );
        write(
            "/etc/containerd/conf.d/99-gpu.toml",
            "version = 3\n[plugins.'io.containerd.cri.v1.runtime']
             enable_selinux = false\ncdi_spec_dirs = ['/two']\ncni.bin_dirs = ['/new']
             containerd.runtimes.second.runtime_type = 'io.containerd.runc.v2'",
        );
        sh("containerd config dump | grep -v ^imports >/run/merged.toml");

        let [mut own, mut containerds] = [CONFIG, "/run/merged.toml"].map(settings_from);
        for settings in [&mut own, &mut containerds] {
            let aliases = settings["handler-alias"].as_array_mut().unwrap();
            aliases.sort_by_key(Value::to_string);
        }
        // The dump has the defaults too.
        containerds.as_object_mut().unwrap().remove("cni-conf-dir");
        assert_eq!(own, containerds);
        assert_eq!(own["cni-bin-dir"], json!(["/new"]));
    });
}

#[test]
fn every_one_of_containerds_defaults_is_known() {
    in_node(Init::None, |_| {
        sh("containerd config default >/run/default.toml");
        let report = cli::json("migrate /run/default.toml");
        for remark in report["remarks"].as_array().unwrap() {
            assert_ne!(remark["effect"], "less-strict", "{remark}");
            assert_ne!(
                remark["explanation"], "nacelle has no such setting.",
                "{remark}"
            );
        }
    });
}

#[test]
fn old_mirrors_are_pulled_from_after_the_move() {
    in_node(Init::None, |node| {
        sh("rm -r /etc/nacelle/certs.d");
        node.registry.push("team/app:1", &Image::busybox());
        write(
            CONFIG,
            format!(
                "version = 2\n[plugins.'io.containerd.grpc.v1.cri'.registry.mirrors]
                 'private.test'.endpoint = ['{}']",
                node.registry.host
            ),
        );
        write("/etc/crio/crio.conf", "");
        assert!(error_of("nacelle migrate").contains("name the file to read"));

        stdout_of(&format!("nacelle migrate --apply {CONFIG}"));
        node.restart_daemon(&[]);
        node.pull("private.test/team/app:1");
    });
}
