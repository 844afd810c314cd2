//! An OCI archive of an image. Layers are kept unpacked, so it gets one new layer, and new digests.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use linux::inode::{self, Attributes};
use rustix::fs::{AtFlags, FileType, Stat, fstat, major, minor, readlinkat, statat};
use serde_json::{Value, json};
use tar::{Builder, EntryType, Header};

use super::NAME_ANNOTATIONS;
use crate::image::document::{INDEX_TYPES, MANIFEST_TYPES};
use crate::image::reference::Reference;
use crate::image::view::{Merged, Node};
use crate::image::{Digest, Image, Images, Layer};

/// An app's writable layer.
pub struct Changes {
    pub dir: PathBuf,
    /// The user and group that stand for root in it.
    pub first_ids: (u32, u32),
}

impl Images {
    /// `name` may be empty. It blocks.
    pub fn export(
        &self,
        image: &Image,
        changes: Option<Changes>,
        name: &str,
        path: &Path,
    ) -> Result<()> {
        let name = (!name.is_empty())
            .then(|| name.parse::<Reference>())
            .transpose()?;
        let export = || -> Result<()> {
            let (scratch, first_ids) = (
                self.layers.draft()?,
                changes.as_ref().map_or((0, 0), |it| it.first_ids),
            );
            let root = Merged::root(
                image
                    .layers
                    .iter()
                    .map(|layer| Layer::files(layer))
                    .chain(changes.map(|it| it.dir)),
            )?;
            let mut flattener = Flattener {
                tar: Builder::new(BufWriter::new(File::create_new(scratch.files())?)),
                linked: HashMap::new(),
                first_ids,
            };
            flattener.add_all(root)?;
            flattener.tar.into_inner()?.flush()?;
            let file = File::create_new(path)?;
            write_layout(&file, image, &scratch.files(), name)
                .and_then(|()| Ok(file.sync_all()?))
                .inspect_err(|_| drop(std::fs::remove_file(path)))
        };
        export().with_context(|| format!("export to {}", path.display()))
    }
}

fn write_layout(
    file: &File,
    image: &Image,
    layer_file: &Path,
    name: Option<Reference>,
) -> Result<()> {
    let mut tar = Builder::new(BufWriter::new(file));
    let mut add = |name: &str, size: u64, content: &mut dyn Read| {
        let mut header = Header::new_ustar();
        header.set_size(size);
        header.set_mode(0o644);
        tar.append_data(&mut header, name, content)
    };
    let mut add_blob = |media_type: &str, digest: Digest, size: u64, content: &mut dyn Read| {
        add(&format!("blobs/sha256/{}", digest.hex()), size, content)
            .map(|()| json!({"mediaType": media_type, "digest": digest, "size": size}))
    };
    let (digest, size) = (
        Digest::of_stream(File::open(layer_file)?)?,
        std::fs::metadata(layer_file)?.len(),
    );
    let layer = add_blob(
        "application/vnd.oci.image.layer.v1.tar",
        digest,
        size,
        &mut File::open(layer_file)?,
    )?;
    let mut add_json = |media_type: &str, value: Value| {
        let text = value.to_string();
        add_blob(
            media_type,
            Digest::of(text.as_bytes()),
            text.len() as u64,
            &mut text.as_bytes(),
        )
    };
    let mut config = image.raw_config()?;
    // Go would read these in any case, and merge them with the new ones.
    if let Some(keys) = config.as_object_mut() {
        keys.retain(|key, _| {
            !key.eq_ignore_ascii_case("rootfs") && !key.eq_ignore_ascii_case("history")
        });
    }
    (config["rootfs"], config["history"]) = (
        json!({"type": "layers", "diff_ids": [layer["digest"]]}),
        json!([{"created_by": "nacelle image export"}]),
    );
    let config = add_json("application/vnd.oci.image.config.v1+json", config)?;
    let mut manifest = add_json(
        MANIFEST_TYPES[0],
        json!({"schemaVersion": 2, "mediaType": MANIFEST_TYPES[0], "config": config, "layers": [layer]}),
    )?;
    manifest["annotations"] = name
        .iter()
        .flat_map(|name| NAME_ANNOTATIONS.map(|key| (key, name.to_string())))
        .collect();
    let index = json!({"schemaVersion": 2, "mediaType": INDEX_TYPES[0], "manifests": [manifest]});
    for (name, value) in [
        ("index.json", index),
        ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
    ] {
        add(
            name,
            value.to_string().len() as u64,
            &mut value.to_string().as_bytes(),
        )?;
    }
    Ok(tar.into_inner()?.flush()?)
}

struct Flattener<W: Write> {
    tar: Builder<W>,
    /// The first path of each file that has several.
    linked: HashMap<u64, PathBuf>,
    first_ids: (u32, u32),
}

impl<W: Write> Flattener<W> {
    fn add_all(&mut self, root: Merged) -> Result<()> {
        let mut pending = vec![(PathBuf::from("."), root.names()?.into_iter(), root)];
        while let Some((dir, names, merged)) = pending.last_mut() {
            let Some(name) = names.next() else {
                pending.pop();
                continue;
            };
            let path = dir.join(&name);
            let action = || format!("read {}", &path.to_string_lossy()[1..]);
            match merged.child(&name).with_context(action)? {
                Some(Node::Directory(child)) => {
                    child
                        .top()
                        .map(|top| self.add_open(top, &path, EntryType::Directory, io::empty()))
                        .transpose()
                        .with_context(action)?;
                    pending.push((path, child.names()?.into_iter(), child));
                }
                Some(Node::Leaf { parent, kind }) => self
                    .add_leaf(&parent, &name, kind, &path)
                    .with_context(action)?,
                None => {}
            }
        }
        Ok(())
    }

    fn add_leaf(
        &mut self,
        parent: &OwnedFd,
        name: &OsStr,
        kind: FileType,
        path: &Path,
    ) -> io::Result<()> {
        let stat = statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let first = (stat.st_nlink > 1).then(|| {
            self.linked
                .entry(stat.st_ino)
                .or_insert_with(|| path.into())
                .clone()
        });
        let (entry_type, target) = match (kind, first.filter(|first| first != path)) {
            (FileType::Socket | FileType::Unknown | FileType::Directory, _) => return Ok(()),
            (_, Some(first)) => (EntryType::Link, Some(first)),
            (FileType::RegularFile, _) => {
                let file = inode::open_file(parent, name)?;
                return self.add_open(&file.try_clone()?.into(), path, EntryType::Regular, file);
            }
            (FileType::Symlink, _) => (
                EntryType::Symlink,
                Some(OsStr::from_bytes(readlinkat(parent, name, Vec::new())?.as_bytes()).into()),
            ),
            (FileType::Fifo, _) => (EntryType::Fifo, None),
            (FileType::CharacterDevice, _) => (EntryType::Char, None),
            (FileType::BlockDevice, _) => (EntryType::Block, None),
        };
        let mut header = self.header(&stat, entry_type)?;
        match target {
            Some(target) => self.tar.append_link(&mut header, path, target),
            None => self.tar.append_data(&mut header, path, io::empty()),
        }
    }

    fn add_open(
        &mut self,
        fd: &OwnedFd,
        path: &Path,
        kind: EntryType,
        content: impl Read,
    ) -> io::Result<()> {
        let extended = Attributes::of(fd)?.extended;
        let records: Vec<_> = extended
            .iter()
            .map(|(name, value)| {
                (
                    format!("SCHILY.xattr.{}", String::from_utf8_lossy(name)),
                    value,
                )
            })
            .collect();
        self.tar.append_pax_extensions(
            records
                .iter()
                .map(|(key, value)| (key.as_str(), value.as_slice())),
        )?;
        let mut header = self.header(&fstat(fd)?, kind)?;
        self.tar.append_data(&mut header, path, content)
    }

    fn header(&self, stat: &Stat, kind: EntryType) -> io::Result<Header> {
        // The image's own files have their IDs as they are, and those are lower.
        let inside = |id: u32, first: u32| u64::from(id.checked_sub(first).unwrap_or(id));
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(stat.st_mode & 0o7777);
        header.set_uid(inside(stat.st_uid, self.first_ids.0));
        header.set_gid(inside(stat.st_gid, self.first_ids.1));
        header.set_mtime(stat.st_mtime.try_into().unwrap_or(0));
        header.set_size(if kind.is_file() {
            stat.st_size.try_into().unwrap_or(0)
        } else {
            0
        });
        header
            .set_device_major(major(stat.st_rdev))
            .and_then(|()| header.set_device_minor(minor(stat.st_rdev)))
            .map(|()| header)
    }
}
