//! Fetches an image's signatures, as cosign stores them, until the policy is satisfied.

use std::sync::Arc;

use anyhow::{Context, Result};
use protocol::error::{Code, code_of};

use crate::image::document::{Descriptor, Document};
use crate::image::registry::Registry;
use crate::image::trust::{Demands, Evidence, Signature};
use crate::image::{Digest, Reference};

const LEGACY_TYPE: &str = "application/vnd.dev.cosign.simplesigning.v1+json";
const LEGACY_ANNOTATION: &str = "dev.cosignproject.cosign/signature";
/// The start of the media type of each version of a bundle.
const BUNDLE_TYPE: &str = "application/vnd.dev.sigstore.bundle";
/// cosign lists a bundle with this type where the registry has no API for referrers.
const EMPTY_TYPE: &str = "application/vnd.oci.empty.v1+json";
/// How many signatures or bundles of each format are fetched for one digest. The newest count.
const MAX_FETCHED: usize = 64;
/// A larger blob is an attestation, such as a bill of materials.
const MAX_BLOB_SIZE: u64 = 256 << 10;

/// Returns evidence that meets `demands`. `digests` are those of the image's index and manifest.
pub async fn gather(
    registry: &Arc<Registry>,
    name: &Reference,
    digests: Vec<Digest>,
    demands: &Demands,
) -> Result<Evidence> {
    let action = "fetch its signatures";
    let mut evidence = Evidence::new(digests.clone());
    for digest in &digests {
        evidence.add(
            legacy(registry, digest).await.context(action)?,
            name,
            demands,
        );
        if demands.check(name, &evidence).is_err() {
            evidence.add(
                bundles(registry, digest).await.context(action)?,
                name,
                demands,
            );
        }
        if demands.check(name, &evidence).is_ok() {
            break;
        }
    }
    demands.check(name, &evidence)?;
    Ok(evidence)
}

async fn legacy(registry: &Arc<Registry>, digest: &Digest) -> Result<Vec<Signature>> {
    let Some(manifest) = registry.attachment(digest, "sig").await? else {
        return Ok(Vec::new());
    };
    let mut found = Vec::new();
    for blob in manifest.layers.iter().rev().take(MAX_FETCHED) {
        if blob.media_type == LEGACY_TYPE
            && let Some(annotations) = &blob.annotations
            && let Some(value) = annotations[LEGACY_ANNOTATION].as_str()
            && let Some(payload) = fetch_blob(registry, blob).await?
        {
            found.push(Signature::legacy(&payload, value));
        }
    }
    Ok(found)
}

async fn bundles(registry: &Arc<Registry>, digest: &Digest) -> Result<Vec<Signature>> {
    let mut entries = registry.referrers(digest).await?;
    entries.retain(|entry| {
        let kind = entry.artifact_type.as_str();
        kind.is_empty() || kind == EMPTY_TYPE || kind.starts_with(BUNDLE_TYPE)
    });

    let mut found = Vec::new();
    for entry in entries.iter().rev().take(MAX_FETCHED) {
        let Ok(descriptor) = entry.descriptor() else {
            continue;
        };
        let document = unless_gone(registry.entry_document(descriptor).await)?;
        if let Some(Document::Manifest(manifest)) = document
            && let [blob] = &manifest.layers[..]
            && blob.media_type.starts_with(BUNDLE_TYPE)
            && let Some(bundle) = fetch_blob(registry, blob).await?
        {
            found.extend(Signature::in_bundle(&bundle));
        }
    }
    Ok(found)
}

async fn fetch_blob(registry: &Arc<Registry>, blob: &Descriptor) -> Result<Option<Vec<u8>>> {
    if blob.size > MAX_BLOB_SIZE {
        return Ok(None);
    }
    unless_gone(registry.small_blob(blob).await)
}

/// Skips what has been deleted or is malformed, since another signature may do.
fn unless_gone<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Ok(value) => Ok(Some(value)),
        Err(error) if matches!(code_of(&error), Code::NotFound | Code::FailedPrecondition) => {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}
