//! TLS with one host's settings. Certificates that Go accepts are accepted, where rustls alone would be stricter.

mod client;
mod server;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use rustls::ClientConfig;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use self::client::ClientCertificates;
use self::server::Verifier;
use super::hosts::Host;

/// Reads the disk.
pub fn client_config(host: &Host) -> Result<ClientConfig> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let verifier = Verifier::new(host, provider.signature_verification_algorithms)?;
    let certificates = ClientCertificates::load(&host.client_pairs, &provider)?;
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let builder = builder
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = builder.with_client_cert_resolver(Arc::new(certificates));
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(config)
}

/// The certificates in a PEM file. Damaged blocks, and blocks of other kinds, are skipped.
fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    Ok(CertificateDer::pem_slice_iter(&read_pem(path)?)
        .flatten()
        .collect())
}

fn read_pem(path: &Path) -> Result<Vec<u8>> {
    let content = std::fs::read(path).with_context(|| format!("read {}", path.display()))?;
    Ok(content
        .strip_prefix("\u{feff}".as_bytes())
        .unwrap_or(&content)
        .to_vec())
}
