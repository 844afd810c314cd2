//! Which capabilities an app gets.

use anyhow::{Context, Result};
use oci_spec::runtime::{Capabilities, Capability, LinuxCapabilities, LinuxCapabilitiesBuilder};
use rustix::thread::{CapabilitySet, capability_is_in_bounding_set};
use stage1::{failure, refuse};

use super::Security;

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
}

impl Held {
    /// As on a kernel of the pod's own.
    pub fn all() -> Self {
        Self(CapabilitySet::all().iter_names().filter_map(|(name, _)| parse(name).ok()).collect())
    }

    pub fn probe() -> Result<Self> {
        let (mut held, mut missing) = (Capabilities::new(), Vec::new());
        for (name, bit) in CapabilitySet::all().iter_names() {
            match (parse(name), capability_is_in_bounding_set(bit)) {
                (Ok(capability), Ok(true)) => drop(held.insert(capability)),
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
    pub fn grant(&self, security: &Security) -> Result<Granted> {
        let has_all = |names: &[String]| names.iter().any(|name| name.eq_ignore_ascii_case("ALL"));
        let named = |names: &[String]| -> Result<Capabilities> {
            names.iter().filter(|name| !name.eq_ignore_ascii_case("ALL")).map(|name| parse(name)).collect()
        };
        let (add, drop) = (&security.add_capabilities, &security.drop_capabilities);
        let dropped = named(drop)?;
        let ambient = &named(&security.ambient_capabilities)? - &dropped;
        if security.privileged {
            return Ok(Granted { bounding: self.0.clone(), ambient });
        }
        let base = match (has_all(add), has_all(drop)) {
            (_, true) => Capabilities::new(),
            (true, false) => self.0.clone(),
            (false, false) => &Capabilities::from(DEFAULT) & &self.0,
        };
        let bounding = &(&(&base | &named(add)?) | &ambient) - &dropped;
        if let Some(missing) = bounding.difference(&self.0).next() {
            refuse!(FailedPrecondition, "the daemon itself lacks the capability {missing}");
        }
        Ok(Granted { bounding, ambient })
    }
}

impl Granted {
    pub fn to_oci(&self) -> Result<LinuxCapabilities> {
        let sets = LinuxCapabilitiesBuilder::default().inheritable(self.ambient.clone()).ambient(self.ambient.clone());
        let all = || self.bounding.clone();
        sets.bounding(all()).permitted(all()).effective(all()).build().context("build the capability sets")
    }
}

/// In any case, with or without `CAP_`.
pub fn parse(name: &str) -> Result<Capability> {
    let upper = name.to_ascii_uppercase();
    let parsed = upper.strip_prefix("CAP_").unwrap_or(&upper).parse();
    parsed.map_err(|_| failure!(InvalidArgument, "there is no capability {name:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grant(add: &[&str], drop: &[&str]) -> Result<Capabilities> {
        let held = Held(DEFAULT.into_iter().chain([Capability::NetAdmin]).collect());
        let list = |names: &[&str]| names.iter().map(|name| name.to_string()).collect();
        Ok(held
            .grant(&Security { add_capabilities: list(add), drop_capabilities: list(drop), ..Security::default() })?
            .bounding)
    }

    #[test]
    fn names_outrank_all_and_drops_outrank_adds() {
        assert_eq!(grant(&["net_admin"], &["ALL"]).unwrap(), [Capability::NetAdmin].into());
        assert_eq!(grant(&["all"], &["CAP_NET_ADMIN"]).unwrap(), DEFAULT.into());
        assert_eq!(grant(&["ALL", "KILL"], &["ALL", "KILL"]).unwrap(), [].into());
    }

    #[test]
    fn what_cannot_be_given_is_refused() {
        assert_eq!(
            grant(&["SYS_TIME"], &[]).unwrap_err().to_string(),
            "the daemon itself lacks the capability SYS_TIME"
        );
        assert_eq!(grant(&[], &["NET_RWA"]).unwrap_err().to_string(), "there is no capability \"NET_RWA\"");
    }

    #[test]
    fn the_spec_and_the_engine_agree_on_every_name() {
        for (name, _) in CapabilitySet::all().iter_names() {
            assert_eq!(parse(name).unwrap().to_string(), name);
        }
    }
}
