//! Users, groups and the five capability sets.

use anyhow::{Context, Result};
use nix::sys::prctl;
use nix::unistd::{Gid, Uid, setgroups, setresgid, setresuid};
use oci_spec::runtime::{Capabilities, LinuxCapabilities, Process};
use rustix::io::Errno;
use rustix::thread::{
    CapabilitySet, CapabilitySets, clear_ambient_capability_set,
    configure_capability_in_ambient_set, remove_capability_from_bounding_set, set_capabilities,
};

/// Takes on the process's identity. `until_exec` is held besides; an exec computes the permitted and effective sets
/// afresh from the other three, so the program never has it.
pub fn assume(process: &Process, until_exec: CapabilitySet) -> Result<()> {
    let set = |which: fn(&LinuxCapabilities) -> &Option<Capabilities>| {
        to_set(
            process
                .capabilities()
                .as_ref()
                .and_then(|sets| which(sets).as_ref()),
        )
    };
    limit_bounding_set(set(LinuxCapabilities::bounding)?)?;

    let user = process.user();
    let (uid, gid) = (Uid::from_raw(user.uid()), Gid::from_raw(user.gid()));
    let groups: Vec<_> = user
        .additional_gids()
        .iter()
        .flatten()
        .copied()
        .map(Gid::from_raw)
        .collect();
    prctl::set_keepcaps(true)?;
    setgroups(&groups).context("set the supplementary groups")?;
    setresgid(gid, gid, gid).with_context(|| format!("become group {gid}"))?;
    setresuid(uid, uid, uid).with_context(|| format!("become user {uid}"))?;
    // A change of IDs resets this to the host's suid_dumpable.
    prctl::set_dumpable(false)?;

    let sets = CapabilitySets {
        effective: set(LinuxCapabilities::effective)? | until_exec,
        permitted: set(LinuxCapabilities::permitted)? | until_exec,
        inheritable: set(LinuxCapabilities::inheritable)?,
    };
    set_capabilities(None, sets).context("set the capabilities")?;
    clear_ambient_capability_set()?;
    for capability in set(LinuxCapabilities::ambient)?.iter() {
        configure_capability_in_ambient_set(capability, true)
            .context("raise an ambient capability")?;
    }
    if process.no_new_privileges() == Some(true) {
        prctl::set_no_new_privs().context("forbid new privileges")?;
    }
    Ok(())
}

pub fn drop_all() -> Result<()> {
    let none = CapabilitySet::empty();
    limit_bounding_set(none)?;
    set_capabilities(
        None,
        CapabilitySets {
            effective: none,
            permitted: none,
            inheritable: none,
        },
    )?;
    Ok(prctl::set_no_new_privs()?)
}

/// Goes by number, so that capabilities newer than this program are dropped too.
fn limit_bounding_set(keep: CapabilitySet) -> Result<()> {
    let all = (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
    for capability in all.filter(|capability| !keep.contains(*capability)) {
        match remove_capability_from_bounding_set(capability) {
            Err(Errno::INVAL) => break,
            dropped => dropped.context("limit the bounding set")?,
        }
    }
    Ok(())
}

fn to_set(names: Option<&Capabilities>) -> Result<CapabilitySet> {
    let bit = |name| {
        CapabilitySet::from_name(&format!("{name}"))
            .with_context(|| format!("unknown capability {name}"))
    };
    names.into_iter().flatten().map(bit).collect()
}
