//! Which capabilities an app gets.

use anyhow::{Context, Result};
use oci_spec::runtime::{Capabilities, Capability, LinuxCapabilities, LinuxCapabilitiesBuilder};
use protocol::bail_with_code;
use rustix::thread::{CapabilitySet, capability_is_in_bounding_set};

use crate::request::Security;

/// What Docker settled on, and so what images expect.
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

/// Those that the daemon has, and so can give.
pub struct Held(Capabilities);

pub struct Granted {
    pub bounding: Capabilities,
    ambient: Capabilities,
    /// The names in the request that stand for no capability.
    pub unknown: Vec<String>,
}

impl Held {
    /// As on a kernel of the pod's own.
    pub fn all() -> Self {
        Self(
            CapabilitySet::all()
                .iter_names()
                .filter_map(|(name, _)| parse(name))
                .collect(),
        )
    }

    pub fn probe() -> Result<Self> {
        let (mut held, mut missing) = (Capabilities::new(), Vec::new());
        for (name, bit) in CapabilitySet::all().iter_names() {
            match (parse(name), capability_is_in_bounding_set(bit)) {
                (Some(capability), Ok(true)) => drop(held.insert(capability)),
                (_, Ok(false)) => missing.push(name),
                // It is newer than the kernel.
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
                "without SYS_RESOURCE, apps get no lower OOM score and no higher hard rlimit than their supervisor"
            );
        }
        Ok(Self(held))
    }

    /// `ALL` is added, then dropped; then names are added, then dropped.
    ///
    /// Kubernetes' names have no `CAP_` in front. Adding one that has grants nothing, since admission policies do not look
    /// for that spelling. Dropping one does drop it, unless the operator wants it ignored.
    pub fn grant(&self, security: &Security, ignore_prefixed_drops: bool) -> Result<Granted> {
        let has_all = |names: &[String]| names.iter().any(|name| name.eq_ignore_ascii_case("ALL"));
        let mut unknown = Vec::new();
        let mut named = |names: &[String], takes_prefix: bool| {
            let mut found = Capabilities::new();
            for name in names
                .iter()
                .filter(|name| !name.eq_ignore_ascii_case("ALL"))
            {
                match parse(if takes_prefix {
                    without_prefix(name)
                } else {
                    name
                }) {
                    Some(capability) => drop(found.insert(capability)),
                    None => unknown.push(name.clone()),
                }
            }
            found
        };
        let (add, drop) = (&security.add_capabilities, &security.drop_capabilities);
        let added = named(add, false);
        let dropped = named(drop, !ignore_prefixed_drops);
        let ambient = &named(&security.ambient_capabilities, true) - &dropped;
        if security.privileged {
            return Ok(Granted {
                bounding: self.0.clone(),
                ambient,
                unknown,
            });
        }
        let base = match (has_all(add), has_all(drop)) {
            (_, true) => Capabilities::new(),
            (true, false) => self.0.clone(),
            (false, false) => &Capabilities::from(DEFAULT) & &self.0,
        };
        let bounding = &(&(&base | &added) | &ambient) - &dropped;
        if let Some(missing) = bounding.difference(&self.0).next() {
            bail_with_code!(
                FailedPrecondition,
                "the daemon itself lacks the capability {missing}"
            );
        }
        Ok(Granted {
            bounding,
            ambient,
            unknown,
        })
    }
}

impl Granted {
    pub fn to_oci(&self) -> Result<LinuxCapabilities> {
        let sets = LinuxCapabilitiesBuilder::default()
            .inheritable(self.ambient.clone())
            .ambient(self.ambient.clone());
        let all = || self.bounding.clone();
        sets.bounding(all())
            .permitted(all())
            .effective(all())
            .build()
            .context("build the capability sets")
    }
}

/// In any case, and without `CAP_`.
pub fn parse(name: &str) -> Option<Capability> {
    let upper = name.to_ascii_uppercase();
    upper
        .parse()
        .ok()
        .filter(|capability: &Capability| capability.to_string() == upper)
}

/// The name without the `CAP_` that the kernel's spelling has in front, in any case.
pub fn without_prefix(name: &str) -> &str {
    match name.split_at_checked("CAP_".len()) {
        Some((prefix, rest)) if prefix.eq_ignore_ascii_case("CAP_") => rest,
        _ => name,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grant(add: &[&str], drop: &[&str]) -> Result<Capabilities> {
        let held = Held(DEFAULT.into_iter().chain([Capability::NetAdmin]).collect());
        let list = |names: &[&str]| names.iter().map(|name| name.to_string()).collect();
        Ok(held
            .grant(
                &Security {
                    add_capabilities: list(add),
                    drop_capabilities: list(drop),
                    ..Security::default()
                },
                false,
            )?
            .bounding)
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
