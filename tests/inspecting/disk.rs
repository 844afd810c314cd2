//! `df`.

use lab::cli::{json, stdout_of};
use lab::image::{Image, Layer};
use lab::request::{app, pod, volume};
use lab::{Init, in_node, sh};
use serde_json::{Value, json};

fn mib(bytes: &Value) -> u64 {
    bytes.as_u64().unwrap() >> 20
}

#[test]
fn df_finds_every_kind_of_use_and_agrees_with_du() {
    in_node(Init::Systemd, |node| {
        let own_layer = Layer::default().file("own", vec![1; 6 << 20]);
        let image = Image::busybox()
            .layer(own_layer)
            .with("Volumes", json!({"/data": {}}));
        node.publish("lab/db:latest", &image);
        let unused = Image::busybox().layer(Layer::default().file("own", vec![2; 2 << 20]));
        node.publish("lab/unused:latest", &unused);

        let empty_dir = "/var/lib/kubelet/pods/1/volumes/kubernetes.io~empty-dir/cache";
        sh(&format!("mkdir -p {empty_dir}"));
        let script = "fill() { head -c $1m /dev/urandom; }
            fill 30 >/data/file; fill 10 >/cache/file; fill 3 >/file
            exec 3>/deleted; rm /deleted; fill 8 >&3
            fill 1 | base64; echo filled; exec sleep 1000";
        let db = app("db", script)
            .of_image("lab/db")
            .mounting(volume(empty_dir, "/cache"));
        node.run_host_network_pod();
        let pod = node.run_pod(pod("db"));
        let id = node.add(&pod, db);
        node.wait_for_output(&id, "filled");
        sh("sync --file-system /var");

        let report = json("df");
        let largest = &report["pods"][0];
        assert!(largest["pod"].as_str().unwrap().ends_with("/db"));
        let kinds = [
            "image_volumes",
            "empty_dirs",
            "deleted_files",
            "writable_layers",
            "logs",
        ];
        assert_eq!(kinds.map(|kind| mib(&largest[kind])), [30, 10, 8, 3, 2]);
        assert_eq!(
            report["images"][0]["tags"][0],
            "docker.io/lab/unused:latest"
        );
        assert_eq!(mib(&report["images"][0]["own_size"]), 2);

        let dirs = format!("/var/lib/nacelle {empty_dir} {}", pod.config.log_directory);
        let by_du: u64 = sh(&format!("du -scxB1 {dirs} | tail -n 1 | cut -f 1"))
            .parse()
            .unwrap();
        let deleted = report["kinds"]["deleted_files"].as_u64().unwrap();
        let by_df = report["total"].as_u64().unwrap() - deleted;
        assert!(by_df.abs_diff(by_du) < 128 << 10, "{by_df} and {by_du}");
        assert!(stdout_of("nacelle df | xargs -0 | tr -s ' '").contains("emptyDirs 10 MiB"));
    });
}
