//! Tests that an app's root filesystem is its image's layers applied in order, whichever program
//! has made them.

mod model;
mod random;

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use lab::api::Mount;
use lab::image::{Compression, EntryType, Image, Layer};
use lab::request::{self, app, idle, number, volume};
use lab::shell::write;
use lab::{Init, Node, in_node, sh};

use self::model::Item;
use self::random::Stack;

/// Mounts each image in an app, and calls `look` with the image's index and the path of its files.
fn through_an_app(node: &Node, images: &[String], mut look: impl FnMut(usize, &Path)) {
    let mut config = idle("viewer");
    for (index, name) in images.iter().enumerate() {
        config = config.mounting(Mount {
            image: request::image(name),
            readonly: true,
            ..volume("", &format!("/{index}"))
        });
    }

    let host_pod = node.run_host_network_pod();
    let pid = node.pid(&node.add(&host_pod, config));

    for index in 0..images.len() {
        look(index, Path::new(&format!("/proc/{pid}/root/{index}")));
    }
    node.remove_pod(&host_pod.id);
}

/// Adds all that is below `dir` to `found`. `dir` and the paths in `found` are relative to `root`.
fn read_tree(root: &Path, dir: &Path, found: &mut BTreeMap<PathBuf, Item>) {
    for entry in std::fs::read_dir(root.join(dir)).unwrap() {
        let entry = entry.unwrap();
        let path = dir.join(entry.file_name());
        let metadata = entry.metadata().unwrap();
        let mode = metadata.mode() & 0o7777;
        let owner = metadata.uid().into();

        let item = if metadata.is_dir() {
            read_tree(root, &path, found);
            Item::Directory { mode, owner }
        } else if metadata.is_symlink() {
            Item::Symlink(entry.path().read_link().unwrap())
        } else {
            let content = std::fs::read_to_string(entry.path()).unwrap();
            Item::File {
                content,
                mode,
                owner,
            }
        };
        found.insert(path, item);
    }
}

#[test]
fn random_stacks_equal_a_model_that_applies_them_in_order() {
    in_node(Init::Systemd, |node| {
        // The store goes on a tmpfs. On a shared disk, syncing each of the many layers would wait
        // for every other test's writes.
        node.kill_daemon();
        sh("mount -t tmpfs tmpfs /var/lib");
        node.start_daemon(&[]);
        node.pull(request::BUSYBOX);

        let batches = if lab::node::is_emulated() { 1 } else { 8 };
        for batch in 0..batches {
            let mut images = Vec::new();
            let mut stacks = Vec::new();
            for seed in batch * 50..batch * 50 + 50 {
                let stack = Stack::generate(seed);
                images.push(node.publish(&format!("lab/random:{seed}"), &stack.image));
                stacks.push((seed, stack));
            }

            through_an_app(node, &images, |index, root| {
                let (seed, stack) = &stacks[index];
                let mut found = BTreeMap::new();
                read_tree(root, Path::new(""), &mut found);
                assert_eq!(found, stack.model.tree(), "seed {seed}:\n{}", stack.history);
            });
        }
    });
}

/// Lists the files below `dir`, with all that an archive can record about them.
fn describe(dir: &Path) -> String {
    sh(&format!(
        "cd '{}'
         find . -mindepth 1 -printf '%p %y %m %U:%G %l %Ts\\n' | sort
         find . -type f -exec cksum {{}} + | sort
         find . -type f -links +1 | sort
         find . -type f -print0 | sort -z | xargs -0 getfattr -d -m '^(user|security.cap)' -e hex",
        dir.display()
    ))
}

/// A script that fills `/var/tree`. Every tar format can hold the files in `plain`, and only the
/// newer formats can hold those in `rich`.
const MAKE_TREE: &str = r"
    mkdir -p /var/tree/{plain,rich}

    cd /var/tree/plain
    echo text >file; ln file same; ln -s file link
    install -m 4755 -o 5 -g 6 file setuid; mkdir -m 1777 sticky
    : >empty; echo odd >$'new\nline \xff'

    cd ../rich
    mkfifo fifo; mknod null c 1 3
    long=$(printf %0200d 0); mkdir -p $long/$long; echo deep >$long/$long/$long
    ln -s $long/$long/$long far; ln $long/$long/$long hard
    install -o 3000000 /dev/null big-owner
    truncate --size 1G holes
    for at in $(seq 30); do echo $at | dd of=holes bs=1M seek=$at conv=notrunc status=none; done
    echo caps >caps; setcap cap_dac_override,cap_fowner=p caps
    setfattr -n user.lines -v 0x610a620a caps";

#[test]
fn every_format_of_gnu_tar_unpacks_as_tar_itself_does() {
    in_node(Init::Systemd, |node| {
        sh(MAKE_TREE);
        let formats = [
            "--format v7 plain",
            "--format ustar plain",
            "--format oldgnu --sparse .",
            "--format gnu --sparse --label volume --listed-incremental /var/snapshot .",
            "--format posix --xattrs --sparse-version 0.0 .",
            "--format posix --xattrs --sparse-version 0.1 .",
            "--format posix --xattrs --sparse-version 1.0 --pax-option comment=global .",
        ];

        // Each archive is extracted by tar into /var/INDEX, and also becomes an image.
        let mut images = Vec::new();
        for (index, flags) in formats.iter().enumerate() {
            sh(&format!(
                "tar -C /var/tree -cf /var/{index}.tar {flags}; mkdir /var/{index}
                 tar -C /var/{index} -xf /var/{index}.tar --xattrs --xattrs-include '*' \
                 --numeric-owner --delay-directory-restore"
            ));
            let archive = std::fs::read(format!("/var/{index}.tar")).unwrap();
            let image = Image::empty().archive(archive, Compression::Gzip);
            images.push(node.publish(&format!("lab/tar:{index}"), &image));
        }

        through_an_app(node, &images, |index, root| {
            assert_eq!(
                describe(root),
                describe(Path::new(&format!("/var/{index}"))),
                "{}",
                formats[index]
            );
        });
        assert!(
            images
                .iter()
                .all(|id| node.image(id).unwrap().size < 1 << 20),
            "a sparse file's holes take no space"
        );
    });
}

#[test]
fn an_image_from_buildah_has_the_files_that_buildah_sees() {
    in_node(Init::Systemd, |node| {
        let steps = [
            "mkdir -p /t/dir/sub /t/gone /t/real; cd /t; touch dir/sub/old gone/file to-dir; \
             echo one >file; ln -s real link",
            "cd /t; rm -r gone dir to-dir; mkdir -p dir/sub to-dir; \
             touch dir/sub/new link/through; chown 7:8 file",
            "cd /t; mv real moved; ln file same; chmod 700 dir; rm -r to-dir; ln -s /t/file to-dir",
        ];
        let runs: String = steps.iter().map(|step| format!("RUN {step}\n")).collect();
        write(
            "/var/build/Containerfile",
            format!("FROM {}/library/busybox\n{runs}", node.registry.host),
        );
        let buildahs_root = sh("export STORAGE_DRIVER=overlay BUILDAH_ISOLATION=chroot
            buildah build --quiet --layers --tls-verify=false --tag lab/built /var/build >/dev/null
            buildah push --quiet lab/built oci-archive:/var/built.tar:lab/built:latest
            buildah mount $(buildah from lab/built)");

        lab::cli::stdout_of("nacelle image import /var/built.tar");
        through_an_app(node, &["lab/built".into()], |_, root| {
            assert_eq!(
                describe(&root.join("t")),
                describe(&Path::new(&buildahs_root).join("t"))
            );
        });
    });
}

#[test]
fn an_archive_may_end_without_padding_and_a_link_may_claim_a_size() {
    in_node(Init::Systemd, |node| {
        let mut tar = Layer::default()
            .pax("size", b"512")
            .symlink("link", "file")
            .pax("size", b"4")
            .file("file", "text and more")
            .finish();

        // Cut off the archive's end marker, and all of the last block but the file's four bytes.
        tar.truncate(tar.len() - 1024 - 508);
        node.publish(
            "lab/terse:latest",
            &Image::busybox().archive(tar, Compression::Gzip),
        );
        assert_eq!(
            node.output_of(
                &node.run_host_network_pod(),
                app("app", "cat /link").of_image("lab/terse")
            ),
            "text"
        );
    });
}

#[test]
fn no_entry_reaches_outside_or_sets_an_attribute_of_overlayfs() {
    in_node(Init::Systemd, |node| {
        write("/var/outside/file", "untouched");
        let before = describe(Path::new("/var/outside"));

        // Each layer below lies on these links, and tries to get at /var/outside. Some are unpacked
        // inside the image and the others are refused, but none may change that directory.
        let links = Layer::default()
            .symlink("absolute", "/var/outside")
            .symlink("relative", &format!("{}var/outside", "../".repeat(20)));
        let writes_through_links = Layer::default()
            .file("absolute/file", "x")
            .file("relative/new", "x")
            .file("/var/outside/third", "x");
        let deletes_through_links = Layer::default()
            .file("absolute/.wh.file", "")
            .file("relative/.wh..wh..opq", "");
        let links_through_a_link = Layer::default().hard_link("stolen", "absolute/file");
        let links_above_the_root =
            Layer::default().hard_link("stolen", "../../../../../../var/outside/file");
        let replaces_its_entries = Layer::default()
            .owned_by(9)
            .dir("later", 0o777)
            .symlink("later", "/var/outside")
            .symlink("own", "/var/outside/file")
            .file("own", "x");
        let deletes_its_directory = Layer::default().file(".wh..", "");

        let cases = [
            (writes_through_links, true),
            (deletes_through_links, true),
            (links_through_a_link, false),
            (links_above_the_root, false),
            (replaces_its_entries, true),
            (deletes_its_directory, false),
        ];
        for (index, (layer, is_pulled)) in cases.into_iter().enumerate() {
            let image = Image::empty().layer(links.clone()).layer(layer);
            node.registry.push("lab/attack:latest", &image);
            assert_eq!(
                node.try_pull("lab/attack", None).is_ok(),
                is_pulled,
                "{index}"
            );
            assert_eq!(describe(Path::new("/var/outside")), before);
        }

        // If this attribute were set, it would hide busybox's files in /etc.
        let opaque = Layer::default()
            .pax("SCHILY.xattr.trusted.overlay.opaque", b"y")
            .dir("etc", 0o755);
        node.publish("lab/opaque:latest", &Image::busybox().layer(opaque));
        assert_eq!(
            node.output_of(
                &node.run_host_network_pod(),
                app("app", "ls /etc/group").of_image("lab/opaque")
            ),
            "/etc/group"
        );
    });
}

#[test]
fn accounts_are_those_that_the_images_own_programs_find() {
    in_node(Init::Systemd, |node| {
        let passwd = "# comment\n\nbroken\nweb:x:70:71::/srv:/bin/sh\n\
                      web:x:80:81::/other:/bin/sh\nlast:x:90:91::/:/bin/sh";
        let moved = Layer::default()
            .file("usr/share/accounts/passwd", passwd)
            .symlink("accounts", "/usr/share/accounts")
            .symlink("etc/passwd", "../../accounts/passwd")
            .file("etc/group", "logs:x:50:last,web\nwebs:x:51:webber\n");

        // The IDs that the app is given must equal those that `id` looks up by the user's name.
        let host_pod = node.run_host_network_pod();
        for user in ["web", "last", "70"] {
            node.publish(
                "lab/users:latest",
                &Image::busybox().layer(moved.clone()).with("User", user),
            );
            let ids = node.output_of(
                &host_pod,
                app("app", "id -u; id -G; id -u $(id -un); id -G $(id -un)").of_image("lab/users"),
            );
            let lines: Vec<_> = ids.lines().collect();
            assert!(lines[..2] == lines[2..], "{ids}");
            assert!(lines[1].ends_with(" 50"), "{ids}");
        }

        // A FIFO in place of /etc/passwd must not block the start.
        let fifo = Layer::default().entry(EntryType::Fifo, "etc/passwd", 0o644, "", &[]);
        node.publish("lab/users:latest", &Image::busybox().layer(fifo));
        let numbered = app("app", "stat -c %u /proc/self/")
            .of_image("lab/users")
            .with(|app| app.security().run_as_user = number(5));
        assert_eq!(node.output_of(&host_pod, numbered), "5");
    });
}

#[test]
fn an_image_cannot_open_a_device_or_move_the_kernels_filesystems() {
    in_node(Init::Systemd, |node| {
        let host_pod = node.run_host_network_pod();
        sh(
            "mkdir /var/nodes; cd /var/nodes; mknod -m 666 kmsg c 1 11; \
             tar -cf /var/nodes.tar kmsg",
        );
        node.publish(
            "lab/odd:latest",
            &Image::busybox().archive(std::fs::read("/var/nodes.tar").unwrap(), Compression::None),
        );
        assert_eq!(
            node.output_of(
                &host_pod,
                app("app", "test -c /kmsg && ! head -c 1 /kmsg 2>&1").of_image("lab/odd")
            ),
            "head: /kmsg: Operation not permitted"
        );

        // A volume cannot cover /dev through a link in the image, and cannot cover /proc.
        node.publish(
            "lab/odd:latest",
            &Image::busybox().layer(Layer::default().symlink("data", "/dev")),
        );
        for (destination, why) in [
            ("/data", "leads it to /dev"),
            ("/proc", "nothing but the host's /proc"),
        ] {
            let config = idle(&destination[2..])
                .of_image("lab/odd")
                .mounting(volume("/var/data", destination));
            let refusal = node.try_add(&host_pod, config).unwrap_err();
            assert!(refusal.message().contains(why), "{refusal}");
            assert!(sh("ls /var/data").is_empty(), "{refusal}");
        }

        // A link in the image cannot redirect /proc or /sys.
        for dir in ["proc", "sys"] {
            let image = Image::busybox().layer(Layer::default().symlink(dir, "tmp"));
            node.publish(
                "lab/odd:latest",
                &image.with("Volumes", serde_json::json!({"/proc": {}})),
            );
            let refusal = node
                .try_add(&host_pod, idle(dir).of_image("lab/odd"))
                .unwrap_err();
            assert!(
                refusal.message().contains(&format!(
                    "mount /{dir}: in the image, it must be a directory"
                )),
                "{refusal}"
            );
        }
    });
}
