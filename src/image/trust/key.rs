//! The public keys that a policy names.

use anyhow::{Context, Result, ensure};
use aws_lc_rs::signature::{self, ParsedPublicKey, VerificationAlgorithm};
use rustls::pki_types::SubjectPublicKeyInfoDer;
use rustls::pki_types::pem::PemObject;

/// A signature does not say how it was made. For the longer curves, skopeo hashes with SHA-256, and
/// cosign with a longer hash.
const ALGORITHMS: [&dyn VerificationAlgorithm; 7] = [
    &signature::ECDSA_P256_SHA256_ASN1,
    &signature::ECDSA_P384_SHA256_ASN1,
    &signature::ECDSA_P384_SHA384_ASN1,
    &signature::ECDSA_P521_SHA256_ASN1,
    &signature::ECDSA_P521_SHA512_ASN1,
    &signature::RSA_PKCS1_2048_8192_SHA256,
    &signature::ED25519,
];

/// A public key, once for each algorithm that it suits.
pub struct Key(Vec<ParsedPublicKey>);

impl Key {
    /// Reads a key in the form that `cosign generate-key-pair` writes to `cosign.pub`.
    pub fn from_pem(pem: &[u8]) -> Result<Self> {
        let der = SubjectPublicKeyInfoDer::from_pem_slice(pem)
            .ok()
            .context("it has no PUBLIC KEY in PEM")?;
        let mut parsed = Vec::new();
        for algorithm in ALGORITHMS {
            parsed.extend(ParsedPublicKey::new(algorithm, &der).ok());
        }
        ensure!(
            !parsed.is_empty(),
            "it is not a key for RSA, Ed25519, P-256, P-384 or P-521"
        );
        Ok(Self(parsed))
    }

    /// Returns whether this key has made `signature` of `message`.
    pub fn has_signed(&self, message: &[u8], signature: &[u8]) -> bool {
        let mut keys = self.0.iter();
        keys.any(|key| key.verify_sig(message, signature).is_ok())
    }
}
