//! cosign's two formats of signature, and what each claims.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::key::Key;
use crate::image::Digest;

const LEGACY_TYPE: &str = "cosign container image signature";
const IN_TOTO_TYPE: &str = "application/vnd.in-toto+json";
/// A statement of any other type is an attestation, which says something about an image without
/// approving it.
const SIGNATURE_PREDICATE: &str = "https://sigstore.dev/cosign/sign/v1";
/// The limit on a payload or a signature in base64. Real ones have less than 1 KiB.
const MAX_LENGTH: usize = 32 << 10;

/// A signature that has not been verified.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Signature {
    format: Format,
    /// What was signed, in base64.
    payload: String,
    /// The signature itself, in base64.
    value: String,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Format {
    /// The payload is a "simple signing" document, and is signed as it is.
    Legacy,
    /// The payload is an in-toto statement, and is signed in a DSSE envelope.
    Bundle,
}

/// What a signature says besides the image's digest.
pub struct Claim {
    /// The name that the image was signed under. A bundle has none.
    pub name: Option<String>,
}

impl Signature {
    /// Returns the signature for a blob and an annotation of the legacy format.
    pub fn legacy(payload: &[u8], value: &str) -> Self {
        Self {
            format: Format::Legacy,
            payload: BASE64_STANDARD.encode(payload),
            value: value.into(),
        }
    }

    /// Returns the signatures in a bundle. Anything that is no such bundle has none.
    pub fn in_bundle(json: &[u8]) -> Vec<Self> {
        let bundle: Value = serde_json::from_slice(json).unwrap_or_default();
        let envelope = &bundle["dsseEnvelope"];
        let mut found = Vec::new();
        if envelope["payloadType"] == IN_TOTO_TYPE
            && let Some(payload) = envelope["payload"].as_str()
            && payload.len() <= MAX_LENGTH
            && let Some(signatures) = envelope["signatures"].as_array()
        {
            for signature in signatures.iter().take(super::MAX_SIGNATURES) {
                found.push(Self {
                    format: Format::Bundle,
                    payload: payload.into(),
                    value: signature["sig"].as_str().unwrap_or_default().into(),
                });
            }
        }
        found
    }

    /// Returns whether `key` has made the signature.
    pub fn is_made_by(&self, key: &Key) -> bool {
        let (Some(payload), Some(value)) = (decode(&self.payload), decode(&self.value)) else {
            return false;
        };
        let mut message = Vec::new();
        if self.format == Format::Bundle {
            let (kind, length) = (IN_TOTO_TYPE, payload.len());
            message = format!("DSSEv1 {} {kind} {length} ", kind.len()).into();
        }
        message.extend(payload);
        key.has_signed(&message, &value)
    }

    /// Returns the claim, if this is a signature of an image that has one of `digests`.
    pub fn claim(&self, digests: &[Digest]) -> Option<Claim> {
        decode(&self.value)?;
        let payload = decode(&self.payload)?;
        match self.format {
            Format::Legacy => legacy_claim(&payload, digests),
            Format::Bundle => bundle_claim(&payload, digests),
        }
    }
}

fn decode(base64: &str) -> Option<Vec<u8>> {
    if base64.len() > MAX_LENGTH {
        return None;
    }
    BASE64_STANDARD.decode(base64).ok()
}

/// The format demands that a reader refuses any critical field that it does not know.
fn legacy_claim(payload: &[u8], digests: &[Digest]) -> Option<Claim> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Payload {
        critical: Critical,
        #[serde(rename = "optional")]
        _optional: Option<IgnoredAny>,
    }
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Critical {
        r#type: String,
        image: Image,
        identity: Identity,
    }
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields, rename_all = "kebab-case")]
    struct Image {
        docker_manifest_digest: Digest,
    }
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields, rename_all = "kebab-case")]
    struct Identity {
        docker_reference: String,
    }

    let critical = serde_json::from_slice::<Payload>(payload).ok()?.critical;
    if critical.r#type != LEGACY_TYPE || !digests.contains(&critical.image.docker_manifest_digest) {
        return None;
    }
    let name = Some(critical.identity.docker_reference);
    Some(Claim { name })
}

fn bundle_claim(payload: &[u8], digests: &[Digest]) -> Option<Claim> {
    let statement: Value = serde_json::from_slice(payload).ok()?;
    if statement["predicateType"] != SIGNATURE_PREDICATE {
        return None;
    }
    for subject in statement["subject"].as_array()? {
        let is_named = |digest: &Digest| subject["digest"][digest.algorithm_name()] == digest.hex();
        if digests.iter().any(is_named) {
            return Some(Claim { name: None });
        }
    }
    None
}
