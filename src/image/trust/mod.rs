//! Decides whether the operator's signature policy allows an image.
//!
//! The policy is checked at the pull, and again when an app is created, because kubelet does not
//! pull an image that is on the node. So the store keeps each image's signatures as [`Evidence`].

mod identity;
mod key;
mod policy;
mod signature;

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;

use anyhow::{Context, Result};
use protocol::error::{Code, ContextWithCode};
use serde::{Deserialize, Serialize};

use self::identity::SignedIdentity;
use self::key::Key;
use self::policy::{Policy, Requirement};
pub use self::signature::Signature;
use super::{Digest, Reference};

/// How many signatures are kept for an image in one repository.
const MAX_SIGNATURES: usize = 32;

/// The error for an image that the policy does not allow.
#[derive(Debug)]
pub struct Untrusted(String);

impl fmt::Display for Untrusted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Untrusted {}

/// What a registry had to show for an image. None of it is taken on trust.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Evidence {
    /// The digests that lead to the image: its index's, if it has one, and its manifest's.
    pub digests: Vec<Digest>,
    signatures: Vec<Signature>,
}

impl Evidence {
    /// Returns evidence that has no signatures yet.
    pub fn new(digests: Vec<Digest>) -> Self {
        Self {
            digests,
            signatures: Vec::new(),
        }
    }

    /// Adds what a later pull of the same digest has found, and returns whether anything was new.
    /// The older signatures stay, since they may be for another tag.
    pub fn merge(&mut self, mut newer: Self) -> bool {
        newer
            .signatures
            .retain(|new| !self.signatures.contains(new));
        if newer.signatures.is_empty() {
            return false;
        }
        newer.signatures.append(&mut self.signatures);
        newer.signatures.truncate(MAX_SIGNATURES);
        *self = newer;
        true
    }

    /// Adds those of `found` that claim to sign the image. Those that meet a demand come first, so
    /// that no number of others can push them out.
    pub fn add(&mut self, mut found: Vec<Signature>, name: &Reference, demands: &Demands) {
        found.retain(|signature| signature.claim(&self.digests).is_some());
        self.signatures.append(&mut found);
        for signer in &demands.0 {
            let meets = |signature: &Signature| {
                signer.judge(name, signature, &self.digests) == Some(Ok(()))
            };
            if let Some(index) = self.signatures.iter().position(meets) {
                self.signatures[..=index].rotate_right(1);
            }
        }
        self.signatures.truncate(MAX_SIGNATURES);
    }
}

/// The policy in a file, as it was when it was read.
pub struct SignaturePolicy(Policy);

impl SignaturePolicy {
    /// Reads a file in the format of containers-policy.json(5).
    pub fn read(file: &Path) -> Result<Self> {
        let policy = Policy::read(file)
            .context_with_code(Code::FailedPrecondition, || "use signature-policy".into())?;
        Ok(Self(policy))
    }

    /// Returns what the policy demands of the image `name`, and reads the keys for that. With no
    /// name, that is its default. Fails with [`Untrusted`] if no signature could help.
    pub fn demands(&self, name: Option<&Reference>) -> Result<Demands> {
        let mut signers = Vec::new();
        for requirement in self.0.requirements_for(name) {
            if let Some(part) = requirement.uncheckable_part() {
                let refusal =
                    format!("the signature policy asks for {part}, which nacelle cannot check");
                return Err(Untrusted(refusal).into());
            }
            match requirement {
                Requirement::InsecureAcceptAnything(_) => {}
                Requirement::SigstoreSigned(sigstore) => {
                    let action = || "use signature-policy".into();
                    let keys = sigstore.read_keys();
                    signers.push(Signer {
                        keys: keys.context_with_code(Code::FailedPrecondition, action)?,
                        identity: sigstore.signed_identity.clone(),
                    });
                }
                _ => return Err(Untrusted("the signature policy rejects it".into()).into()),
            }
        }
        Ok(Demands(signers))
    }

    /// Reads a file and all of its keys, to find a mistake before a pull does. Returns what it asks
    /// for that nacelle cannot check.
    pub fn check_file(file: &Path) -> Result<BTreeSet<&'static str>> {
        let mut uncheckable = BTreeSet::new();
        for requirement in Self::read(file)?.0.all_requirements() {
            uncheckable.extend(requirement.uncheckable_part());
            if let Requirement::SigstoreSigned(sigstore) = requirement {
                sigstore.read_keys().context("use signature-policy")?;
            }
        }
        Ok(uncheckable)
    }
}

/// The signatures that one image must have.
#[derive(Default)]
pub struct Demands(Vec<Signer>);

/// One signature that is demanded. Any of the keys will do.
struct Signer {
    keys: Vec<Key>,
    identity: SignedIdentity,
}

impl Demands {
    /// Returns whether the image needs no signature.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Checks that `evidence` has each demanded signature for the image `name`.
    pub fn check(&self, name: &Reference, evidence: &Evidence) -> Result<(), Untrusted> {
        let mut signers = self.0.iter();
        signers.try_for_each(|signer| signer.check(name, evidence).map_err(Untrusted))
    }
}

impl Signer {
    /// Looks for a signature that will do. The error describes the one that came closest.
    fn check(&self, name: &Reference, evidence: &Evidence) -> Result<(), String> {
        let mut problem = if evidence.signatures.is_empty() {
            String::from("it has no signature")
        } else {
            String::from("it has no signature by a key that the signature policy names")
        };
        for signature in &evidence.signatures {
            match self.judge(name, signature, &evidence.digests) {
                Some(Ok(())) => return Ok(()),
                Some(Err(mismatch)) => problem = mismatch,
                None => {}
            }
        }
        Err(problem)
    }

    /// Checks the name in a signature. Returns `None` unless this signer has signed the image.
    fn judge(
        &self,
        name: &Reference,
        signature: &Signature,
        digests: &[Digest],
    ) -> Option<Result<(), String>> {
        if !self.keys.iter().any(|key| signature.is_made_by(key)) {
            return None;
        }
        let claim = signature.claim(digests)?;
        Some(self.identity.check(name, claim.name.as_deref()))
    }
}

/// Returns the error for a stored image whose signatures were never fetched.
pub fn lacks_evidence() -> Untrusted {
    Untrusted("the node has no signature for it, which only a pull fetches".into())
}
