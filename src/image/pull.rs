//! Pulling an image, from its name to its record in the store.
//!
//! A pull always asks the registry, and uses only the caller's credentials, since kubelet takes
//! success as proof that the pod may use the image.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use futures_util::{StreamExt, stream};
use protocol::bail_with_code;
use protocol::error::{Code, code_of};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::document::{Config, Descriptor, Document, MAX_INDEX_DEPTH, Manifest, choose};
use super::download::Download;
use super::platform::Platform;
use super::reference::Reference;
use super::registry::{Blob, Credentials, Registry, Resolved};
use super::unpack::unpack;
use super::{Digest, Image, Images, Layer, LayerProgress, Progress};
use crate::support::{blocking, detached};

const LAYERS_AT_ONCE: usize = 8;

/// A layer and those below it, lowest first.
type Stack = Vec<Arc<Layer>>;

/// One attempt at a pull.
struct Pull {
    images: Arc<Images>,
    reference: Reference,
    registry: Arc<Registry>,
    cancel: CancellationToken,
    progress: Arc<Progress>,
}

/// The part of a pull that concerns one layer. The job receives the stack of lower layers from
/// `below`, adds its own layer, and sends the result to `above`.
struct LayerJob {
    blob: Descriptor,
    diff_id: Digest,
    chain_id: Digest,
    progress: Arc<LayerProgress>,
    below: oneshot::Receiver<Stack>,
    above: oneshot::Sender<Stack>,
}

impl Images {
    /// Pulls an image and records it. If the caller goes away, the pull stops and cleans up.
    pub async fn pull(self: Arc<Self>, name: &str, credentials: Credentials) -> Result<Arc<Image>> {
        let reference: Reference = name.parse()?;
        let action = format!("pull {reference}");
        let cancel = CancellationToken::new();
        let _cancel_on_drop = cancel.clone().drop_guard();
        detached(self.pull_or_clean_up(reference, credentials, cancel))
            .await
            .context(action)
    }

    /// Runs and logs a pull. After a failure, it deletes the layers that nothing holds.
    async fn pull_or_clean_up(
        self: Arc<Self>,
        reference: Reference,
        credentials: Credentials,
        cancel: CancellationToken,
    ) -> Result<Arc<Image>> {
        tracing::info!(image = %reference, "Pulling");
        let start = Instant::now();
        let pulled = self
            .pull_from_any_host(&reference, &credentials, &cancel)
            .await;

        if let Ok(image) = &pulled {
            tracing::info!(image = %reference, id = %image.id, took = ?start.elapsed(), "Pulled");
        } else if let Err(error) = blocking(move || self.collect_garbage()).await {
            tracing::warn!("{error:#}");
        }
        pulled
    }

    /// Pulls the image. If a host sends something corrupt, the pull starts again without that host.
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
                progress: self
                    .tracker
                    .register(reference.to_string(), registry.clone()),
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

        // Any registry can claim any digest. So a stored image is reused only if it came from this
        // same repository.
        let name_with_digest = self.reference.at(digest.clone()).to_string();
        let image = match self.images.find(&name_with_digest)? {
            Some(entry) => entry.image,
            None => Arc::new(self.fetch(resolved).await?),
        };

        let images = self.images.clone();
        let reference = self.reference.clone();
        blocking(move || images.add(image, &reference, Some(digest))).await
    }

    async fn fetch(&self, resolved: Resolved) -> Result<Image> {
        let manifest = self.unless_cancelled(self.fetch_manifest(resolved)).await?;
        let config_json = self
            .unless_cancelled(self.registry.config(&manifest.config))
            .await
            .context("fetch the configuration")?;
        let (config, blobs) = manifest.with_config(&config_json)?;
        self.warn_of_foreign_platform(&config);

        let stack = self.fetch_layers(blobs, &config).await?;
        Ok(Image::new(config_json, config, stack))
    }

    /// Only warns, since cross-built images often have the wrong label and still work.
    fn warn_of_foreign_platform(&self, config: &Config) {
        let platform = Platform {
            os: config.os.clone(),
            architecture: config.architecture.clone(),
            ..Platform::default()
        };
        if platform.rank(&Platform::native()).is_none() {
            tracing::warn!(
                "{} says that it is for {:?}",
                self.reference,
                platform.to_string()
            );
        }
    }

    /// Returns this machine's manifest, following any indexes that the name points to.
    async fn fetch_manifest(&self, resolved: Resolved) -> Result<Manifest> {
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

    async fn fetch_layers(&self, blobs: Vec<Descriptor>, config: &Config) -> Result<Stack> {
        config.expect_layers(blobs.len())?;
        let (jobs, mut whole_stack) = self.plan_jobs(blobs, config);

        // After a failure, cancel the other jobs and wait for them, so that they leave nothing.
        let mut outcomes = stream::iter(jobs)
            .map(|job| self.run_job(job))
            .buffered(LAYERS_AT_ONCE);
        let mut first_error = None;
        while let Some(outcome) = outcomes.next().await {
            if let Err(error) = outcome {
                self.cancel.cancel();
                first_error.get_or_insert(error);
            }
        }

        let stack = whole_stack.try_recv().unwrap_or_default();
        match first_error {
            Some(error) => Err(error),
            None => Ok(stack),
        }
    }

    /// Returns a job for each layer, and the channel on which the last job sends the whole stack.
    fn plan_jobs(
        &self,
        blobs: Vec<Descriptor>,
        config: &Config,
    ) -> (Vec<LayerJob>, oneshot::Receiver<Stack>) {
        let progress = self.progress.set_layers(&blobs);
        let (bottom, mut below) = oneshot::channel();
        let _ = bottom.send(Stack::new());

        let mut jobs = Vec::new();
        for (index, (blob, chain_id)) in blobs.into_iter().zip(config.chain_ids()).enumerate() {
            let (above, next_below) = oneshot::channel();
            jobs.push(LayerJob {
                blob,
                diff_id: config.rootfs.diff_ids[index].clone(),
                chain_id,
                progress: progress[index].clone(),
                below,
                above,
            });
            below = next_below;
        }
        (jobs, below)
    }

    /// Fetches one layer, unless the store has it, and passes the stack on to the next job.
    async fn run_job(&self, job: LayerJob) -> Result<()> {
        let LayerJob {
            blob,
            diff_id,
            chain_id,
            progress,
            below,
            above,
        } = job;
        let action = format!("layer {}", blob.digest);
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
            (below.await.map_err(lower_layer_failed)?, layer)
        } else {
            let images = self.images.clone();
            let source = Blob::new(self.registry.clone(), &blob);
            let download = Download::new(source, self.cancel.clone(), progress.clone());
            blocking(move || {
                store_layer(&images, download, &blob.digest, &diff_id, chain_id, below)
            })
            .await
            .context(action)?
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

/// Unpacks a download and publishes it. Returns the stack below the new layer, and the layer. It
/// blocks.
fn store_layer(
    images: &Images,
    mut download: Download,
    blob_digest: &Digest,
    diff_id: &Digest,
    chain_id: Digest,
    below: oneshot::Receiver<Stack>,
) -> Result<(Stack, Arc<Layer>)> {
    let staging = images.layers.create_staging_dir()?;
    let mut stack = Stack::new();
    let wait_for_lower = || {
        stack = below.blocking_recv().map_err(lower_layer_failed)?;
        Layer::view(&stack)
    };
    let unpacked = unpack(
        &mut download,
        Some(blob_digest),
        diff_id,
        &staging.files(),
        images.stacking,
        wait_for_lower,
    );

    // A failed download is the real cause, whatever error the decompressor gave.
    if let Some(failure) = download.failure {
        return Err(failure.into());
    }
    unpacked?;
    Ok((stack, images.layers.publish(staging, chain_id)?))
}

fn lower_layer_failed(_: oneshot::error::RecvError) -> anyhow::Error {
    anyhow!("a layer below it failed")
}
