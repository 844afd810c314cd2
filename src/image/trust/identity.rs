//! A policy's `signedIdentity`, which says what name a signature must have been made for.

use anyhow::{Result, ensure};
use serde::Deserialize;

use crate::image::Reference;
use crate::image::reference::Version;

/// How the name in a signature must relate to the name that is being pulled.
#[derive(Clone, Default, Deserialize)]
#[serde(tag = "type", deny_unknown_fields)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum SignedIdentity {
    /// This is `matchRepoDigestOrExact`, except that it accepts a signature that names no image.
    #[default]
    #[serde(skip)]
    Unstated,
    MatchExact {},
    MatchRepoDigestOrExact {},
    MatchRepository {},
    ExactReference {
        docker_reference: String,
    },
    ExactRepository {
        docker_repository: String,
    },
    RemapIdentity {
        prefix: String,
        signed_prefix: String,
    },
}

impl SignedIdentity {
    /// Checks the names that the policy gives.
    pub fn check_fields(&self) -> Result<()> {
        match self {
            Self::ExactReference { docker_reference } => {
                docker_reference.parse::<Reference>()?;
                ensure!(
                    has_version(docker_reference),
                    "dockerReference has neither a tag nor a digest"
                );
            }
            Self::ExactRepository { docker_repository } => {
                docker_repository.parse::<Reference>()?;
            }
            Self::RemapIdentity {
                prefix,
                signed_prefix,
            } => {
                for text in [prefix, signed_prefix] {
                    let is_prefix = format!("{text}/name").parse::<Reference>().is_ok();
                    ensure!(
                        is_prefix,
                        "{text:?} is not a host, a namespace or a repository"
                    );
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Checks the name that a signature has, if it has one. The error is for the user.
    pub fn check(&self, name: &Reference, signed: Option<&str>) -> Result<(), String> {
        let kind = self.kind();
        let Some(signed) = signed else {
            return match self {
                Self::Unstated | Self::MatchRepository {} => Ok(()),
                _ => Err(format!(
                    "its signature is a bundle, which names no image, so {kind} cannot be checked"
                )),
            };
        };
        if self.accepts(name, signed) == Some(true) {
            return Ok(());
        }

        let mut mismatch = format!("its signature is for {signed:?}, which {kind} does not accept");
        if !has_version(signed) && (Self::MatchRepository {}).accepts(name, signed) == Some(true) {
            mismatch += "; a signature that names no tag needs the signedIdentity matchRepository";
        }
        Err(mismatch)
    }

    /// Returns `None` if one of the names cannot be read.
    fn accepts(&self, name: &Reference, signed_text: &str) -> Option<bool> {
        let signed: Reference = signed_text.parse().ok()?;
        let is_exactly = |wanted: &Reference| has_version(signed_text) && signed == *wanted;
        let is_in_repository =
            |wanted: &Reference| signed.full_repository() == wanted.full_repository();
        let is_usual_match = |wanted: &Reference| match wanted.version {
            Version::Tag(_) => is_exactly(wanted),
            Version::Digest(_) => has_version(signed_text) && is_in_repository(wanted),
        };

        Some(match self {
            Self::MatchExact {} => is_exactly(name),
            Self::Unstated | Self::MatchRepoDigestOrExact {} => is_usual_match(name),
            Self::MatchRepository {} => is_in_repository(name),
            Self::ExactReference { docker_reference } => {
                is_exactly(&docker_reference.parse().ok()?)
            }
            Self::ExactRepository { docker_repository } => {
                is_in_repository(&docker_repository.parse().ok()?)
            }
            Self::RemapIdentity {
                prefix,
                signed_prefix,
            } => is_usual_match(&remap(name, prefix, signed_prefix)?),
        })
    }

    fn kind(&self) -> &'static str {
        match self {
            Self::MatchExact {} => "matchExact",
            Self::Unstated | Self::MatchRepoDigestOrExact {} => "matchRepoDigestOrExact",
            Self::MatchRepository {} => "matchRepository",
            Self::ExactReference { .. } => "exactReference",
            Self::ExactRepository { .. } => "exactRepository",
            Self::RemapIdentity { .. } => "remapIdentity",
        }
    }
}

/// Returns whether a name has a tag or a digest written in it.
fn has_version(name: &str) -> bool {
    name.rsplit('/').next().unwrap_or(name).contains(':')
}

/// Replaces the start of `name`, if whole components of it are `prefix`.
fn remap(name: &Reference, prefix: &str, signed_prefix: &str) -> Option<Reference> {
    let repository = name.full_repository();
    match repository.strip_prefix(prefix) {
        Some(rest) if rest.is_empty() || rest.starts_with('/') => Some(Reference {
            version: name.version.clone(),
            ..format!("{signed_prefix}{rest}").parse().ok()?
        }),
        _ => Some(name.clone()),
    }
}
