//! OCI layouts and `docker save` archives. Digests are verified and kept, so a pod can name the image by its own.

use std::path::Path;

use anyhow::{Context, Result};
use protocol::bail_with_code;
use protocol::error::{Code, ContextWithCode};
use serde::Deserialize;

use super::NAME_ANNOTATIONS;
use super::source::Source;
use crate::image::document::{self, Config, Descriptor, Document, IndexEntry};
use crate::image::reference::{Reference, Version};
use crate::image::unpack::unpack;
use crate::image::{Digest, Image, Images, Layer};
use crate::support::go;

/// One image of the file.
struct Entry {
    names: Vec<String>,
    /// Of its manifest or index. An old `docker save` has none.
    digest: Option<Digest>,
    config: Vec<u8>,
    /// Their files, with their digests where those are known.
    layers: Vec<(String, Option<Digest>)>,
}

impl Images {
    /// Returns the IDs. `name` takes the place of those in the file. It blocks.
    pub fn import(&self, path: &Path, name: Option<&str>) -> Result<Vec<Digest>> {
        let import = || {
            let scratch = self.layers.draft()?;
            let source = Source::open(path, &scratch.files())?;
            let entries = match (source.file("index.json"), source.file("manifest.json")) {
                (Ok(_), _) => read_layout(&source)?,
                (_, Ok(_)) => read_docker_save(&source)?,
                _ => bail_with_code!(
                    InvalidArgument,
                    "it has neither index.json nor manifest.json"
                ),
            };
            if name.is_some() && entries.len() > 1 {
                bail_with_code!(
                    InvalidArgument,
                    "it has {} images, and one name cannot be for them all",
                    entries.len()
                );
            }
            entries
                .into_iter()
                .map(|entry| self.import_one(&source, entry, name))
                .collect::<Result<Vec<_>>>()
        };
        let imported = import().context_with_code(Code::InvalidArgument, || {
            format!("import {}", path.display())
        });
        self.collect_garbage().and(imported)
    }

    fn import_one(
        &self,
        source: &Source,
        Entry {
            mut names,
            digest,
            config: config_json,
            layers,
        }: Entry,
        name: Option<&str>,
    ) -> Result<Digest> {
        names = name.map_or(names, |name| vec![name.into()]);
        let references = names
            .iter()
            .map(|name| name.parse())
            .collect::<Result<Vec<Reference>>>()?;
        if references.is_empty() {
            bail_with_code!(InvalidArgument, "it does not name its image; give a name");
        }
        if let Some(liar) = references.iter().find(
            |it| matches!(&it.version, Version::Digest(named) if Some(named) != digest.as_ref()),
        ) {
            bail_with_code!(
                InvalidArgument,
                "its image does not have the digest of {liar}"
            );
        }
        let config = Config::parse(&config_json)?;
        config.expect_layers(layers.len())?;

        let mut stack = Vec::new();
        for (((file, digest), diff_id), chain_id) in layers
            .iter()
            .zip(&config.rootfs.diff_ids)
            .zip(config.chain_ids())
        {
            let add = || {
                let draft = self.layers.draft()?;
                unpack(
                    source.file(file)?,
                    digest.as_ref(),
                    diff_id,
                    &draft.files(),
                    self.stacking,
                    || Layer::view(&stack),
                )?;
                self.layers.publish(draft, chain_id.clone())
            };
            stack.push(
                self.layer(&chain_id)
                    .map_or_else(add, Ok)
                    .with_context(|| format!("layer {file}"))?,
            );
        }
        for reference in &references {
            self.add(
                Image::new(
                    config_json.clone(),
                    Config::parse(&config_json)?,
                    stack.clone(),
                ),
                reference,
                digest.clone(),
            )?;
        }
        Ok(Digest::of(&config_json))
    }
}

fn read_layout(source: &Source) -> Result<Vec<Entry>> {
    #[derive(Deserialize)]
    struct Index {
        manifests: Vec<IndexEntry>,
    }
    let file = |digest: &Digest| format!("blobs/{}", digest.to_string().replace(':', "/"));
    let blob = |it: &Descriptor| {
        source
            .document(&file(&it.digest))
            .and_then(|bytes| it.digest.verify(&bytes).map(|()| bytes))
    };
    let entry = |listed: IndexEntry| {
        let (descriptor, annotations) = (listed.descriptor()?, listed.annotations);
        // The second annotation is often a bare tag, which names nothing.
        let name = NAME_ANNOTATIONS
            .iter()
            .find_map(|key| annotations.get(*key))
            .filter(|name| name.contains(['/', ':']));
        let mut next = descriptor.clone();
        for _ in 0..=document::MAX_INDEX_DEPTH {
            match Document::parse(&blob(&next)?, &next.media_type)? {
                Document::Index(entries) => next = document::choose(entries)?,
                Document::Manifest(manifest) => {
                    let config = blob(&manifest.config)?;
                    let (_, layers) = manifest.with_config(&config)?;
                    let layers = layers
                        .into_iter()
                        .map(|layer| (file(&layer.digest), Some(layer.digest)))
                        .collect();
                    return Ok(Entry {
                        names: Vec::from_iter(name.cloned()),
                        digest: Some(descriptor.digest),
                        config,
                        layers,
                    });
                }
            }
        }
        bail_with_code!(
            InvalidArgument,
            "its indexes are nested more than {} deep",
            document::MAX_INDEX_DEPTH
        )
    };
    let index: Index = go::json("index.json", &source.document("index.json")?)?;
    index.manifests.into_iter().map(entry).collect()
}

fn read_docker_save(source: &Source) -> Result<Vec<Entry>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Saved {
        config: String,
        repo_tags: Vec<String>,
        layers: Vec<String>,
    }
    let entry = |Saved {
                     config,
                     repo_tags,
                     layers,
                 }| {
        let layers = layers.into_iter().map(|file| (file, None)).collect();
        Ok(Entry {
            names: repo_tags,
            digest: None,
            config: source.document(&config)?,
            layers,
        })
    };
    let saved: Vec<Saved> = go::json("manifest.json", &source.document("manifest.json")?)?;
    saved.into_iter().map(entry).collect()
}
