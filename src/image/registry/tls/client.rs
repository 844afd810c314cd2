//! Loads client certificates, and chooses the one to show to a server.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::SignatureScheme;
use rustls::client::ResolvesClientCert;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use rustls::sign::CertifiedKey;
use x509_cert::Certificate;
use x509_cert::der::{Decode, Encode};

use super::{read_certificates, read_pem};
use crate::image::registry::hosts::ClientPair;

/// A host's client certificates, in the configured order.
#[derive(Debug)]
pub struct ClientCertificates(Vec<Identity>);

/// A certificate chain with its private key.
#[derive(Debug)]
struct Identity {
    certified: Arc<CertifiedKey>,
    /// The issuer of each certificate in its chain, in DER.
    issuers: Vec<Vec<u8>>,
}

impl ClientCertificates {
    /// Reads each pair from the disk, and fails if any cannot be used.
    pub fn load(pairs: &[ClientPair], provider: &CryptoProvider) -> Result<Self> {
        let mut identities = Vec::new();
        for pair in pairs {
            let identity = Identity::load(pair, provider).with_context(|| {
                format!("load the client certificate {}", pair.certificate.display())
            })?;
            identities.push(identity);
        }
        Ok(Self(identities))
    }
}

impl Identity {
    /// Reads a chain and its key. rustls's own loader is not used because it rejects X.509 version
    /// 1, which `openssl x509 -req` produced for a long time.
    fn load(pair: &ClientPair, provider: &CryptoProvider) -> Result<Self> {
        let chain = read_certificates(&pair.certificate)?;
        ensure!(!chain.is_empty(), "it has no certificate in PEM");

        let key = PrivateKeyDer::from_pem_slice(&read_pem(&pair.key)?)
            .with_context(|| format!("find a private key in {}", pair.key.display()))?;
        let key = provider
            .key_provider
            .load_private_key(key)
            .context("use its key")?;

        let mut issuers = Vec::new();
        for (index, der) in chain.iter().enumerate() {
            // A certificate that we cannot parse is left for the server to check.
            let Ok(certificate) = Certificate::from_der(der) else {
                continue;
            };
            let fields = certificate.tbs_certificate;
            if index == 0
                && let Some(public_key) = key.public_key()
                && let Ok(certified_key) = fields.subject_public_key_info.to_der()
            {
                ensure!(
                    *public_key == *certified_key,
                    "the key in {} is not its own",
                    pair.key.display()
                );
            }
            if let Ok(issuer) = fields.issuer.to_der() {
                issuers.push(issuer);
            }
        }
        Ok(Self {
            certified: Arc::new(CertifiedKey::new(chain, key)),
            issuers,
        })
    }

    /// Returns whether a server that accepts these authorities and schemes may accept this chain.
    fn suits(&self, authorities: &[&[u8]], schemes: &[SignatureScheme]) -> bool {
        let is_wanted = authorities.is_empty()
            || self.issuers.is_empty()
            || self
                .issuers
                .iter()
                .any(|issuer| authorities.contains(&issuer.as_slice()));
        is_wanted && self.certified.key.choose_scheme(schemes).is_some()
    }
}

impl ResolvesClientCert for ClientCertificates {
    /// Returns the first certificate that comes from an authority that the server names.
    fn resolve(
        &self,
        authorities: &[&[u8]],
        schemes: &[SignatureScheme],
    ) -> Option<Arc<CertifiedKey>> {
        let identity = self
            .0
            .iter()
            .find(|identity| identity.suits(authorities, schemes))?;
        Some(identity.certified.clone())
    }

    fn has_certs(&self) -> bool {
        !self.0.is_empty()
    }
}
