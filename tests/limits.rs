//! Tests that input past each documented limit is refused with a message that names the limit. The
//! daemon has little memory and time, so it cannot pass by taking in all of the input first.

use std::time::Duration;

use lab::api::ExecRequest;
use lab::image::{Compression, EntryType, Image, Layer};
use lab::node::assert_refused;
use lab::registry::Response;
use lab::request::idle;
use lab::{Code, Cri, Init, Node, call, in_node, sh};

/// Limits the daemon's data to 512 MiB, and returns a client whose calls have a deadline.
fn restrict_daemon(node: &Node) -> Cri {
    sh(&format!(
        "prlimit --pid {} --data={}",
        node.daemon_pid(),
        512 << 20
    ));
    node.with_deadline(lab::shell::hang_timeout().min(Duration::from_secs(600)))
}

#[test]
fn images_past_a_limit_are_refused() {
    in_node(Init::Systemd, |node| {
        let cri = restrict_daemon(node);
        let assert_pull_refused = |image: Image, phrase: &str| {
            node.registry.push("lab/big:latest", &image);
            let refusal = cri.try_pull("lab/big", None).unwrap_err();
            assert!(refusal.message().contains(phrase), "{phrase} in {refusal}");
            assert!(refusal.message().len() < 10_000, "{phrase} in {refusal}");
        };

        let zstd_image = |tar: Vec<u8>| Image::empty().archive(tar, Compression::Zstd);

        let long_user = Image::empty().with("User", "x".repeat(9 << 20));
        assert_pull_refused(long_user, "configuration: it is larger than 8 MiB");

        let mut many_layers = Image::empty();
        for _ in 0..501 {
            many_layers = many_layers.layer(Layer::default());
        }
        assert_pull_refused(many_layers, "at most 500");

        let huge_file = Layer::default()
            .pax("size", b"300000000000")
            .file("bomb", "");
        assert_pull_refused(zstd_image(huge_file.finish()), "larger than 256 GiB");

        let long_path = Layer::default()
            .pax("path", "a/".repeat(2048).as_bytes())
            .file("", "");
        assert_pull_refused(zstd_image(long_path.finish()), "longer than 4095 bytes");

        let long_header = Layer::default()
            .pax("comment", &vec![b'x'; 2 << 20])
            .file("file", "");
        assert_pull_refused(
            zstd_image(long_header.finish()),
            "more than 1 MiB of headers",
        );

        // Zeroes end an archive, so nearly all of these come after its end.
        assert_pull_refused(zstd_image(vec![0; 65 << 20]), "more than 64 MiB follow");

        let many_holes = Layer::default()
            .pax_records(&[("GNU.sparse.major", b"1"), ("GNU.sparse.realsize", b"1")])
            .file("holes", format!("{:511}", "99999999999\n") + "\n");
        assert_pull_refused(zstd_image(many_holes.finish()), "more than 100000 holes");

        // This layer has 270 entries for a directory, each with an attribute of 1 MB. The last
        // 1,024 bytes of an archive mark its end, so they are not repeated.
        let one_directory = Layer::default()
            .pax("SCHILY.xattr.user.a", &vec![b'x'; 1_000_000])
            .entry(EntryType::Directory, "d", 0o755, "", &[])
            .finish();
        let (entry, _) = one_directory.split_last_chunk::<1024>().unwrap();
        assert_pull_refused(
            zstd_image(entry.repeat(270)),
            "more than 256 MiB to describe",
        );

        let mut descriptor = node.registry.push("lab/big:latest", &Image::empty());
        for _ in 0..6 {
            descriptor = node.registry.push_index("lab/big:latest", &[descriptor]);
        }
        assert_refused(
            cri.try_pull("lab/big", None),
            Code::FailedPrecondition,
            &["nested more than 4 deep"],
        );

        node.publish(
            "lab/crowded:latest",
            &Image::busybox().layer(Layer::default().file("etc/group", vec![b'\n'; 9 << 20])),
        );
        let crowded = cri.try_create(
            &node.run_host_network_pod(),
            idle("app").of_image("lab/crowded"),
        );
        assert_refused(
            crowded,
            Code::InvalidArgument,
            &["/etc/group: it is larger than 8 MiB"],
        );

        node.registry
            .filter_responses(|_, _| Response::new(200, vec![b' '; 600 << 20]));
        assert_refused(
            cri.try_pull("lab/big", None),
            Code::FailedPrecondition,
            &["larger than 8192 KiB"],
        );
        assert_eq!(sh("ls /var/lib/nacelle/drafts"), "");
    });
}

#[test]
fn streams_and_commands_past_a_limit_are_refused_or_cut_off() {
    in_node(Init::Systemd, |node| {
        let cri = restrict_daemon(node);
        let id = node.add(&node.run_host_network_pod(), idle("app"));
        let flood = cri
            .try_exec(&id, &["sh", "-c", "head -c 700000000 /dev/zero; exit 3"], 0)
            .unwrap();
        assert_eq!(flood.stdout.len(), (16 << 20) - 1024);
        assert_eq!(flood.exit_code, 3);

        let request = ExecRequest {
            container_id: id,
            cmd: vec!["true".into()],
            stdout: true,
            ..Default::default()
        };
        let url = call!(cri.runtime.exec(request.clone())).unwrap().url;
        let long_header =
            format!("printf 'X: %066000d' 0 | curl --silent --header @- {url} || true");
        assert_eq!(
            sh(&long_header).lines().next(),
            Some("the request's head is longer than 64 KiB")
        );

        let huge = cri.try_exec(&request.container_id, &[&"x".repeat(17 << 20)], 0);
        assert_refused(huge, Code::OutOfRange, &["the limit is: 16777216"]);

        // Only so many stream URLs may wait for their clients.
        let refusal = (0..2000).find_map(|_| call!(cri.runtime.exec(request.clone())).err());
        assert_eq!(refusal.unwrap().code(), Code::ResourceExhausted);
    });
}
