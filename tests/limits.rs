//! Past each documented limit comes a refusal that names it, from a daemon that has little memory and time.

use std::time::Duration;

use lab::api::ExecRequest;
use lab::image::{Compression, EntryType, Image, Layer};
use lab::node::assert_refused;
use lab::registry::Response;
use lab::request::idle;
use lab::{Code, Cri, Init, Node, call, in_node, sh};

fn capped(node: &Node) -> Cri {
    sh(&format!(
        "prlimit --pid {} --data={}",
        node.daemon_pid(),
        512 << 20
    ));
    node.within(lab::shell::patience().min(Duration::from_secs(600)))
}

#[test]
fn of_images() {
    in_node(Init::Systemd, |node| {
        let cri = capped(node);
        let refuses = |image: Image, phrase: &str| {
            node.registry.push("lab/big:latest", &image);
            let refusal = cri.try_pull("lab/big", None).unwrap_err();
            assert!(
                refusal.message().contains(phrase) && refusal.message().len() < 10_000,
                "{phrase} in {refusal}"
            );
        };
        let of = |layer: Layer| Image::empty().archive(layer.finish(), Compression::Zstd);
        refuses(
            Image::empty().with("User", "x".repeat(9 << 20)),
            "configuration: it is larger than 8 MiB",
        );
        refuses(
            (0..501).fold(Image::empty(), |image, _| image.layer(Layer::default())),
            "at most 500",
        );
        refuses(
            of(Layer::default()
                .pax("size", b"300000000000")
                .file("bomb", "")),
            "larger than 256 GiB",
        );
        refuses(
            of(Layer::default()
                .pax("path", "a/".repeat(2048).as_bytes())
                .file("", "")),
            "longer than 4095 bytes",
        );
        refuses(
            of(Layer::default()
                .pax("comment", &vec![b'x'; 2 << 20])
                .file("file", "")),
            "more than 1 MiB of headers",
        );
        refuses(
            Image::empty().archive(vec![0; 65 << 20], Compression::Zstd),
            "more than 64 MiB follow",
        );
        let holes = Layer::default()
            .pax_records(&[("GNU.sparse.major", b"1"), ("GNU.sparse.realsize", b"1")]);
        refuses(
            of(holes.file("holes", format!("{:511}", "99999999999\n") + "\n")),
            "more than 100000 holes",
        );
        let heavy = Layer::default()
            .pax("SCHILY.xattr.user.a", &vec![b'x'; 1_000_000])
            .entry(EntryType::Directory, "d", 0o755, "", &[]);
        let heavy = heavy
            .finish()
            .split_last_chunk::<1024>()
            .unwrap()
            .0
            .repeat(270);
        refuses(
            Image::empty().archive(heavy, Compression::Zstd),
            "more than 256 MiB to describe",
        );

        let manifest = node.registry.push("lab/big:latest", &Image::empty());
        (0..6).fold(manifest, |inner, _| {
            node.registry.push_index("lab/big:latest", &[inner])
        });
        assert_refused(
            cri.try_pull("lab/big", None),
            Code::FailedPrecondition,
            &["nested more than 4 deep"],
        );
        node.publish(
            "lab/crowded:latest",
            &Image::busybox().layer(Layer::default().file("etc/group", vec![b'\n'; 9 << 20])),
        );
        let crowded = cri.try_create(&node.quick_pod(), idle("app").of_image("lab/crowded"));
        assert_refused(
            crowded,
            Code::InvalidArgument,
            &["/etc/group: it is larger than 8 MiB"],
        );
        node.registry
            .meddle(|_, _| Response::new(200, vec![b' '; 600 << 20]));
        assert_refused(
            cri.try_pull("lab/big", None),
            Code::FailedPrecondition,
            &["larger than 8192 KiB"],
        );
        assert_eq!(sh("ls /var/lib/nacelle/drafts"), "");
    });
}

#[test]
fn of_streams_and_commands() {
    in_node(Init::Systemd, |node| {
        let (cri, id) = (capped(node), node.add(&node.quick_pod(), idle("app")));
        let flood = cri
            .try_exec(&id, &["sh", "-c", "head -c 700000000 /dev/zero; exit 3"], 0)
            .unwrap();
        assert_eq!(
            (flood.stdout.len(), flood.exit_code),
            ((16 << 20) - 1024, 3)
        );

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
        let refusal = (0..2000).find_map(|_| call!(cri.runtime.exec(request.clone())).err());
        assert_eq!(refusal.unwrap().code(), Code::ResourceExhausted);
    });
}
