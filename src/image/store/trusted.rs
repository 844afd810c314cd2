//! Checks an image that is on the node against the signature policy.

use anyhow::{Context, Result};

use super::{ImageEntry, Images};
use crate::image::Reference;
use crate::image::reference::Version;
use crate::image::trust::{self, Demands, SignaturePolicy};

impl Images {
    /// Returns what the policy demands of an image that is to be pulled. It reads the disk.
    pub(in crate::image) fn demands_for(&self, name: &Reference) -> Result<Demands> {
        match &self.pull_settings.signature_policy {
            Some(file) => SignaturePolicy::read(file)?.demands(Some(name)),
            None => Ok(Demands::default()),
        }
    }

    /// Fails unless the policy lets an app use `entry` under the name that its author wrote. It
    /// reads the disk.
    ///
    /// If the image is not from that name's repository, the name is an ID or the like. Then the
    /// policy must allow one of the image's own names.
    pub fn check_trust(&self, entry: &ImageEntry, written: &str) -> Result<()> {
        let Some(file) = &self.pull_settings.signature_policy else {
            return Ok(());
        };
        let policy = SignaturePolicy::read(file)?;

        let mut names = entry.references();
        if let Ok(written) = written.parse::<Reference>()
            && entry.is_from(&written)
        {
            names = vec![written];
        }

        let mut first_refusal = None;
        for name in &names {
            match check_name(&policy, entry, name) {
                Ok(()) => return Ok(()),
                Err(error) => first_refusal.get_or_insert(error.context(format!("use {name}"))),
            };
        }
        match first_refusal {
            Some(error) => Err(error),
            None => check_nameless(&policy).with_context(|| format!("use {}", entry.image.id)),
        }
    }
}

fn check_name(policy: &SignaturePolicy, entry: &ImageEntry, name: &Reference) -> Result<()> {
    let demands = policy.demands(Some(name))?;
    if demands.is_empty() {
        return Ok(());
    }

    let mut refusal = trust::lacks_evidence();
    for (pulled_as, evidence) in entry.evidence.iter() {
        let pulled_as: Reference = pulled_as.parse()?;
        let applies = match name.version {
            Version::Tag(_) => pulled_as.full_repository() == name.full_repository(),
            Version::Digest(_) => pulled_as == *name,
        };
        if applies {
            match demands.check(name, evidence) {
                Ok(()) => return Ok(()),
                Err(untrusted) => refusal = untrusted,
            }
        }
    }
    Err(refusal.into())
}

fn check_nameless(policy: &SignaturePolicy) -> Result<()> {
    if !policy.demands(None)?.is_empty() {
        return Err(trust::lacks_evidence().into());
    }
    Ok(())
}
