//! A pull: from a name to a recorded image. It always asks the registry, with the caller's credentials alone, since
//! kubelet takes success as proof that the pod may use the image.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use bytes::{Buf, Bytes};
use futures_util::{StreamExt, stream};
use protocol::bail_with_code;
use protocol::error::{Code, Failure, code_of};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::document::{Config, Descriptor, Document, MAX_INDEX_DEPTH, Manifest, choose};
use super::platform::Platform;
use super::reference::Reference;
use super::registry::{Blob, Credentials, Registry, Resolved};
use super::unpack::unpack;
use super::{Digest, Image, Images, Layer, LayerProgress, Progress};
use crate::support::{blocking, detached};

const LAYERS_AT_ONCE: usize = 8;

/// A layer and those below it, lowest first.
type Stack = Vec<Arc<Layer>>;

struct Pull {
    images: Arc<Images>,
    reference: Reference,
    registry: Arc<Registry>,
    cancel: CancellationToken,
    progress: Arc<Progress>,
}

/// One layer's share of a pull. It gets the stack below it from its predecessor, and passes it on with itself on top.
struct LayerJob {
    blob: Descriptor,
    diff_id: Digest,
    chain_id: Digest,
    progress: Arc<LayerProgress>,
    below: oneshot::Receiver<Stack>,
    above: oneshot::Sender<Stack>,
}

impl Images {
    /// If the caller goes away, the pull stops and cleans up.
    pub async fn pull(self: Arc<Self>, name: &str, credentials: Credentials) -> Result<Arc<Image>> {
        let reference: Reference = name.parse()?;
        let action = format!("pull {reference}");
        let cancel = CancellationToken::new();
        let _cancel_on_drop = cancel.clone().drop_guard();
        detached(async move {
            tracing::info!(image = %reference, "Pulling");
            let start = Instant::now();
            let pulled = self.pull_from_any_host(&reference, &credentials, &cancel).await;
            match &pulled {
                Ok(image) => tracing::info!(image = %reference, id = %image.id, took = ?start.elapsed(), "Pulled"),
                Err(_) => {
                    blocking(move || self.collect_garbage()).await.unwrap_or_else(|error| tracing::warn!("{error:#}"));
                }
            }
            pulled
        })
        .await
        .context(action)
    }

    /// Starts again without a host that has sent something corrupt.
    async fn pull_from_any_host(
        self: &Arc<Self>,
        reference: &Reference,
        credentials: &Credentials,
        cancel: &CancellationToken,
    ) -> Result<Arc<Image>> {
        let registry = Arc::new(Registry::new(reference, &self.pull_settings, credentials)?);
        loop {
            let pull = Pull {
                images: self.clone(),
                reference: reference.clone(),
                registry: registry.clone(),
                cancel: cancel.child_token(),
                progress: self.board.post(reference.to_string(), registry.clone()),
            };
            let error = match pull.run().await {
                Err(error) if code_of(&error) == Code::DataLoss => error,
                outcome => return outcome,
            };
            let Some(suspect) = registry.drop_suspect() else {
                return Err(error);
            };
            tracing::warn!("pull {reference} from {suspect}: {error:#}; trying elsewhere");
        }
    }
}

impl Pull {
    async fn run(&self) -> Result<Arc<Image>> {
        let resolved = self
            .unless_cancelled(self.registry.resolve(&self.reference.version))
            .await?;
        let digest = resolved.digest.clone();
        // Any registry can state any digest. So only an image that came from this very repository is taken on its word.
        let image = match self
            .images
            .find(&self.reference.at(digest.clone()).to_string())?
        {
            Some(listed) => listed.image,
            None => Arc::new(self.fetch(resolved).await?),
        };
        let (images, reference) = (self.images.clone(), self.reference.clone());
        blocking(move || images.add(image, &reference, Some(digest))).await
    }

    async fn fetch(&self, resolved: Resolved) -> Result<Image> {
        let manifest = self.unless_cancelled(self.manifest(resolved)).await?;
        let config_json = self
            .unless_cancelled(self.registry.config(&manifest.config))
            .await
            .context("fetch the configuration")?;
        let (config, blobs) = manifest.with_config(&config_json)?;
        let platform = Platform {
            os: config.os.clone(),
            architecture: config.architecture.clone(),
            ..Platform::default()
        };
        if platform.rank(&Platform::native()).is_none() {
            // Cross-built images are often mislabelled, and work.
            tracing::warn!(
                "{} says that it is for {:?}",
                self.reference,
                platform.to_string()
            );
        }
        let stack = self.layers(blobs, &config).await?;
        Ok(Image::new(config_json, config, stack))
    }

    /// This machine's manifest in what the name points to.
    async fn manifest(&self, resolved: Resolved) -> Result<Manifest> {
        let mut document = self.registry.top_document(resolved).await?;
        for _ in 0..=MAX_INDEX_DEPTH {
            let entry = match document {
                Document::Manifest(manifest) => return Ok(manifest),
                Document::Index(entries) => choose(entries)?,
            };
            document = self.registry.entry_document(entry).await?;
        }
        bail_with_code!(
            FailedPrecondition,
            "its indexes are nested more than {MAX_INDEX_DEPTH} deep"
        )
    }

    async fn layers(&self, blobs: Vec<Descriptor>, config: &Config) -> Result<Stack> {
        let diff_ids = &config.rootfs.diff_ids;
        config.expect_layers(blobs.len())?;
        let progress = self.progress.expect(&blobs).iter().cloned();
        let (ground, mut top) = oneshot::channel();
        let _ = ground.send(Stack::new());
        let mut jobs = Vec::new();
        for (((blob, diff_id), chain_id), progress) in blobs
            .into_iter()
            .zip(diff_ids.clone())
            .zip(config.chain_ids())
            .zip(progress)
        {
            let (above, next) = oneshot::channel();
            jobs.push(LayerJob {
                blob,
                diff_id,
                chain_id,
                progress,
                below: std::mem::replace(&mut top, next),
                above,
            });
        }

        // After a failure the others are stopped, and waited for, so that nothing of them is left.
        let mut outcomes = stream::iter(jobs)
            .map(|job| self.layer(job))
            .buffered(LAYERS_AT_ONCE);
        let mut first_error = None;
        while let Some(outcome) = outcomes.next().await {
            if let Err(error) = outcome {
                self.cancel.cancel();
                first_error.get_or_insert(error);
            }
        }
        first_error.map_or(Ok(top.try_recv().unwrap_or_default()), Err)
    }

    async fn layer(
        &self,
        LayerJob {
            blob,
            diff_id,
            chain_id,
            progress,
            below,
            above,
        }: LayerJob,
    ) -> Result<()> {
        let action = format!("layer {}", blob.digest);
        let lower_failed = |_| anyhow!("a layer below it failed");
        let key = (
            self.reference.registry.clone(),
            blob.digest.clone(),
            chain_id.clone(),
        );
        let fetching = self
            .unless_cancelled(async { Ok(self.images.fetching.lock(key).await) })
            .await?;
        let (mut stack, layer) = if let Some(layer) = self.images.layer(&chain_id) {
            drop(fetching);
            (below.await.map_err(lower_failed)?, layer)
        } else {
            let images = self.images.clone();
            let mut download = Download::new(
                Blob::new(self.registry.clone(), &blob),
                self.cancel.clone(),
                progress.clone(),
            );
            let fetch = move || {
                let (draft, mut stack) = (images.layers.draft()?, Stack::new());
                let unpacked = unpack(
                    &mut download,
                    Some(&blob.digest),
                    &diff_id,
                    &draft.files(),
                    images.stacking,
                    || {
                        stack = below.blocking_recv().map_err(lower_failed)?;
                        Layer::view(&stack)
                    },
                );
                // Whatever the decompressor made of it, a failed download is the cause.
                download
                    .failure
                    .map_or(unpacked, |failure| Err(failure.into()))?;
                Ok((stack, images.layers.publish(draft, chain_id)?))
            };
            blocking(fetch).await.context(action)?
        };
        stack.push(layer);
        progress.finish();
        // The next layer may have failed already.
        let _ = above.send(stack);
        Ok(())
    }

    async fn unless_cancelled<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.cancel
            .run_until_cancelled(work)
            .await
            .context("the pull was cancelled")?
    }
}

/// A blob, for a blocking thread to read.
struct Download {
    blob: Blob,
    cancel: CancellationToken,
    runtime: Handle,
    progress: Arc<LayerProgress>,
    chunk: Bytes,
    failure: Option<Failure>,
}

impl Download {
    fn new(blob: Blob, cancel: CancellationToken, progress: Arc<LayerProgress>) -> Self {
        Self {
            blob,
            cancel,
            progress,
            runtime: Handle::current(),
            chunk: Bytes::new(),
            failure: None,
        }
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.chunk.is_empty() && self.failure.is_none() {
            let next = self
                .runtime
                .block_on(self.cancel.run_until_cancelled(self.blob.next()));
            match next.context("the pull was cancelled").flatten() {
                Ok(chunk) => self.chunk = chunk.unwrap_or_default(),
                Err(error) => self.failure = Some(Failure::from_error(&error)),
            }
        }
        if self.failure.is_some() {
            return Err(io::Error::other("the download failed"));
        }
        let length = buffer.len().min(self.chunk.len());
        self.chunk.copy_to_slice(&mut buffer[..length]);
        self.progress.advance(length);
        Ok(length)
    }
}
