//! Fetches, unpacks and publishes the layers of one pull, several at a time.

use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::{OwnedMutexGuard, Semaphore, SemaphorePermit};

use super::Pull;
use crate::image::document::{Config, Descriptor};
use crate::image::layers::{Origin, StagingDir};
use crate::image::queue::Permit;
use crate::image::stack::{Place, Stack};
use crate::image::unpack::Expected;
use crate::image::unpacker::Unpacking;
use crate::image::{Digest, Layer, LayerProgress};
use crate::support::blocking;
use crate::support::thread::outside_pool;

const LAYERS_AT_ONCE: usize = 8;

/// A pull may always unpack its lowest unfinished layer. These are for the layers above that, and
/// all pulls share them, which bounds the number of unpackers.
static SPARE_UNPACKERS: Semaphore = Semaphore::const_new(8);

/// The part of a pull that concerns one layer.
struct Job {
    /// The lowest layer's is 0.
    index: usize,
    blob: Descriptor,
    diff_id: Digest,
    chain_id: Digest,
    progress: Arc<LayerProgress>,
}

/// What the jobs of one pull share. Dropping it may block.
#[derive(Default)]
struct Workspace {
    stack: Stack,
    /// These stay until every job has ended, since a higher layer may still be reading them.
    staging_dirs: Mutex<Vec<Arc<StagingDir>>>,
}

/// What a pull holds while it runs its jobs.
struct Turn {
    _image_lock: OwnedMutexGuard<()>,
    /// The layers that the store had already, which must not be collected meanwhile.
    _present: Vec<Arc<Layer>>,
    _permit: Option<Permit>,
}

impl Pull {
    /// Returns the image's layers, lowest first, once all of them are in the store.
    pub(super) async fn fetch_layers(
        &self,
        blobs: Vec<Descriptor>,
        config: &Config,
    ) -> Result<Vec<Arc<Layer>>> {
        config.expect_layers(blobs.len())?;
        let jobs = self.plan_jobs(blobs, config);
        let _turn = self.unless_cancelled(self.wait_for_turn(&jobs)).await?;

        let workspace = Workspace::default();
        let layers = self.run_jobs(jobs, &workspace).await;
        blocking(move || {
            drop(workspace);
            layers
        })
        .await
    }

    fn plan_jobs(&self, blobs: Vec<Descriptor>, config: &Config) -> Vec<Job> {
        let progress = self.progress.set_layers(&blobs);
        let mut jobs = Vec::new();
        for (index, (blob, chain_id)) in blobs.into_iter().zip(config.chain_ids()).enumerate() {
            jobs.push(Job {
                index,
                blob,
                diff_id: config.rootfs.diff_ids[index].clone(),
                chain_id,
                progress: progress[index].clone(),
            });
        }
        jobs
    }

    /// Waits until this pull may run its jobs. If the store has all of their layers, and each
    /// is public, it needs no place in the queue.
    async fn wait_for_turn(&self, jobs: &[Job]) -> Result<Turn> {
        let registry = &self.reference.registry;
        let blobs = jobs.iter().map(|job| job.blob.digest.clone()).collect();
        let image_lock = self.images.pulling.lock((registry.clone(), blobs)).await;

        let mut present = Vec::new();
        for job in jobs {
            present.extend(self.images.layers.get_for_place(job.index, &job.chain_id));
        }
        let is_public = |layer: &Arc<Layer>| layer.origin().is_some_and(|origin| origin.is_public);
        let mut permit = None;
        if present.len() < jobs.len() || !present.iter().all(is_public) {
            permit = Some(self.images.queue.admit(registry).await?);
        }
        Ok(Turn {
            _image_lock: image_lock,
            _present: present,
            _permit: permit,
        })
    }

    /// Jobs start lowest first, so none waits for one that has not started. A failure is seen at
    /// once, even while a lower layer stalls. The other jobs are then cancelled and awaited, so
    /// that they leave nothing.
    async fn run_jobs(&self, jobs: Vec<Job>, workspace: &Workspace) -> Result<Vec<Arc<Layer>>> {
        let mut layers = vec![None; jobs.len()];
        let mut outcomes = stream::iter(jobs)
            .map(|job| async move { (job.index, self.run_job(&job, workspace).await) })
            .buffer_unordered(LAYERS_AT_ONCE);

        let mut first_error = None;
        while let Some((index, outcome)) = outcomes.next().await {
            match outcome {
                Ok(layer) => layers[index] = Some(layer),
                Err(error) => {
                    self.cancel.cancel();
                    first_error.get_or_insert(error);
                }
            }
        }
        match first_error {
            Some(error) => Err(error),
            None => Ok(layers.into_iter().flatten().collect()),
        }
    }

    /// Fetches one layer, unless this pull may have the store's.
    async fn run_job(&self, job: &Job, workspace: &Workspace) -> Result<Arc<Layer>> {
        let place = workspace.stack.place(job.index);
        let key = (
            self.reference.registry.clone(),
            job.blob.digest.clone(),
            job.chain_id.clone(),
        );
        let lock = async { Ok(self.images.fetching.lock(key).await) };
        let fetching = self.unless_cancelled(lock).await?;

        let layer = match self.unless_cancelled(self.reusable_layer(job)).await? {
            Some(layer) => {
                drop(fetching);
                self.unless_cancelled(place.fill(layer.files())).await?;
                layer
            }
            None => self
                .fetch_layer(job, workspace)
                .await
                .with_context(|| format!("layer {}", job.blob.digest))?,
        };
        job.progress.finish();
        Ok(layer)
    }

    /// Returns the store's layer, if this pull may have it without supplying its bytes. Knowing a
    /// private layer's digests must not be enough to get it.
    async fn reusable_layer(&self, job: &Job) -> Result<Option<Arc<Layer>>> {
        let Some(layer) = self.images.layers.get_for_place(job.index, &job.chain_id) else {
            return Ok(None);
        };
        let origin = layer.origin().unwrap_or_default();
        let is_allowed = if origin.is_public {
            true
        } else if origin.is_unknown() {
            // The registry has just let this pull into that repository.
            self.images.is_in_repository(&layer, &self.reference)
        } else {
            origin.has_blob(&self.reference.registry, &job.blob.digest)
                && self.registry.grants(&job.blob).await
        };
        Ok(is_allowed.then_some(layer))
    }

    async fn fetch_layer(&self, job: &Job, workspace: &Workspace) -> Result<Arc<Layer>> {
        let place = workspace.stack.place(job.index);
        let spare = self.unless_cancelled(self.wait_for_unpacker(place)).await?;

        let images = self.images.clone();
        let staging = Arc::new(blocking(move || images.layers.stage_layer()).await?);
        workspace.staging_dirs.lock().push(staging.clone());
        let unpacking = Unpacking {
            expected: Expected {
                blob_digest: Some(job.blob.digest.clone()),
                diff_id: job.diff_id.clone(),
                stacking: self.images.stacking,
            },
            size: job.blob.size,
            target: &staging.files(),
            place,
            launcher: &self.images.launcher,
            cancel: &self.cancel,
        };
        unpacking.run(self.download(job)).await?;
        drop(spare);

        // The next layer need not wait until this one is durable.
        self.unless_cancelled(place.fill(staging.files())).await?;

        let origin = if self.registry.has_shown_secrets() {
            Origin::private(&self.reference.registry, &job.blob.digest)
        } else {
            Origin::public()
        };
        let (images, chain_id) = (self.images.clone(), job.chain_id.clone());
        let layer = outside_pool(move || images.layers.publish(&staging, chain_id, origin)).await?;
        if job.index == 0 {
            layer.mark_as_lowest();
        }
        Ok(layer)
    }

    /// Waits until the layer is the lowest unfinished one, or has got a spare unpacker.
    async fn wait_for_unpacker(
        &self,
        place: Place<'_>,
    ) -> Result<Option<SemaphorePermit<'static>>> {
        tokio::select! {
            biased;
            () = place.wait_for_lower() => Ok(None),
            spare = SPARE_UNPACKERS.acquire(), if self.registry.parallelism.is_on() => Ok(Some(spare?)),
        }
    }

    /// Returns the chunks of a layer's blob, and counts them as progress.
    fn download(&self, job: &Job) -> impl Stream<Item = Result<Bytes>> {
        stream::try_unfold(self.registry.layer(&job.blob), |mut blob| async {
            let Some(chunk) = blob.next().await? else {
                return Ok(None);
            };
            job.progress.advance(chunk.len());
            Ok(Some((chunk, blob)))
        })
    }
}
