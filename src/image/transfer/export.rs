//! Exports an image as an OCI archive.
//!
//! The store keeps layers only unpacked, so the archive gets a single new layer, and new digests.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tar::{Builder, Header};

use super::NAME_ANNOTATIONS;
use super::flatten::flatten;
use crate::image::document::{INDEX_TYPES, MANIFEST_TYPES};
use crate::image::layers::StagingDir;
use crate::image::reference::Reference;
use crate::image::view::Merged;
use crate::image::{Digest, Image, Images};

const LAYER_TYPE: &str = "application/vnd.oci.image.layer.v1.tar";
const CONFIG_TYPE: &str = "application/vnd.oci.image.config.v1+json";

/// An app's writable layer.
pub struct Changes {
    pub dir: PathBuf,
    /// The user and group that stand for root in it.
    pub first_ids: (u32, u32),
}

/// An image's files as one layer in the store, ready to be written out.
pub struct Export<'a> {
    image: &'a Image,
    name: Option<Reference>,
    scratch: StagingDir,
}

impl Images {
    /// Reads the files of `image`, with any `changes` on top. If `name` is empty, the archive will
    /// not name the image. It blocks.
    pub fn prepare_export<'a>(
        &self,
        image: &'a Image,
        changes: Option<Changes>,
        name: &str,
    ) -> Result<Export<'a>> {
        let name = match name {
            "" => None,
            name => Some(name.parse::<Reference>()?),
        };
        let scratch = self
            .flatten_to_file(image, changes)
            .with_context(|| format!("export the image {}", image.id))?;
        Ok(Export {
            image,
            name,
            scratch,
        })
    }

    fn flatten_to_file(&self, image: &Image, changes: Option<Changes>) -> Result<StagingDir> {
        let scratch = self.layers.create_staging_dir()?;
        let layer_file = scratch.files();

        let mut dirs = image.layer_dirs();
        let mut first_ids = (0, 0);
        if let Some(changes) = changes {
            dirs.push(changes.dir);
            first_ids = changes.first_ids;
        }
        let root = Merged::root(dirs.into_iter())?;
        flatten(root, first_ids, File::create_new(&layer_file)?)?;
        Ok(scratch)
    }
}

impl Export<'_> {
    /// Writes the archive to the new file `path`, or to the pipe that is there. It blocks for as long
    /// as that filesystem or reader likes.
    pub fn write_to(self, path: &Path) -> Result<()> {
        let action = || format!("export to {}", path.display());
        if path
            .symlink_metadata()
            .is_ok_and(|found| found.file_type().is_fifo())
        {
            let pipe = File::options()
                .write(true)
                .open(path)
                .with_context(action)?;
            return write_layout(&pipe, self.image, &self.scratch.files(), self.name)
                .with_context(action);
        }

        let file = File::create_new(path).with_context(action)?;
        let written = write_layout(&file, self.image, &self.scratch.files(), self.name)
            .and_then(|()| Ok(file.sync_all()?));
        if written.is_err() {
            let _ = fs::remove_file(path);
        }
        written.with_context(action)
    }
}

/// Writes an OCI layout, as a tar archive, whose only layer is `layer_file`.
fn write_layout(
    file: &File,
    image: &Image,
    layer_file: &Path,
    name: Option<Reference>,
) -> Result<()> {
    let mut layout = Layout(Builder::new(BufWriter::new(file)));

    let digest = Digest::of_stream(File::open(layer_file)?)?;
    let size = fs::metadata(layer_file)?.len();
    let layer = layout.add_blob(LAYER_TYPE, digest, size, File::open(layer_file)?)?;

    let config = config_with_one_layer(image, &layer["digest"])?;
    let config = layout.add_json_blob(CONFIG_TYPE, &config)?;

    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": MANIFEST_TYPES[0],
        "config": config,
        "layers": [layer],
    });
    let mut manifest = layout.add_json_blob(MANIFEST_TYPES[0], &manifest)?;
    manifest["annotations"] = json!({});
    if let Some(name) = name {
        for key in NAME_ANNOTATIONS {
            manifest["annotations"][key] = name.to_string().into();
        }
    }

    let index = json!({"schemaVersion": 2, "mediaType": INDEX_TYPES[0], "manifests": [manifest]});
    layout.add_json_file("index.json", &index)?;
    layout.add_json_file("oci-layout", &json!({"imageLayoutVersion": "1.0.0"}))?;
    Ok(layout.0.into_inner()?.flush()?)
}

/// Returns the image's configuration, with its layers and history replaced.
fn config_with_one_layer(image: &Image, diff_id: &Value) -> Result<Value> {
    let mut config = image.raw_config()?;
    // Remove the old keys however they are capitalised, or Go would merge them with the new ones.
    if let Some(keys) = config.as_object_mut() {
        keys.retain(|key, _| {
            !key.eq_ignore_ascii_case("rootfs") && !key.eq_ignore_ascii_case("history")
        });
    }
    config["rootfs"] = json!({"type": "layers", "diff_ids": [diff_id]});
    config["history"] = json!([{"created_by": "nacelle image export"}]);
    Ok(config)
}

/// An OCI layout that is being written as a tar archive.
struct Layout<W: Write>(Builder<W>);

impl<W: Write> Layout<W> {
    fn add_file(&mut self, name: &str, size: u64, content: impl Read) -> io::Result<()> {
        let mut header = Header::new_ustar();
        header.set_size(size);
        header.set_mode(0o644);
        self.0.append_data(&mut header, name, content)
    }

    fn add_json_file(&mut self, name: &str, value: &Value) -> io::Result<()> {
        let text = value.to_string();
        self.add_file(name, text.len() as u64, text.as_bytes())
    }

    /// Adds a blob, and returns its descriptor.
    fn add_blob(
        &mut self,
        media_type: &str,
        digest: Digest,
        size: u64,
        content: impl Read,
    ) -> io::Result<Value> {
        self.add_file(&format!("blobs/sha256/{}", digest.hex()), size, content)?;
        Ok(json!({"mediaType": media_type, "digest": digest, "size": size}))
    }

    /// Adds a document as a blob, and returns its descriptor.
    fn add_json_blob(&mut self, media_type: &str, value: &Value) -> io::Result<Value> {
        let bytes = value.to_string().into_bytes();
        let size = bytes.len() as u64;
        self.add_blob(media_type, Digest::of(&bytes), size, bytes.as_slice())
    }
}
