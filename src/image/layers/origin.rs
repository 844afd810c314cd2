//! Where a layer's bytes have come from, which decides who else may have the layer without
//! supplying them.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::image::Digest;

/// Any image can add a blob, so there is a limit.
const MAX_BLOBS: usize = 64;

/// All sources of one layer. It is empty for a layer that was imported, or stored by a release
/// that did not record sources.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    /// Whether any pull has got the layer without showing a secret.
    pub is_public: bool,
    /// Each registry that has sent the layer in return for a secret, with the digest of the blob.
    blobs: BTreeSet<(String, Digest)>,
}

impl Origin {
    /// Returns the origin of a layer that anyone could have fetched.
    pub fn public() -> Self {
        Self {
            is_public: true,
            ..Self::default()
        }
    }

    /// Returns the origin of a layer that was fetched with a secret.
    pub fn private(registry: &str, blob: &Digest) -> Self {
        Self {
            is_public: false,
            blobs: BTreeSet::from([(registry.into(), blob.clone())]),
        }
    }

    /// Returns whether nothing is known.
    pub fn is_unknown(&self) -> bool {
        *self == Self::default()
    }

    /// Returns whether this blob of this registry is known to hold the layer.
    pub fn has_blob(&self, registry: &str, blob: &Digest) -> bool {
        self.blobs.contains(&(registry.into(), blob.clone()))
    }

    /// Adds the sources of `other`.
    pub fn add(&mut self, other: Self) {
        self.is_public |= other.is_public;
        if self.blobs.len() < MAX_BLOBS {
            self.blobs.extend(other.blobs);
        }
    }
}
