//! Tests the flags of `nacelle run` that Docker's users expect, and named volumes.

use lab::cli::{error_of, json, stdout_of};
use lab::image::{Image, Layer};
use lab::shell::write;
use lab::{Init, in_node, sh};
use serde_json::json;

fn run(flags: &str, script: &str) -> String {
    stdout_of(&format!(
        "nacelle run --rm --network none {flags} busybox -- sh -c '{script}'"
    ))
}

#[test]
fn an_app_gets_the_limits_and_files_of_its_flags() {
    in_node(Init::Systemd, |_| {
        write(
            "/var/env",
            "\u{feff}A=1 2\r\n# no\r\n\r\n  B=\"q\"\r\nC=file\r\nUNSET\r\n",
        );
        assert_eq!(
            run(
                "--env-file /var/env -e C=flag",
                "echo $A,$B,$C,${UNSET-none}"
            ),
            "1 2,\"q\",flag,none"
        );

        let sizes = "df -k /scratch /dev/shm | tail -n 2 | tr -s \" \" | cut -d \" \" -f 2 | xargs";
        assert_eq!(
            run("--read-only --tmpfs /scratch:size=2m --shm-size 3m", sizes),
            "2048 3072"
        );
        assert_eq!(
            run(
                "--ulimit nofile=100:200",
                "echo $(ulimit -Sn) $(ulimit -Hn)"
            ),
            "100 200"
        );
        let pids = "cat /sys/fs/cgroup/pids.max /sys/fs/cgroup/pids/pids.max 2>/dev/null; true";
        assert_eq!(run("--pids-limit 9", pids), "9");
        assert_eq!(
            run(
                "--device /dev/zero:/dev/nothing:r",
                "head -c 3 /dev/nothing | wc -c"
            ),
            "3"
        );

        let capabilities = "grep CapEff /proc/self/status | cut -f 2";
        assert_eq!(run("--cap-drop chown", capabilities), "00000000000004ea");
        assert_eq!(
            run("--cap-drop ALL --cap-add KILL", capabilities),
            "0000000000000020"
        );

        let refusal = |flags| error_of(&format!("nacelle run {flags} busybox true"));
        assert!(refusal("--cap-drop NOPE").contains("no capability \"NOPE\""));
        assert!(refusal("--tmpfs /tmp:bind").contains("the option \"bind\""));
        assert!(refusal("--ulimit nope=1").contains("nope"));
        assert!(refusal("--network none -p 80:80").contains("cannot have a host port"));
        assert_eq!(json("list"), json!([]));
    });
}

#[test]
fn a_pod_gets_the_names_and_the_image_of_its_flags() {
    in_node(Init::Systemd, |node| {
        let flags = "--hostname box --add-host db:192.0.2.7 --dns 192.0.2.53 --dns-search a.test";
        assert_eq!(
            run(
                flags,
                "hostname; ls /sys/class/net | grep eth; tail -n 2 /etc/hosts; cat /etc/resolv.conf"
            ),
            "box\n127.0.1.1\tbox\n192.0.2.7\tdb\nsearch a.test\nnameserver 192.0.2.53"
        );
        stdout_of("nacelle run --empty --name box --network none -l tier=db; nacelle stop box");
        assert_eq!(json("list")[0]["labels"], json!({"tier": "db"}));
        stdout_of("nacelle rm box");

        node.registry.push(
            "library/busybox:latest",
            &Image::busybox().layer(Layer::default().file("new", "")),
        );
        assert_eq!(run("", "ls /new || echo old"), "old");
        assert_eq!(run("--pull always", "ls /new"), "/new");
        node.remove_image("busybox");
        assert!(error_of("nacelle run --pull never busybox").contains("is not here"));
    });
}

#[test]
fn a_named_volume_starts_with_the_images_files_and_outlives_its_pods() {
    in_node(Init::Systemd, |node| {
        let files = Layer::default()
            .owned_by(70)
            .dir("data", 0o700)
            .file("data/seed", "image");
        node.publish("library/busybox:latest", &Image::busybox().layer(files));

        let first = "stat -c %u:%a /data; cat /data/seed; echo mine >/data/seed";
        assert_eq!(run("-v db:/data:z -u 70", first), "70:700\nimage");
        assert_eq!(
            run(
                "-v db:/data:ro",
                "cat /data/seed; ! touch /data/x 2>/dev/null"
            ),
            "mine"
        );
        assert_eq!(run("-v bare:/data:nocopy", "ls /data"), "");
        assert_eq!(sh("cat /var/lib/nacelle/volumes/db/seed"), "mine");

        stdout_of("nacelle run --name user --network none -v db:/data busybox true");
        assert_eq!(json("volume list")[1]["pods"], json!(["cli/user"]));
        assert!(error_of("nacelle volume rm db").contains("used by cli/user"));
        assert!(error_of("nacelle volume rm ..").contains("must be up to 63"));
        stdout_of("nacelle rm user; nacelle volume rm db bare");

        write("/var/here/db/seed", "directory");
        let relative =
            "cd /var/here; nacelle run --rm --network none -v db:/data busybox cat /data/seed";
        assert_eq!(stdout_of(relative), "directory");
        assert_eq!(json("volume list"), json!([]));
    });
}
