//! Pulling an image, from its name to its record in the store.
//!
//! A pull always asks the registry, and never uses another caller's credentials, since kubelet
//! takes success as proof that the pod may use the image.
//!
//! Pulls wait for each other, but never in a circle. A pull first waits for other pulls of the same
//! image, and then for its turn in the queue. Only then does it lock layers, and whoever holds a
//! layer's lock waits only for the network and for layers below that one.

mod layers;
mod signatures;

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use protocol::bail_with_code;
use protocol::error::{Code, code_of};
use tokio_util::sync::CancellationToken;

use super::document::{Config, Document, MAX_INDEX_DEPTH, Manifest, choose};
use super::platform::Platform;
use super::reference::Reference;
use super::registry::{Credentials, Registry, Resolved};
use super::trust::Demands;
use super::{Digest, Image, Images, Progress};
use crate::support::{blocking, detached, text};

/// One attempt at a pull.
struct Pull {
    images: Arc<Images>,
    reference: Reference,
    platform: Option<Platform>,
    registry: Arc<Registry>,
    cancel: CancellationToken,
    progress: Arc<Progress>,
}

impl Images {
    /// Pulls an image and records it. If the caller goes away, the pull stops and cleans up.
    /// Without a `platform`, it takes this machine's.
    pub async fn pull(
        self: Arc<Self>,
        name: &str,
        credentials: Credentials,
        platform: Option<Platform>,
    ) -> Result<Arc<Image>> {
        let reference: Reference = name.parse()?;
        let action = format!("pull {reference}");
        let cancel = CancellationToken::new();
        let _cancel_on_drop = cancel.clone().drop_guard();
        detached(self.pull_or_clean_up(reference, credentials, platform, cancel))
            .await
            .context(action)
    }

    /// Runs and logs a pull. After a failure, it deletes the layers that nothing holds.
    async fn pull_or_clean_up(
        self: Arc<Self>,
        reference: Reference,
        credentials: Credentials,
        platform: Option<Platform>,
        cancel: CancellationToken,
    ) -> Result<Arc<Image>> {
        tracing::info!(image = %reference, "Pulling");
        let start = Instant::now();
        let pulled = self
            .pull_from_any_host(&reference, &credentials, platform, &cancel)
            .await;

        if let Ok(image) = &pulled {
            tracing::info!(image = %reference, id = %image.id, took = ?start.elapsed(), "Pulled");
        } else if let Err(error) = blocking(move || self.collect_garbage()).await {
            tracing::warn!("{error:#}");
        }
        pulled
    }

    /// Pulls the image. It starts again if using one connection, or leaving a host out, may help.
    async fn pull_from_any_host(
        self: &Arc<Self>,
        reference: &Reference,
        credentials: &Credentials,
        platform: Option<Platform>,
        cancel: &CancellationToken,
    ) -> Result<Arc<Image>> {
        let (demands, registry) = self.read_settings(reference, credentials).await?;
        let registry = Arc::new(registry);
        loop {
            let pull = Pull {
                images: self.clone(),
                reference: reference.clone(),
                platform: platform.clone(),
                registry: registry.clone(),
                cancel: cancel.child_token(),
                progress: self
                    .tracker
                    .register(reference.to_string(), registry.clone()),
            };
            let error = match pull.run(&demands).await {
                Err(error) if !cancel.is_cancelled() => error,
                outcome => return outcome,
            };

            let cause = text::printable(&format!("{error:#}"));
            if registry.parallelism.turn_off_after(&error) {
                tracing::warn!("pull {reference}: {cause}; trying again with one connection");
            } else if code_of(&error) == Code::DataLoss
                && let Some(suspect) = registry.drop_suspect()
            {
                tracing::warn!("pull {reference} from {suspect}: {cause}; trying elsewhere");
            } else {
                return Err(error);
            }
        }
    }

    /// Reads the signature policy and the registry's configuration from disk.
    async fn read_settings(
        self: &Arc<Self>,
        reference: &Reference,
        credentials: &Credentials,
    ) -> Result<(Demands, Registry)> {
        let images = self.clone();
        let reference = reference.clone();
        let credentials = credentials.clone();
        blocking(move || {
            let demands = images.demands_for(&reference)?;
            let registry = Registry::new(&reference, &images.pull_settings, &credentials)?;
            Ok((demands, registry))
        })
        .await
    }
}

impl Pull {
    async fn run(&self, demands: &Demands) -> Result<Arc<Image>> {
        let resolved = self
            .unless_cancelled(self.registry.resolve(&self.reference.version))
            .await?;
        let mut digest = resolved.digest.clone();

        // Any registry can claim any digest. So a stored image is reused only if it came from this
        // same repository.
        let name_with_digest = self.reference.at(digest.clone()).to_string();
        let stored = self
            .images
            .find(&name_with_digest)?
            .filter(|_| self.platform.is_none());
        let mut evidence = None;
        let image = match stored {
            Some(entry) if demands.is_empty() => entry.image,
            _ => {
                let found = self.unless_cancelled(self.fetch_manifest(resolved)).await;
                let (manifest, digests) = found?;
                // The index's digest must go on meaning this machine's image.
                if self.platform.is_some()
                    && let Some(of_manifest) = digests.last()
                {
                    digest = of_manifest.clone();
                }
                // No layer of an image is fetched before the policy has allowed it.
                if !demands.is_empty() {
                    let gather =
                        signatures::gather(&self.registry, &self.reference, digests, demands);
                    evidence = Some(self.unless_cancelled(gather).await?);
                }
                match stored {
                    Some(entry) => entry.image,
                    None => Arc::new(self.fetch(manifest).await?),
                }
            }
        };

        let images = self.images.clone();
        let reference = self.reference.clone();
        blocking(move || images.add(image, &reference, Some(digest), evidence)).await
    }

    async fn fetch(&self, manifest: Manifest) -> Result<Image> {
        let config_json = self
            .unless_cancelled(self.registry.small_blob(&manifest.config))
            .await
            .context("fetch the configuration")?;
        let (config, blobs) = manifest.with_config(&config_json)?;
        self.warn_of_foreign_platform(&config);

        let layers = self.fetch_layers(blobs, &config).await?;
        Ok(Image::new(config_json, config, layers))
    }

    /// Only warns, since cross-built images often have the wrong label and still work.
    fn warn_of_foreign_platform(&self, config: &Config) {
        let platform = Platform {
            os: config.os.clone(),
            architecture: config.architecture.clone(),
            ..Platform::default()
        };
        if self.platform.is_none() && platform.rank(&Platform::native()).is_none() {
            tracing::warn!(
                "{} says that it is for {:?}",
                self.reference,
                platform.to_string()
            );
        }
    }

    /// Returns this machine's manifest, following any indexes that the name points to. It comes with
    /// the digest of each document on the way.
    async fn fetch_manifest(&self, resolved: Resolved) -> Result<(Manifest, Vec<Digest>)> {
        let mut digests = vec![resolved.digest.clone()];
        let mut document = self.registry.top_document(resolved).await?;
        for _ in 0..=MAX_INDEX_DEPTH {
            let entry = match document {
                Document::Manifest(manifest) => return Ok((manifest, digests)),
                Document::Index(entries) => choose(entries, self.platform.as_ref())?,
            };
            digests.push(entry.digest.clone());
            document = self.registry.entry_document(entry).await?;
        }
        bail_with_code!(
            FailedPrecondition,
            "its indexes are nested more than {MAX_INDEX_DEPTH} deep"
        )
    }

    async fn unless_cancelled<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.cancel
            .run_until_cancelled(work)
            .await
            .context("the pull was cancelled")?
    }
}
