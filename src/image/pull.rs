//! Pulling an image, from its name to its record in the store.
//!
//! A pull always asks the registry, and never uses another caller's credentials, since kubelet
//! takes success as proof that the pod may use the image.
//!
//! Pulls wait for each other, but never in a circle. A pull first waits for other pulls of the same
//! image, and then for its turn in the queue. Only then does it lock layers, and whoever holds a
//! layer's lock waits only for the network and for layers below that one.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use futures_util::{StreamExt, stream};
use protocol::bail_with_code;
use protocol::error::{Code, code_of};
use tokio::sync::{OwnedMutexGuard, oneshot};
use tokio_util::sync::CancellationToken;

use super::document::{Config, Descriptor, Document, MAX_INDEX_DEPTH, Manifest, choose};
use super::download::Download;
use super::platform::Platform;
use super::queue::Permit;
use super::reference::Reference;
use super::registry::{Blob, Credentials, Registry, Resolved};
use super::stack::Stack;
use super::unpack::unpack;
use super::{Digest, Image, Images, Layer, LayerProgress, Progress};
use crate::support::thread::outside_pool;
use crate::support::{blocking, detached, text};

const LAYERS_AT_ONCE: usize = 8;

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

/// What a pull holds while it runs its jobs.
struct Turn {
    _image_lock: OwnedMutexGuard<()>,
    /// The layers that the store had already, which must not be collected meanwhile.
    _present: Vec<Arc<Layer>>,
    _permit: Option<Permit>,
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
        let registry = Arc::new(self.open_registry(reference, credentials).await?);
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
            let cause = text::printable(&format!("{error:#}"));
            tracing::warn!("pull {reference} from {suspect}: {cause}; trying elsewhere");
        }
    }

    /// Reads the registry's configuration from disk.
    async fn open_registry(
        self: &Arc<Self>,
        reference: &Reference,
        credentials: &Credentials,
    ) -> Result<Registry> {
        let images = self.clone();
        let reference = reference.clone();
        let credentials = credentials.clone();
        blocking(move || Registry::new(&reference, &images.pull_settings, &credentials)).await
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
        Ok(Image::new(config_json, config, stack.layers))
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
        let _turn = self.unless_cancelled(self.wait_for_turn(&jobs)).await?;

        // Jobs start lowest first, so none waits for one that has not started. A failure is seen at
        // once, even while a lower layer stalls. The other jobs are then cancelled and awaited, so
        // that they leave nothing.
        let mut outcomes = stream::iter(jobs)
            .map(|job| self.run_job(job))
            .buffer_unordered(LAYERS_AT_ONCE);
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

    /// Waits until this pull may run its jobs. If the store has all of their layers, it needs no
    /// place in the queue.
    async fn wait_for_turn(&self, jobs: &[LayerJob]) -> Result<Turn> {
        let registry = &self.reference.registry;
        let blobs = jobs.iter().map(|job| job.blob.digest.clone()).collect();
        let image_lock = self.images.pulling.lock((registry.clone(), blobs)).await;

        let mut present = Vec::new();
        for job in jobs {
            present.extend(self.images.layer(&job.chain_id));
        }
        let mut permit = None;
        if present.len() < jobs.len() {
            permit = Some(self.images.queue.admit(registry).await?);
        }
        Ok(Turn {
            _image_lock: image_lock,
            _present: present,
            _permit: permit,
        })
    }

    /// Returns a job for each layer, and the channel on which the last job sends the whole stack.
    fn plan_jobs(
        &self,
        blobs: Vec<Descriptor>,
        config: &Config,
    ) -> (Vec<LayerJob>, oneshot::Receiver<Stack>) {
        let progress = self.progress.set_layers(&blobs);
        let (bottom, mut below) = oneshot::channel();
        let _ = bottom.send(Stack::default());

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
            outside_pool(move || {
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
    let mut stack = Stack::default();
    let received = &mut stack;
    let wait_for_lower = move || {
        let stack = received;
        *stack = below.blocking_recv().map_err(lower_layer_failed)?;
        Ok(&mut stack.lower)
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
