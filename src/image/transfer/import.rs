//! Imports OCI layouts and `docker save` archives.
//!
//! Digests are verified and kept, so a pod can name an imported image by its original digest.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use bytes::Bytes;
use futures_util::{Stream, stream};
use protocol::bail_with_code;
use protocol::error::{Code, ContextWithCode};
use serde::Deserialize;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::NAME_ANNOTATIONS;
use super::source::Source;
use crate::image::document::{self, Config, Descriptor, Document, IndexEntry, Manifest};
use crate::image::layers::{Origin, StagingDir};
use crate::image::reference::{Reference, Version};
use crate::image::stack::{Place, Stack};
use crate::image::unpack::Expected;
use crate::image::unpacker::Unpacking;
use crate::image::{Digest, Image, Images};
use crate::support::go;

const CHUNK_SIZE: usize = 128 << 10;

/// One image of the file.
struct SavedImage {
    names: Vec<String>,
    /// The digest of its manifest or index. An old `docker save` has none.
    digest: Option<Digest>,
    config_json: Vec<u8>,
    /// The name of each layer's file, with its digest if that is known.
    layers: Vec<(String, Option<Digest>)>,
}

impl Images {
    /// Imports each image in a file or directory, and returns their IDs. `name` replaces the names
    /// that the file gives. It blocks.
    pub fn import(&self, path: &Path, name: Option<&str>) -> Result<Vec<Digest>> {
        let imported = self
            .import_all(path, name)
            .context_with_code(Code::InvalidArgument, || {
                format!("import {}", path.display())
            });
        self.collect_garbage()?;
        imported
    }

    fn import_all(&self, path: &Path, name: Option<&str>) -> Result<Vec<Digest>> {
        let scratch = self.layers.create_staging_dir()?;
        let source = Source::open(path, &scratch.files())?;
        let images = match (source.file("index.json"), source.file("manifest.json")) {
            (Ok(_), _) => read_layout(&source)?,
            (_, Ok(_)) => read_docker_save(&source)?,
            _ => bail_with_code!(
                InvalidArgument,
                "it has neither index.json nor manifest.json"
            ),
        };
        if name.is_some() && images.len() > 1 {
            bail_with_code!(
                InvalidArgument,
                "it has {} images, and one name cannot be for them all",
                images.len()
            );
        }

        let mut ids = Vec::new();
        for mut image in images {
            if let Some(name) = name {
                image.names = vec![name.into()];
            }
            ids.push(self.import_one(&source, &image)?);
        }
        Ok(ids)
    }

    fn import_one(&self, source: &Source, saved: &SavedImage) -> Result<Digest> {
        let references = saved.references()?;
        let config = Config::parse(&saved.config_json)?;
        config.expect_layers(saved.layers.len())?;

        let stack = Stack::default();
        let mut layers = Vec::new();
        // These stay until the end, since a higher layer may read them.
        let mut staging_dirs = Vec::new();
        for (index, chain_id) in config.chain_ids().into_iter().enumerate() {
            let place = stack.place(index);
            if let Some(layer) = self.layers.get_for_place(index, &chain_id) {
                Handle::current().block_on(place.fill(layer.files()))?;
                layers.push(layer);
                continue;
            }

            let (file, digest) = &saved.layers[index];
            let expected = Expected {
                blob_digest: digest.clone(),
                diff_id: config.rootfs.diff_ids[index].clone(),
                stacking: self.stacking,
            };
            let staging = self.layers.stage_layer()?;
            self.unpack_file(source, file, expected, &staging, place)
                .with_context(|| format!("layer {file}"))?;
            layers.push(self.layers.publish(&staging, chain_id, Origin::default())?);
            staging_dirs.push(staging);
        }

        for reference in &references {
            let config = Config::parse(&saved.config_json)?;
            let image = Image::new(saved.config_json.clone(), config, layers.clone());
            self.add(image, reference, saved.digest.clone(), None)?;
        }
        Ok(Digest::of(&saved.config_json))
    }

    /// Unpacks the layer in `file`, and puts it in its place.
    fn unpack_file(
        &self,
        source: &Source,
        file: &str,
        expected: Expected,
        staging: &StagingDir,
        place: Place<'_>,
    ) -> Result<()> {
        let blob = source.file(file)?;
        let unpacking = Unpacking {
            expected,
            size: blob.limit(),
            target: &staging.files(),
            place,
            launcher: &self.launcher,
            cancel: &CancellationToken::new(),
        };
        Handle::current().block_on(async {
            unpacking.run(chunks_of(blob)).await?;
            place.fill(staging.files()).await
        })
    }
}

/// Returns a file's content as a stream. Polling it blocks.
fn chunks_of(file: impl Read) -> impl Stream<Item = Result<Bytes>> {
    stream::try_unfold(file, |mut file| async {
        let mut chunk = Vec::with_capacity(CHUNK_SIZE);
        file.by_ref()
            .take(CHUNK_SIZE as u64)
            .read_to_end(&mut chunk)?;
        if chunk.is_empty() {
            return Ok(None);
        }
        Ok(Some((chunk.into(), file)))
    })
}

impl SavedImage {
    /// Parses the image's names. There must be at least one, and none may claim another digest.
    fn references(&self) -> Result<Vec<Reference>> {
        let references = self
            .names
            .iter()
            .map(|name| name.parse())
            .collect::<Result<Vec<Reference>>>()?;
        if references.is_empty() {
            bail_with_code!(InvalidArgument, "it does not name its image; give a name");
        }
        for reference in &references {
            if let Version::Digest(named) = &reference.version
                && Some(named) != self.digest.as_ref()
            {
                bail_with_code!(
                    InvalidArgument,
                    "its image does not have the digest of {reference}"
                );
            }
        }
        Ok(references)
    }
}

fn read_layout(source: &Source) -> Result<Vec<SavedImage>> {
    #[derive(Deserialize)]
    struct Index {
        manifests: Vec<IndexEntry>,
    }

    let index: Index = go::json("index.json", &source.document("index.json")?)?;
    index
        .manifests
        .iter()
        .map(|entry| read_layout_entry(source, entry))
        .collect()
}

fn read_layout_entry(source: &Source, entry: &IndexEntry) -> Result<SavedImage> {
    let descriptor = entry.descriptor()?;
    // The second annotation is often a bare tag, which names nothing.
    let name = NAME_ANNOTATIONS
        .iter()
        .find_map(|key| entry.annotations.get(*key))
        .filter(|name| name.contains(['/', ':']));

    let manifest = find_manifest(source, descriptor.clone())?;
    let config_json = read_blob(source, &manifest.config)?;
    let (_, blobs) = manifest.with_config(&config_json)?;
    let layers = blobs
        .into_iter()
        .map(|blob| (blob_path(&blob.digest), Some(blob.digest)))
        .collect();
    Ok(SavedImage {
        names: Vec::from_iter(name.cloned()),
        digest: Some(descriptor.digest),
        config_json,
        layers,
    })
}

/// Returns this machine's manifest, following any indexes that `descriptor` points to.
fn find_manifest(source: &Source, mut descriptor: Descriptor) -> Result<Manifest> {
    for _ in 0..=document::MAX_INDEX_DEPTH {
        match Document::parse(&read_blob(source, &descriptor)?, &descriptor.media_type)? {
            Document::Index(entries) => descriptor = document::choose(entries, None)?,
            Document::Manifest(manifest) => return Ok(manifest),
        }
    }
    bail_with_code!(
        InvalidArgument,
        "its indexes are nested more than {} deep",
        document::MAX_INDEX_DEPTH
    )
}

/// Reads a small blob, and verifies its digest.
fn read_blob(source: &Source, descriptor: &Descriptor) -> Result<Vec<u8>> {
    let bytes = source.document(&blob_path(&descriptor.digest))?;
    descriptor.digest.verify(&bytes)?;
    Ok(bytes)
}

fn blob_path(digest: &Digest) -> String {
    format!("blobs/{}", digest.to_string().replace(':', "/"))
}

fn read_docker_save(source: &Source) -> Result<Vec<SavedImage>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Saved {
        config: String,
        repo_tags: Vec<String>,
        layers: Vec<String>,
    }

    let manifest: Vec<Saved> = go::json("manifest.json", &source.document("manifest.json")?)?;
    let mut images = Vec::new();
    for saved in manifest {
        images.push(SavedImage {
            names: saved.repo_tags,
            digest: None,
            config_json: source.document(&saved.config)?,
            layers: saved.layers.into_iter().map(|file| (file, None)).collect(),
        });
    }
    Ok(images)
}
