//! The guest's part in a resize: it takes new memory and processors into use, and refuses to lose
//! memory that it needs.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use protocol::bail_with_code;

use super::boot::wait_for_device;
use super::modules;
use crate::kvm::messages::{MemoryChange, Size};

/// The memory that must still be available after a shrink, so that the shrink kills nothing.
const RESERVE_MIB: u64 = 16;
/// How far the kernel's total may be from the expected one. It changes a little by itself.
const TOLERANCE_MIB: u64 = 2;

/// Knows what memory the guest has booted with.
#[derive(Default)]
pub struct Resizer {
    /// This is read before the first change.
    boot_mib: Option<u64>,
}

impl Resizer {
    /// Gets ready for a change of the guest's memory, or fails if the guest cannot take it.
    pub fn prepare(&mut self, change: MemoryChange) -> Result<()> {
        if self.boot_mib.is_none() {
            modules::load_balloon()?;
            self.boot_mib = Some(meminfo_mib("MemTotal:")?);
        }
        if change.plugs {
            use_new_memory_at_once().context("set how new memory is used")?;
            modules::load_driver(modules::MEMORY, "virtio_mem")?;
        }

        let spare = meminfo_mib("MemAvailable:")?.saturating_sub(RESERVE_MIB);
        if change.takes_mib > spare {
            bail_with_code!(
                FailedPrecondition,
                "the guest would have to give up {} MiB of memory, and can spare only {spare} MiB",
                change.takes_mib
            );
        }
        Ok(())
    }

    /// Returns once the guest uses the memory and the processors of `size`.
    pub fn finish(&self, size: Size) -> Result<()> {
        set_online_processors(size.cpus)?;
        let boot_mib = self.boot_mib.context("the resize was not prepared")?;
        let expected = boot_mib.saturating_add_signed(size.added_mib);
        wait_for_device(|| {
            let total = meminfo_mib("MemTotal:")?;
            ensure!(
                total + TOLERANCE_MIB >= expected,
                "the guest's kernel uses {total} of its {expected} MiB of memory"
            );
            Ok(())
        })
    }
}

/// Has the kernel put new memory online by itself. Only memory that it keeps its own data out of
/// can be taken away again, so as much as is safe becomes such movable memory.
fn use_new_memory_at_once() -> std::io::Result<()> {
    let parameters = Path::new("/sys/module/memory_hotplug/parameters");
    let mut state = "online_movable";
    // Linux 5.15 added this policy. The ratio is of movable to other memory, in percent.
    if parameters.join("online_policy").exists() {
        fs::write(parameters.join("online_policy"), "auto-movable")?;
        fs::write(parameters.join("auto_movable_ratio"), "800")?;
        state = "online";
    }
    fs::write("/sys/devices/system/memory/auto_online_blocks", state)
}

/// Puts the first `count` processors online, and any others offline.
fn set_online_processors(count: u64) -> Result<()> {
    // Processor 0 is always online.
    for number in 1.. {
        let switch = format!("/sys/devices/system/cpu/cpu{number}/online");
        if number < count {
            wait_for_device(|| Ok(fs::write(&switch, "1")?))
                .with_context(|| format!("put processor {number} online"))?;
        } else if Path::new(&switch).exists() {
            fs::write(&switch, "0").with_context(|| format!("take processor {number} offline"))?;
        } else {
            break;
        }
    }
    Ok(())
}

fn meminfo_mib(label: &str) -> Result<u64> {
    let text = fs::read_to_string("/proc/meminfo").context("read /proc/meminfo")?;
    let mut words = text.split_whitespace().skip_while(|word| *word != label);
    let kib = words.nth(1).and_then(|word| word.parse::<u64>().ok());
    Ok(kib.with_context(|| format!("find {label} in /proc/meminfo"))? >> 10)
}
