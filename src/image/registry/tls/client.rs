//! The certificates that we can show a server.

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

#[derive(Debug)]
pub struct ClientCertificates(Vec<Identity>);

#[derive(Debug)]
struct Identity {
    certified: Arc<CertifiedKey>,
    /// The issuer of each certificate in its chain, in DER.
    issuers: Vec<Vec<u8>>,
}

impl ClientCertificates {
    pub fn load(pairs: &[ClientPair], provider: &CryptoProvider) -> Result<Self> {
        let mut identities = Vec::new();
        for pair in pairs {
            let action = || format!("load the client certificate {}", pair.certificate.display());
            identities.push(Identity::load(pair, provider).with_context(action)?);
        }
        Ok(Self(identities))
    }
}

impl Identity {
    /// rustls's own loader refuses X.509 version 1, which `openssl x509 -req` long made.
    fn load(pair: &ClientPair, provider: &CryptoProvider) -> Result<Self> {
        let chain = read_certificates(&pair.certificate)?;
        ensure!(!chain.is_empty(), "it has no certificate in PEM");
        let key = PrivateKeyDer::from_pem_slice(&read_pem(&pair.key)?);
        let key = key.with_context(|| format!("find a private key in {}", pair.key.display()))?;
        let key = provider
            .key_provider
            .load_private_key(key)
            .context("use its key")?;

        let mut issuers = Vec::new();
        for (place, der) in chain.iter().enumerate() {
            // It is for the server to judge a certificate that we cannot parse.
            let Ok(Certificate {
                tbs_certificate: fields,
                ..
            }) = Certificate::from_der(der)
            else {
                continue;
            };
            if let (0, Some(public_key), Ok(named)) = (
                place,
                key.public_key(),
                fields.subject_public_key_info.to_der(),
            ) {
                ensure!(
                    *public_key == *named,
                    "the key in {} is not its own",
                    pair.key.display()
                );
            }
            issuers.extend(fields.issuer.to_der().ok());
        }
        Ok(Self {
            certified: Arc::new(CertifiedKey::new(chain, key)),
            issuers,
        })
    }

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
    /// The first that comes from an authority that the server names.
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
