//! Sets a process's user, groups and five capability sets.

use anyhow::{Context, Result};
use nix::sys::prctl;
use nix::unistd::{Gid, Uid, setgroups, setresgid, setresuid};
use oci_spec::runtime::{Capabilities, LinuxCapabilities, Process};
use rustix::io::Errno;
use rustix::thread::{
    CapabilitySet, CapabilitySets, clear_ambient_capability_set,
    configure_capability_in_ambient_set, remove_capability_from_bounding_set, set_capabilities,
};

/// Takes on the IDs and capabilities that `process` asks for.
///
/// The caller also holds `until_exec`. The program never has those, because an exec computes the
/// permitted and effective sets afresh from the other three.
pub fn apply(process: &Process, until_exec: CapabilitySet) -> Result<()> {
    limit_bounding_set(requested_set(process, LinuxCapabilities::bounding)?)?;
    switch_user(process)?;

    let sets = CapabilitySets {
        effective: requested_set(process, LinuxCapabilities::effective)? | until_exec,
        permitted: requested_set(process, LinuxCapabilities::permitted)? | until_exec,
        inheritable: requested_set(process, LinuxCapabilities::inheritable)?,
    };
    set_capabilities(None, sets).context("set the capabilities")?;

    clear_ambient_capability_set()?;
    for capability in requested_set(process, LinuxCapabilities::ambient)?.iter() {
        configure_capability_in_ambient_set(capability, true)
            .context("raise an ambient capability")?;
    }

    if process.no_new_privileges() == Some(true) {
        prctl::set_no_new_privs().context("forbid new privileges")?;
    }
    Ok(())
}

/// Changes the caller's user and groups, and keeps its permitted capabilities.
fn switch_user(process: &Process) -> Result<()> {
    let user = process.user();
    let uid = Uid::from_raw(user.uid());
    let gid = Gid::from_raw(user.gid());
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

    // A change of IDs resets the dumpable flag to the host's suid_dumpable.
    prctl::set_dumpable(false)?;
    Ok(())
}

/// Drops every capability, and forbids gaining any.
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

/// Drops all but `keep` from the bounding set. It goes by number, so that capabilities newer than
/// this program are dropped too.
fn limit_bounding_set(keep: CapabilitySet) -> Result<()> {
    for bit in 0..u64::BITS {
        let capability = CapabilitySet::from_bits_retain(1 << bit);
        if keep.contains(capability) {
            continue;
        }
        match remove_capability_from_bounding_set(capability) {
            // The kernel has no capability with this number, or a higher one.
            Err(Errno::INVAL) => break,
            dropped => dropped.context("limit the bounding set")?,
        }
    }
    Ok(())
}

/// Returns the one of the process's five sets that `select` picks. A missing set is empty.
fn requested_set(
    process: &Process,
    select: fn(&LinuxCapabilities) -> &Option<Capabilities>,
) -> Result<CapabilitySet> {
    let mut set = CapabilitySet::empty();
    if let Some(sets) = process.capabilities() {
        for name in select(sets).iter().flatten() {
            set |= CapabilitySet::from_name(&name.to_string())
                .with_context(|| format!("unknown capability {name}"))?;
        }
    }
    Ok(set)
}
