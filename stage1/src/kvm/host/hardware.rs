//! Changes the memory and the processors of a running machine.
//!
//! Memory beyond what the guest has booted with is plugged into a virtio-mem device. That device
//! cannot take away any other, so below that size the balloon does.

use anyhow::{Context, Result};
use serde_json::json;

use super::monitor::Monitor;
use super::qemu::ADDED_MEMORY;
use super::size::Sizes;

/// Moves the guest's memory towards `wanted_mib`, and returns what it has now. Call this until the
/// two agree. The balloon and the device never hold memory at the same time, or the balloon could
/// take pages that are about to be unplugged.
///
/// Each request makes the guest's driver begin again, so the same one is repeated only if `insist`
/// is set.
pub fn steer_memory(
    monitor: &mut Monitor,
    sizes: &Sizes,
    wanted_mib: u64,
    insist: bool,
) -> Result<u64> {
    let boot = sizes.boot.memory_mib << 20;
    let wanted = wanted_mib << 20;
    let can_plug = sizes.max.memory_mib > sizes.boot.memory_mib;

    let mut plugged = 0;
    if can_plug {
        let size = monitor.run("qom-get", json!({"path": ADDED_MEMORY, "property": "size"}))?;
        plugged = size
            .as_u64()
            .context("QEMU gave no size of the added memory")?;
    }
    let balloon = monitor.run("query-balloon", json!({}))?;
    let kept = balloon["actual"]
        .as_u64()
        .context("QEMU gave no size of the balloon")?;

    let to_keep = if plugged == 0 { wanted.min(boot) } else { boot };
    monitor.run("balloon", json!({"value": to_keep}))?;
    if can_plug {
        let to_plug = if kept == boot {
            wanted.saturating_sub(boot)
        } else {
            0
        };
        let mut request = json!({"path": ADDED_MEMORY, "property": "requested-size"});
        if insist || monitor.run("qom-get", request.clone())? != to_plug {
            request["value"] = to_plug.into();
            monitor.run("qom-set", request)?;
        }
    }
    Ok(kept.saturating_add(plugged) >> 20)
}

/// Plugs in processors until the machine has `count`. None is ever unplugged, as one that the guest
/// has taken offline costs nothing.
pub fn add_processors(monitor: &mut Monitor, count: u64) -> Result<()> {
    let answer = monitor.run("query-hotpluggable-cpus", json!({}))?;
    let slots = answer
        .as_array()
        .context("QEMU gave no list of processors")?;
    // QEMU lists the last slot first.
    for slot in slots.iter().rev().take(count.try_into()?) {
        if slot.get("qom-path").is_some() {
            continue;
        }
        let properties = slot["props"].as_object();
        let mut device = properties
            .context("QEMU gave no place for a processor")?
            .clone();
        device.insert("driver".into(), slot["type"].clone());
        monitor.run("device_add", device.into())?;
    }
    Ok(())
}
