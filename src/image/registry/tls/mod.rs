//! Sets up TLS with one host's settings. It accepts the certificates that Go accepts, where rustls
//! alone would be stricter.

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

/// Builds the TLS configuration for `host`. This reads the disk, so it may block.
pub fn client_config(host: &Host) -> Result<ClientConfig> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let verifier = Verifier::new(host, provider.signature_verification_algorithms)?;
    let certificates = ClientCertificates::load(&host.client_pairs, &provider)?;

    let mut config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_client_cert_resolver(Arc::new(certificates));
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(config)
}

/// Returns the certificates in a PEM file. Damaged blocks, and blocks of other kinds, are skipped.
fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let pem = read_pem(path)?;
    Ok(CertificateDer::pem_slice_iter(&pem).flatten().collect())
}

/// Reads a file, and drops its byte order mark if it has one.
fn read_pem(path: &Path) -> Result<Vec<u8>> {
    let content = std::fs::read(path).with_context(|| format!("read {}", path.display()))?;
    Ok(content
        .strip_prefix("\u{feff}".as_bytes())
        .unwrap_or(&content)
        .to_vec())
}
