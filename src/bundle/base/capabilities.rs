//! Chooses an app's capabilities.

use anyhow::{Context, Result};
use oci_spec::runtime::{Capabilities, Capability, LinuxCapabilities, LinuxCapabilitiesBuilder};
use protocol::bail_with_code;
use rustix::thread::{CapabilitySet, capability_is_in_bounding_set};

use crate::request::Security;

/// Docker's default set, which images expect.
const DEFAULT: [Capability; 14] = [
    Capability::AuditWrite,
    Capability::Chown,
    Capability::DacOverride,
    Capability::Fowner,
    Capability::Fsetid,
    Capability::Kill,
    Capability::Mknod,
    Capability::NetBindService,
    Capability::NetRaw,
    Capability::Setfcap,
    Capability::Setgid,
    Capability::Setpcap,
    Capability::Setuid,
    Capability::SysChroot,
];

/// The capabilities that can be given to apps.
pub struct AvailableCapabilities(Capabilities);

/// The capabilities that one app gets.
pub struct GrantedCapabilities {
    /// The bounding set, which is also the permitted and the effective set.
    pub bounding: Capabilities,
    ambient: Capabilities,
    /// The names in the request that stand for no capability.
    pub unknown: Vec<String>,
}

impl AvailableCapabilities {
    /// Returns every capability, for a pod that has its own kernel.
    pub fn all() -> Self {
        let all = CapabilitySet::all()
            .iter_names()
            .filter_map(|(name, _)| parse(name))
            .collect();
        Self(all)
    }

    /// Returns the capabilities in the daemon's bounding set, and warns of those that it lacks.
    pub fn probe() -> Result<Self> {
        let mut held = Capabilities::new();
        let mut missing = Vec::new();
        for (name, bit) in CapabilitySet::all().iter_names() {
            match (parse(name), capability_is_in_bounding_set(bit)) {
                (Some(capability), Ok(true)) => {
                    held.insert(capability);
                }
                (_, Ok(false)) => missing.push(name),
                // The capability is newer than the kernel.
                _ => {}
            }
        }

        if !missing.is_empty() {
            tracing::warn!(
                "the daemon lacks {}; for apps, \"all capabilities\" means all the others",
                missing.join(", ")
            );
        }
        if !held.contains(&Capability::SysResource) {
            tracing::warn!(
                "without SYS_RESOURCE, apps get no lower OOM score and no higher hard rlimit \
                 than their supervisor"
            );
        }
        Ok(Self(held))
    }

    /// Applies a request to the default set. First `ALL` is added, then `ALL` is dropped, then
    /// single names are added, and last single names are dropped.
    ///
    /// Kubernetes' names have no `CAP_` in front. Adding a name with that prefix grants nothing,
    /// since admission policies do not look for that spelling. Dropping such a name does work,
    /// unless `ignore_prefixed_drops` is set.
    pub fn grant(
        &self,
        security: &Security,
        ignore_prefixed_drops: bool,
    ) -> Result<GrantedCapabilities> {
        let to_add = &security.add_capabilities;
        let to_drop = &security.drop_capabilities;
        let drop_prefix = if ignore_prefixed_drops {
            Prefix::Rejected
        } else {
            Prefix::Accepted
        };

        let mut unknown = Vec::new();
        let added = parse_list(to_add, Prefix::Rejected, &mut unknown);
        let dropped = parse_list(to_drop, drop_prefix, &mut unknown);
        let ambient = parse_list(
            &security.ambient_capabilities,
            Prefix::Accepted,
            &mut unknown,
        );
        let ambient = &ambient - &dropped;
        if security.privileged {
            return Ok(GrantedCapabilities {
                bounding: self.0.clone(),
                ambient,
                unknown,
            });
        }

        let base = if to_drop.iter().any(|name| is_all(name)) {
            Capabilities::new()
        } else if to_add.iter().any(|name| is_all(name)) {
            self.0.clone()
        } else {
            &Capabilities::from(DEFAULT) & &self.0
        };
        let wanted = &(&base | &added) | &ambient;
        let bounding = &wanted - &dropped;
        if let Some(missing) = bounding.difference(&self.0).next() {
            bail_with_code!(
                FailedPrecondition,
                "the daemon itself lacks the capability {missing}"
            );
        }
        Ok(GrantedCapabilities {
            bounding,
            ambient,
            unknown,
        })
    }
}

impl GrantedCapabilities {
    /// Returns the five sets of an OCI spec.
    pub fn to_oci(&self) -> Result<LinuxCapabilities> {
        LinuxCapabilitiesBuilder::default()
            .inheritable(self.ambient.clone())
            .ambient(self.ambient.clone())
            .bounding(self.bounding.clone())
            .permitted(self.bounding.clone())
            .effective(self.bounding.clone())
            .build()
            .context("build the capability sets")
    }
}

/// Whether a name with `CAP_` in front stands for a capability.
#[derive(Clone, Copy)]
enum Prefix {
    Accepted,
    Rejected,
}

/// Parses each name but `ALL`, and appends those that stand for no capability to `unknown`.
fn parse_list(names: &[String], prefix: Prefix, unknown: &mut Vec<String>) -> Capabilities {
    let mut found = Capabilities::new();
    for name in names {
        if is_all(name) {
            continue;
        }
        let parsed = match prefix {
            Prefix::Accepted => parse(without_prefix(name)),
            Prefix::Rejected => parse(name),
        };
        if let Some(capability) = parsed {
            found.insert(capability);
        } else {
            unknown.push(name.clone());
        }
    }
    found
}

fn is_all(name: &str) -> bool {
    name.eq_ignore_ascii_case("ALL")
}

/// Parses a name in upper or lower case. It must not have `CAP_` in front.
pub fn parse(name: &str) -> Option<Capability> {
    let upper = name.to_ascii_uppercase();
    upper
        .parse()
        .ok()
        .filter(|capability: &Capability| capability.to_string() == upper)
}

/// Removes the `CAP_` that the kernel's spelling has in front, in upper or lower case.
pub fn without_prefix(name: &str) -> &str {
    match name.split_at_checked("CAP_".len()) {
        Some((prefix, rest)) if prefix.eq_ignore_ascii_case("CAP_") => rest,
        _ => name,
    }
}

/// Returns whether an admin's `word` names a capability, or all of them.
pub fn is_name(word: &str) -> bool {
    parse(without_prefix(word)).is_some() || word.eq_ignore_ascii_case("ALL")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grant(add: &[&str], drop: &[&str]) -> Result<Capabilities> {
        let available =
            AvailableCapabilities(DEFAULT.into_iter().chain([Capability::NetAdmin]).collect());
        let list = |names: &[&str]| names.iter().map(|name| name.to_string()).collect();
        let security = Security {
            add_capabilities: list(add),
            drop_capabilities: list(drop),
            ..Security::default()
        };
        Ok(available.grant(&security, false)?.bounding)
    }

    #[test]
    fn names_outrank_all_and_drops_outrank_adds() {
        assert_eq!(
            grant(&["net_admin"], &["ALL"]).unwrap(),
            [Capability::NetAdmin].into()
        );
        assert_eq!(grant(&["all"], &["CAP_NET_ADMIN"]).unwrap(), DEFAULT.into());
        assert_eq!(
            grant(&["ALL", "KILL"], &["ALL", "KILL"]).unwrap(),
            [].into()
        );
    }

    #[test]
    fn what_cannot_be_given_is_refused() {
        assert_eq!(
            grant(&["SYS_TIME"], &[]).unwrap_err().to_string(),
            "the daemon itself lacks the capability SYS_TIME"
        );
    }

    #[test]
    fn a_name_that_is_unknown_or_prefixed_grants_nothing() {
        assert_eq!(
            grant(&["NET_RWA", "CAP_NET_ADMIN"], &["ALL", "NET_RWA"]).unwrap(),
            [].into()
        );
    }

    #[test]
    fn the_spec_and_the_engine_agree_on_every_name() {
        for (name, _) in CapabilitySet::all().iter_names() {
            assert_eq!(parse(name).unwrap().to_string(), name);
        }
    }
}
