//! A root filesystem is its layers applied in order, whoever made them.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use fastrand::Rng;
use lab::api::Mount;
use lab::image::{Compression, EntryType, Image, Layer};
use lab::request::{self, app, idle, number, volume};
use lab::shell::write;
use lab::{Init, Node, in_node, sh};

/// Runs `look` on the files of each image, as an app would see them.
fn through_an_app(node: &Node, images: &[String], mut look: impl FnMut(usize, &Path)) {
    let mount = |(place, name): (usize, &String)| Mount {
        image: request::image(name),
        readonly: true,
        ..volume("", &format!("/{place}"))
    };
    let quick = node.quick_pod();
    let pid = node.pid(
        &node.add(
            &quick,
            images
                .iter()
                .enumerate()
                .map(mount)
                .fold(idle("viewer"), |app, it| app.mounting(it)),
        ),
    );
    (0..images.len())
        .for_each(|place| look(place, Path::new(&format!("/proc/{pid}/root/{place}"))));
    node.remove_pod(&quick.id);
}

#[derive(Clone, Debug, PartialEq)]
enum Item {
    Directory {
        mode: u32,
        owner: u64,
    },
    File {
        content: String,
        mode: u32,
        owner: u64,
    },
    Symlink(PathBuf),
}

/// One tree, changed an entry at a time. Each item has the number of the last layer that had it, since a whiteout
/// spares what its own layer has.
#[derive(Default)]
struct Model(BTreeMap<PathBuf, (Item, usize)>);

impl Model {
    /// `None` if it leads through a file, or in circles.
    fn resolve(&self, from: PathBuf, path: &Path, links: &mut u32) -> Option<PathBuf> {
        path.components()
            .try_fold(from, |at, step| match (step, self.0.get(&at.join(step))) {
                (Component::RootDir, _) => Some(PathBuf::new()),
                (Component::ParentDir, _) => Some(at.parent().unwrap_or(&at).into()),
                (Component::CurDir, _) => Some(at),
                (_, Some((Item::File { .. }, _))) => None,
                (_, Some((Item::Symlink(target), _))) => {
                    *links = links.checked_sub(1)?;
                    self.resolve(at, target, links)
                }
                _ => Some(at.join(step)),
            })
    }

    fn place_of(&self, path: &str) -> Option<PathBuf> {
        let path = Path::new(path);
        Some(
            self.resolve(PathBuf::new(), path.parent()?, &mut 20)?
                .join(path.file_name()?),
        )
    }

    fn make_parents(&mut self, place: &Path, layer: usize) {
        for dir in place
            .ancestors()
            .skip(1)
            .filter(|dir| *dir != Path::new(""))
        {
            self.0
                .entry(dir.into())
                .or_insert((
                    Item::Directory {
                        mode: 0o755,
                        owner: 0,
                    },
                    layer,
                ))
                .1 = layer;
        }
    }

    fn put(&mut self, place: PathBuf, item: Item, layer: usize) {
        self.make_parents(&place, layer);
        if !matches!(item, Item::Directory { .. }) {
            self.0.retain(|path, _| !path.starts_with(&place));
        }
        self.0.insert(place, (item, layer));
    }

    fn white_out(&mut self, marker: &Path, victim: &Path, layer: usize) {
        self.make_parents(marker, layer);
        self.0
            .retain(|path, (_, its_layer)| *its_layer == layer || !path.starts_with(victim));
    }

    /// Adds a random entry to both, unless no program could extract it.
    fn add_random(
        &mut self,
        tar: &mut Layer,
        layer: usize,
        random: &mut Rng,
        story: &mut String,
    ) -> Option<()> {
        let (mut mode, mut owner) = (random.choice([0o755, 0o700, 0o2750])?, random.u64(..3));
        let mut names = |choices: &[&str]| {
            (0..random.usize(1..4))
                .map(|_| *random.choice(choices).unwrap())
                .collect::<Vec<_>>()
                .join("/")
        };
        let (mut name, other, target) = (
            names(&["a", "b", "c"]),
            names(&["a", "b", "c"]),
            names(&["a", "b", "c", "..", "/a", "."]),
        );
        let (place, content) = (self.place_of(&name)?, story.len().to_string());
        let (kind, link, data) = match random.usize(..12) {
            0..=2 => (EntryType::Directory, "", Item::Directory { mode, owner }),
            3..=5 => (
                EntryType::Regular,
                "",
                Item::File {
                    content: content.clone(),
                    mode,
                    owner,
                },
            ),
            6..=7 => (
                EntryType::Symlink,
                target.as_str(),
                Item::Symlink(target.clone().into()),
            ),
            8 => {
                let source = self
                    .place_of(&other)
                    .filter(|source| !source.starts_with(&place))?;
                let item = self
                    .0
                    .get(&source)
                    .filter(|(item, _)| !matches!(item, Item::Directory { .. }))?
                    .0
                    .clone();
                if let Item::File {
                    mode: its_mode,
                    owner: its_owner,
                    ..
                } = item
                {
                    (mode, owner) = (its_mode, its_owner);
                }
                (EntryType::Link, other.as_str(), item)
            }
            choice => {
                let last = name.split_off(name.len() - 1);
                name += &if choice == 9 {
                    ".wh..wh..opq".into()
                } else {
                    format!(".wh.{last}")
                };
                self.white_out(
                    &place,
                    if choice == 9 { place.parent()? } else { &place },
                    layer,
                );
                *tar = std::mem::take(tar).file(&name, "");
                *story += &format!("{layer}: {name}\n");
                return Some(());
            }
        };
        *story += &format!("{layer}: {name} {kind:?} {link} {mode:o} {owner}\n");
        *tar = std::mem::take(tar).owned_by(owner).entry(
            kind,
            &name,
            mode,
            link,
            if kind.is_file() {
                content.as_bytes()
            } else {
                &[]
            },
        );
        self.put(place, data, layer);
        Some(())
    }
}

fn read_tree(root: &Path, dir: &Path, found: &mut BTreeMap<PathBuf, Item>) {
    for entry in std::fs::read_dir(root.join(dir))
        .unwrap()
        .map(Result::unwrap)
    {
        let (path, about) = (dir.join(entry.file_name()), entry.metadata().unwrap());
        let (mode, owner) = (about.mode() & 0o7777, about.uid().into());
        let item = if about.is_dir() {
            read_tree(root, &path, found);
            Item::Directory { mode, owner }
        } else {
            let file = |_| Item::File {
                content: std::fs::read_to_string(entry.path()).unwrap(),
                mode,
                owner,
            };
            entry.path().read_link().map_or_else(file, Item::Symlink)
        };
        found.insert(path, item);
    }
}

#[test]
fn random_stacks_equal_a_model_that_applies_them_in_order() {
    in_node(Init::Systemd, |node| {
        // Thousands of layers are synced, which on a shared disk would wait for every other test's writes.
        node.kill_daemon();
        sh("mount -t tmpfs tmpfs /var/lib");
        node.start_daemon(&[]);
        node.pull(request::BUSYBOX);
        let stack = |seed: u64| {
            let (mut random, mut model, mut story, mut image) = (
                Rng::with_seed(seed),
                Model::default(),
                String::new(),
                Image::empty(),
            );
            for layer in 0..random.usize(1..5) {
                let mut tar = Layer::default();
                for _ in 0..random.usize(..14) {
                    model.add_random(&mut tar, layer, &mut random, &mut story);
                }
                image = image.layer(tar);
            }
            (
                node.publish(&format!("lab/random:{seed}"), &image),
                (seed, model, story),
            )
        };
        for batch in 0..if lab::node::is_emulated() { 1 } else { 8 } {
            let (images, cases): (Vec<_>, Vec<_>) =
                (batch * 50..batch * 50 + 50).map(stack).unzip();
            through_an_app(node, &images, |place, root| {
                let ((seed, model, story), mut found) = (&cases[place], BTreeMap::new());
                read_tree(root, Path::new(""), &mut found);
                let expected: BTreeMap<_, _> = model
                    .0
                    .iter()
                    .map(|(path, (item, _))| (path.clone(), item.clone()))
                    .collect();
                assert_eq!(found, expected, "seed {seed}:\n{story}");
            });
        }
    });
}

/// All that an archive can say of the files below a directory.
fn describe(dir: &Path) -> String {
    sh(&format!(
        "cd '{}'; find . -mindepth 1 -printf '%p %y %m %U:%G %l %Ts\\n' | sort; find . -type f -exec cksum {{}} + | sort
         find . -type f -links +1 | sort; find . -type f -print0 | sort -z | xargs -0 getfattr -d -m '^(user|security.cap)' -e hex",
        dir.display()
    ))
}

#[test]
fn every_format_of_gnu_tar_unpacks_as_tar_itself_does() {
    in_node(Init::Systemd, |node| {
        sh("mkdir -p /var/tree/{plain,rich}; cd /var/tree/plain; echo text >file; ln file same; ln -s file link
            install -m 4755 -o 5 -g 6 file setuid; mkdir -m 1777 sticky; : >empty; echo odd >$'new\\nline \\xff'
            cd ../rich; mkfifo fifo; mknod null c 1 3; long=$(printf %0200d 0); mkdir -p $long/$long; echo deep >$long/$long/$long
            ln -s $long/$long/$long far; ln $long/$long/$long hard; install -o 3000000 /dev/null big-owner
            truncate --size 1G holes; for at in $(seq 30); do echo $at | dd of=holes bs=1M seek=$at conv=notrunc status=none; done
            echo caps >caps; setcap cap_dac_override,cap_fowner=p caps; setfattr -n user.lines -v 0x610a620a caps");
        let formats = [
            "--format v7 plain",
            "--format ustar plain",
            "--format oldgnu --sparse .",
            "--format gnu --sparse --label volume --listed-incremental /var/snapshot .",
            "--format posix --xattrs --sparse-version 0.0 .",
            "--format posix --xattrs --sparse-version 0.1 .",
            "--format posix --xattrs --sparse-version 1.0 --pax-option comment=global .",
        ];
        let pack = |(place, flags): (usize, &&str)| {
            sh(&format!(
                "tar -C /var/tree -cf /var/{place}.tar {flags}; mkdir /var/{place}
                 tar -C /var/{place} -xf /var/{place}.tar --xattrs --xattrs-include '*' --numeric-owner --delay-directory-restore"
            ));
            let archive = std::fs::read(format!("/var/{place}.tar")).unwrap();
            node.publish(
                &format!("lab/tar:{place}"),
                &Image::empty().archive(archive, Compression::Gzip),
            )
        };
        let images: Vec<_> = formats.iter().enumerate().map(pack).collect();
        through_an_app(node, &images, |place, root| {
            assert_eq!(
                describe(root),
                describe(Path::new(&format!("/var/{place}"))),
                "{}",
                formats[place]
            );
        });
        assert!(
            images
                .iter()
                .all(|id| node.image(id).unwrap().size < 1 << 20),
            "holes stay holes"
        );
    });
}

#[test]
fn an_image_from_buildah_has_the_files_that_buildah_sees() {
    in_node(Init::Systemd, |node| {
        let steps = [
            "mkdir -p /t/dir/sub /t/gone /t/real; cd /t; touch dir/sub/old gone/file to-dir; echo one >file; ln -s real link",
            "cd /t; rm -r gone dir to-dir; mkdir -p dir/sub to-dir; touch dir/sub/new link/through; chown 7:8 file",
            "cd /t; mv real moved; ln file same; chmod 700 dir; rm -r to-dir; ln -s /t/file to-dir",
        ];
        let runs: String = steps.iter().map(|step| format!("RUN {step}\n")).collect();
        write(
            "/var/build/Containerfile",
            format!("FROM {}/library/busybox\n{runs}", node.registry.host),
        );
        let theirs = sh("export STORAGE_DRIVER=overlay BUILDAH_ISOLATION=chroot
            buildah build --quiet --layers --tls-verify=false --tag lab/built /var/build >/dev/null
            buildah push --quiet lab/built oci-archive:/var/built.tar:lab/built:latest; buildah mount $(buildah from lab/built)");
        lab::cli::said("nacelle image import /var/built.tar");
        through_an_app(node, &["lab/built".into()], |_, root| {
            assert_eq!(
                describe(&root.join("t")),
                describe(&Path::new(&theirs).join("t"))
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
        tar.truncate(tar.len() - 1024 - 508);
        node.publish(
            "lab/terse:latest",
            &Image::busybox().archive(tar, Compression::Gzip),
        );
        assert_eq!(
            node.output_of(
                &node.quick_pod(),
                app("app", "cat /link").of_image("lab/terse")
            ),
            "text"
        );
    });
}

#[test]
fn no_entry_reaches_outside_or_gives_orders_to_overlayfs() {
    in_node(Init::Systemd, |node| {
        write("/var/outside/file", "untouched");
        let before = describe(Path::new("/var/outside"));
        let links = Layer::default()
            .symlink("absolute", "/var/outside")
            .symlink("relative", &format!("{}var/outside", "../".repeat(20)));
        let attacks = [
            Layer::default()
                .file("absolute/file", "x")
                .file("relative/new", "x")
                .file("/var/outside/third", "x"),
            Layer::default()
                .file("absolute/.wh.file", "")
                .file("relative/.wh..wh..opq", ""),
            Layer::default().hard_link("stolen", "absolute/file"),
            Layer::default().hard_link("stolen", "../../../../../../var/outside/file"),
            Layer::default()
                .owned_by(9)
                .dir("later", 0o777)
                .symlink("later", "/var/outside")
                .symlink("own", "/var/outside/file")
                .file("own", "x"),
            Layer::default().file(".wh..", ""),
        ];
        for (place, attack) in attacks.into_iter().enumerate() {
            node.registry.push(
                "lab/attack:latest",
                &Image::empty().layer(links.clone()).layer(attack),
            );
            assert_eq!(
                node.try_pull("lab/attack", None).is_ok(),
                [0, 1, 4].contains(&place),
                "{place}"
            );
            assert_eq!(describe(Path::new("/var/outside")), before);
        }

        let orders = Layer::default()
            .pax("SCHILY.xattr.trusted.overlay.opaque", b"y")
            .dir("etc", 0o755);
        node.publish("lab/orders:latest", &Image::busybox().layer(orders));
        assert_eq!(
            node.output_of(
                &node.quick_pod(),
                app("app", "ls /etc/group").of_image("lab/orders")
            ),
            "/etc/group"
        );
    });
}

#[test]
fn accounts_are_those_that_the_images_own_programs_find() {
    in_node(Init::Systemd, |node| {
        let passwd = "# comment\n\nbroken\nweb:x:70:71::/srv:/bin/sh\nweb:x:80:81::/other:/bin/sh\nlast:x:90:91::/:/bin/sh";
        let moved = Layer::default()
            .file("usr/share/accounts/passwd", passwd)
            .symlink("accounts", "/usr/share/accounts")
            .symlink("etc/passwd", "../../accounts/passwd")
            .file("etc/group", "logs:x:50:last,web\nwebs:x:51:webber\n");
        let quick = node.quick_pod();
        for user in ["web", "last", "70"] {
            node.publish(
                "lab/users:latest",
                &Image::busybox().layer(moved.clone()).with("User", user),
            );
            let ids = node.output_of(
                &quick,
                app("app", "id -u; id -G; id -u $(id -un); id -G $(id -un)").of_image("lab/users"),
            );
            let lines: Vec<_> = ids.lines().collect();
            assert!(
                lines[..2] == lines[2..] && lines[1].ends_with(" 50"),
                "{ids}"
            );
        }

        let fifo = Layer::default().entry(EntryType::Fifo, "etc/passwd", 0o644, "", &[]);
        node.publish("lab/users:latest", &Image::busybox().layer(fifo));
        let numbered = app("app", "stat -c %u /proc/self/")
            .of_image("lab/users")
            .with(|app| app.security().run_as_user = number(5));
        assert_eq!(node.output_of(&quick, numbered), "5");
    });
}

#[test]
fn an_image_cannot_open_a_device_or_move_the_kernels_filesystems() {
    in_node(Init::Systemd, |node| {
        let quick = node.quick_pod();
        sh(
            "mkdir /var/nodes; cd /var/nodes; mknod -m 666 kmsg c 1 11; tar -cf /var/nodes.tar kmsg",
        );
        node.publish(
            "lab/odd:latest",
            &Image::busybox().archive(std::fs::read("/var/nodes.tar").unwrap(), Compression::None),
        );
        assert_eq!(
            node.output_of(
                &quick,
                app("app", "test -c /kmsg && ! head -c 1 /kmsg 2>&1").of_image("lab/odd")
            ),
            "head: /kmsg: Operation not permitted"
        );
        node.publish(
            "lab/odd:latest",
            &Image::busybox().layer(Layer::default().symlink("data", "/dev")),
        );
        for (destination, why) in [
            ("/data", "leads it to /dev"),
            ("/proc", "nothing but the host's /proc"),
        ] {
            let refusal = node
                .try_add(
                    &quick,
                    idle(&destination[2..])
                        .of_image("lab/odd")
                        .mounting(volume("/var/data", destination)),
                )
                .unwrap_err();
            assert!(
                refusal.message().contains(why) && sh("ls /var/data").is_empty(),
                "{refusal}"
            );
        }
        for dir in ["proc", "sys"] {
            let image = Image::busybox().layer(Layer::default().symlink(dir, "tmp"));
            node.publish(
                "lab/odd:latest",
                &image.with("Volumes", serde_json::json!({"/proc": {}})),
            );
            let refusal = node
                .try_add(&quick, idle(dir).of_image("lab/odd"))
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
