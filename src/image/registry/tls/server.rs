//! Decides whether to trust a server's certificate.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::Result;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use x509_cert::der::oid::db::rfc5280::{ANY_EXTENDED_KEY_USAGE, ID_KP_SERVER_AUTH};
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::{BasicConstraints, ExtendedKeyUsage, KeyUsage, NameConstraints};
use x509_cert::{Certificate, TbsCertificate, Version};

use super::read_certificates;
use crate::image::registry::hosts::Host;
use crate::support::go;

/// Where distributions keep their bundle of authorities. The first that exists is read.
const SYSTEM_BUNDLES: [&str; 6] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/pki/tls/cacert.pem",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const SYSTEM_DIRS: &str = "/etc/ssl/certs:/etc/pki/tls/certs";

/// Checks servers' certificates against a host's own authorities and the system's.
#[derive(Debug)]
pub struct Verifier {
    skip_verify: bool,
    /// The host's own authorities.
    configured: Vec<CertificateDer<'static>>,
    /// The roots are read on first use, so that a pull without TLS does not pay for them.
    roots: OnceLock<Roots>,
    algorithms: WebPkiSupportedAlgorithms,
}

/// The host's own authorities and the system's.
#[derive(Debug)]
struct Roots {
    certificates: Vec<CertificateDer<'static>>,
    /// The certificates that may sign others. rustls does not check that of a root.
    store: RootCertStore,
}

impl Roots {
    fn load(configured: &[CertificateDer<'static>]) -> Self {
        let mut certificates = system_certificates();
        certificates.extend(configured.iter().cloned());
        certificates.sort_unstable_by(|one, other| one.as_ref().cmp(other.as_ref()));
        certificates.dedup();

        let signers = certificates.iter().filter(|der| {
            Certificate::from_der(der).is_ok_and(|root| may_sign(&root.tbs_certificate))
        });
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(signers.cloned());
        Self {
            certificates,
            store,
        }
    }
}

impl Verifier {
    /// Reads the host's authorities from the disk, and the system's too if they will be needed.
    pub fn new(host: &Host, algorithms: WebPkiSupportedAlgorithms) -> Result<Self> {
        let mut configured = Vec::new();
        for path in &host.authorities {
            configured.extend(read_authorities(path)?);
        }

        let verifier = Self {
            skip_verify: host.skip_verify,
            configured,
            roots: OnceLock::new(),
            algorithms,
        };
        if host.url.scheme() == "https" && !host.skip_verify {
            // Load the roots now, while this thread may block.
            verifier.roots();
        }
        Ok(verifier)
    }

    fn roots(&self) -> &Roots {
        self.roots.get_or_init(|| Roots::load(&self.configured))
    }

    /// Returns whether a certificate is trusted although rustls accepts no chain for it.
    ///
    /// There are two such kinds. One is itself among the roots. The other is signed by a root but
    /// marked as an authority, as is every certificate that `openssl req -x509` makes.
    fn is_trusted_directly(&self, der: &CertificateDer, certificate: &Certificate) -> bool {
        let roots = &self.roots().certificates;
        if roots.iter().any(|root| root == der) {
            return true;
        }
        let mut parsed_roots = roots
            .iter()
            .filter_map(|root| Certificate::from_der(root).ok());
        is_authority(&certificate.tbs_certificate)
            && parsed_roots.any(|root| self.has_signed(&root.tbs_certificate, certificate))
    }

    /// Returns whether `root` has signed `certificate`. A root with name constraints never counts,
    /// because they are not checked here.
    fn has_signed(&self, root: &TbsCertificate, certificate: &Certificate) -> bool {
        let is_unconstrained = matches!(root.get::<NameConstraints>(), Ok(None));
        if root.subject != certificate.tbs_certificate.issuer
            || !may_sign(root)
            || !is_unconstrained
        {
            return false;
        }

        let Ok(message) = certificate.tbs_certificate.to_der() else {
            return false;
        };
        let key = root.subject_public_key_info.subject_public_key.raw_bytes();
        let signature = certificate.signature.raw_bytes();
        self.algorithms
            .all
            .iter()
            .any(|algorithm| algorithm.verify_signature(key, &message, signature).is_ok())
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        der: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if self.skip_verify {
            return Ok(ServerCertVerified::assertion());
        }

        let parsed = ParsedCertificate::try_from(der)?;
        let store = &self.roots().store;
        let chain = verify_server_cert_signed_by_trust_anchor(
            &parsed,
            store,
            intermediates,
            now,
            self.algorithms.all,
        );
        if let Err(error) = chain {
            match Certificate::from_der(der) {
                Ok(certificate) if self.is_trusted_directly(der, &certificate) => {
                    check_dates_and_purpose(&certificate.tbs_certificate, now)?;
                }
                _ => return Err(error),
            }
        }

        verify_server_name(&parsed, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        if self.skip_verify {
            return Ok(HandshakeSignatureValid::assertion());
        }
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        if self.skip_verify {
            return Ok(HandshakeSignatureValid::assertion());
        }
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// Reads a file of authorities, and warns if it has none or if one is malformed.
fn read_authorities(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let certificates = read_certificates(path)?;
    if certificates.is_empty() {
        go::warn_once(&format!(
            "{} has no certificate in PEM, and is ignored",
            path.display()
        ));
    }
    if certificates
        .iter()
        .any(|der| Certificate::from_der(der).is_err())
    {
        go::warn_once(&format!(
            "{} has a malformed certificate, which is ignored",
            path.display()
        ));
    }
    Ok(certificates)
}

fn is_authority(fields: &TbsCertificate) -> bool {
    matches!(fields.get::<BasicConstraints>(), Ok(Some((_, constraints))) if constraints.ca)
}

/// Returns whether a certificate may issue others, by Go's rule. Version 1 always may, because it
/// has no extensions with which to say that it is an authority.
fn may_sign(fields: &TbsCertificate) -> bool {
    let is_for_other_uses =
        matches!(fields.get::<KeyUsage>(), Ok(Some((_, usage))) if !usage.key_cert_sign());
    fields.version == Version::V1 || (is_authority(fields) && !is_for_other_uses)
}

fn check_dates_and_purpose(fields: &TbsCertificate, now: UnixTime) -> Result<(), CertificateError> {
    if now.as_secs() < fields.validity.not_before.to_unix_duration().as_secs() {
        return Err(CertificateError::NotValidYet);
    }
    if now.as_secs() > fields.validity.not_after.to_unix_duration().as_secs() {
        return Err(CertificateError::Expired);
    }

    let Ok(extension) = fields.get::<ExtendedKeyUsage>() else {
        return Err(CertificateError::BadEncoding);
    };
    let Some((_, purposes)) = extension else {
        return Ok(());
    };
    if !purposes.0.contains(&ID_KP_SERVER_AUTH) && !purposes.0.contains(&ANY_EXTENDED_KEY_USAGE) {
        return Err(CertificateError::InvalidPurpose);
    }
    Ok(())
}

/// Reads the system's authorities. As in Go, `SSL_CERT_FILE` replaces only the bundle, and
/// `SSL_CERT_DIR` only the directories.
fn system_certificates() -> Vec<CertificateDer<'static>> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    let bundle = match variable("SSL_CERT_FILE") {
        Some(path) => Some(PathBuf::from(path)),
        None => SYSTEM_BUNDLES
            .iter()
            .map(Path::new)
            .find(|path| path.exists())
            .map(PathBuf::from),
    };
    let mut certificates =
        rustls_native_certs::load_certs_from_paths(bundle.as_deref(), None).certs;

    let dirs = variable("SSL_CERT_DIR").unwrap_or_else(|| SYSTEM_DIRS.into());
    for dir in std::env::split_paths(&dirs) {
        certificates.extend(rustls_native_certs::load_certs_from_paths(None, Some(&dir)).certs);
    }
    certificates
}
