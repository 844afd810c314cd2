//! Compares the files that the runtimes unpack from layers.

use lab::image::{Compression, EntryType, Image, Layer};
use lab::request::app;
use lab::shell::tool;
use lab::twin::{Side, twin};

/// Returns the output of `script` in busybox with these layers on top.
fn output_with_layers(
    side: &Side,
    name: &str,
    layers: impl IntoIterator<Item = Layer>,
    script: &str,
) -> String {
    let mut image = Image::busybox();
    for layer in layers {
        image = image.layer(layer);
    }
    output_in_image(side, name, &image, script)
}

/// Pulls `image` as `lab/{name}`, and returns the output of `script` in it, or "the pull fails".
fn output_in_image(side: &Side, name: &str, image: &Image, script: &str) -> String {
    let image_name = format!("lab/{name}:latest");
    side.registry.push(&image_name, image);
    if side.try_pull(&image_name, None).is_err() {
        return "the pull fails".into();
    }
    let pod = side.run_host_network_pod();
    let output = side.output_of(&pod, app("app", script).of_image(&image_name));
    side.remove_pod(&pod.id);
    output
}

fn layer() -> Layer {
    Layer::default()
}

#[test]
fn odd_entries() {
    twin(|side| {
        let lower = layer()
            .file("a", "file")
            .file("target", "file")
            .symlink("link", "target");
        let upper = layer()
            .file("a/b", "over a file")
            .file("link/b", "over a link to a file")
            .pax("SCHILY.xattr.system.nfs4_acl", b"acl")
            .file("acl", "kept")
            .file(".", "")
            .file("first", "")
            .owned_by(7)
            .entry(EntryType::Link, "second", 0o750, "first", &[])
            .dir("shared", 0o2775)
            .owned_by(0)
            .file("shared/implied/file", "")
            .pax("uid", b"-2")
            .file("negative", "")
            .pax("uid", b"4294967295")
            .file("nobody", "")
            .pax("mtime", b"-100")
            .file("early", "")
            .pax("path", b"forgotten")
            .pax("comment", b"the last header counts")
            .file("named", "")
            .entry(EntryType::GNULongName, "././@LongLink", 0, "", b"long\0")
            .pax("path", b"short")
            .file("plain", "");

        // Each case has its key, a script, and what the script must print.
        let cases = [
            ("a directory over a file", "cat a/b", "over a file"),
            (
                "a directory over a link to a file",
                "cat link/b target",
                "over a link to a filefile",
            ),
            (
                "an attribute that the filesystem cannot hold",
                "cat acl",
                "kept",
            ),
            ("a hard link's own header", "stat -c %a:%u first", "750:7"),
            (
                "a directory implied below a set-group-ID one",
                "stat -c %a:%g shared/implied",
                "755:7",
            ),
            (
                "owners past 32 bits",
                "stat -c %u negative nobody",
                "4294967294 0",
            ),
            ("a time before 1970", "stat -c %Y early", "0"),
            (
                "names given twice",
                "ls forgotten named long short plain 2>/dev/null",
                "long named",
            ),
        ];
        let script: String = cases
            .iter()
            .map(|(_, script, _)| format!("echo $({script}); "))
            .collect();
        let output = output_with_layers(side, "odd", [lower, upper], &script);
        assert_eq!(output.lines().count(), cases.len(), "{output}");

        for ((key, _, right), line) in cases.iter().zip(output.lines()) {
            side.expect(*key, line, right);
        }
        side.expect(
            "the attribute is warned of",
            side.journal().contains("system.nfs4_acl"),
            true,
        );

        let own = layer().file("a", "").file("a/b", "");
        side.expect(
            "a directory over its own layer's file",
            output_with_layers(side, "own", [own], "true"),
            "the pull fails",
        );
    });
}

#[test]
fn a_zstd_layer_with_a_long_window() {
    twin(|side| {
        let mut image = Image::busybox();
        // Only one window of this size is decoded at a time, although each layer needs the one
        // below it.
        for name in ["a", "b", "c"] {
            let tar = layer().file(&format!("dir/{name}"), name).finish();
            // The blob is a zstd frame with a window of 256 MiB, and one block that is not
            // compressed.
            let block_header = (u32::try_from(tar.len()).unwrap() << 3 | 1).to_le_bytes();
            let blob = [
                &[0x28, 0xb5, 0x2f, 0xfd, 0, 18 << 3][..],
                &block_header[..3],
                &tar,
            ]
            .concat();
            image = image.blob(lab::image::digest(&tar), Compression::Zstd, blob);
        }

        side.expect(
            "files",
            output_in_image(side, "long", &image, "cat dir/*"),
            "abc",
        );
    });
}

/// Notes three cases in which containerd departs from the image specification. `link`, `whiteout`
/// and `root` are the outputs that nacelle must give.
fn note_layers_that_depend_on_lower_ones(
    side: &Side,
    prefix: &str,
    [link, whiteout, root]: [&str; 3],
) {
    let lower = || {
        layer()
            .dir("real", 0o1777)
            .file("real/old", "")
            .symlink("link", "real")
    };

    let through_link = layer().file("link/new", "");
    let seen = output_with_layers(
        side,
        "link",
        [lower(), through_link],
        "echo $(stat -c %F:%a link; ls link/)",
    );
    side.expect(format!("{prefix}an entry below a lower link"), seen, link);

    let remade = layer()
        .file(".wh.real", "")
        .dir("real", 0o755)
        .file("real/new", "");
    let seen = output_with_layers(side, "remade", [lower(), remade], "echo $(ls real)");
    side.expect(
        format!("{prefix}a directory that is deleted and made again"),
        seen,
        whiteout,
    );

    let emptied = Layer::busybox(&tool("busybox-static")).file(".wh..wh..opq", "");
    let seen = output_with_layers(
        side,
        "emptied",
        [lower(), emptied],
        "test -e real && echo shown || echo hidden",
    );
    side.expect(format!("{prefix}an opaque root"), seen, root);
}

#[test]
fn layers_that_lean_on_lower_ones() {
    twin(|side| {
        note_layers_that_depend_on_lower_ones(
            side,
            "by default: ",
            ["symbolic link:777 new old", "new", "hidden"],
        );
        let linked = [
            layer().file("file", "lower"),
            layer().hard_link("link", "file"),
        ];
        let seen = output_with_layers(side, "linked", linked, "echo $(cat link; stat -c :%a file)");
        side.expect("a hard link to a lower file", seen, "lower:644");

        side.configure("unpack-like-containerd = true", "");
        // A layer that is stored already stays as it is.
        for name in ["lab/link", "lab/remade", "lab/emptied"] {
            side.remove_image(name);
        }
        note_layers_that_depend_on_lower_ones(
            side,
            "like containerd: ",
            ["directory:1777 new", "new old", "shown"],
        );
    });
}
