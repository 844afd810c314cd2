//! Restricts a cgroup to the devices that its rules allow.

use std::os::fd::AsFd;

use anyhow::{Context, Result};
use oci_spec::runtime::{LinuxDeviceCgroup, LinuxDeviceType};
use protocol::bail_with_code;

use super::{Cgroup, write};
use crate::paths;
use crate::sys::bpf::{DeviceFilter, Instruction};

/// How many filters are shared at most. Nearly all apps have the same one, which comes early.
const MAX_SHARED: usize = 16;

/// Devices that may be used. A number that is `None` matches any.
struct Allowed {
    block: bool,
    major: Option<i32>,
    minor: Option<i32>,
    access: String,
}

/// Filters that stay loaded, so that the kernel need not verify one again for each app.
#[derive(Default)]
pub struct SharedFilters(Vec<SharedFilter>);

struct SharedFilter {
    program: Vec<Instruction>,
    id: u32,
    _keeps_it_loaded: DeviceFilter,
}

impl SharedFilters {
    /// Returns the ID of a loaded filter for `rules`. There is none if they allow everything, if
    /// too many are loaded, or after an error, which [`Cgroup::restrict_devices`] will meet again.
    pub fn id_for(&mut self, rules: &[LinuxDeviceCgroup]) -> Option<u32> {
        let program = compile(&allowed_by(rules).ok()??).ok()?;
        if let Some(shared) = self.0.iter().find(|shared| shared.program == program) {
            return Some(shared.id);
        }
        if self.0.len() == MAX_SHARED {
            return None;
        }

        let filter = DeviceFilter::load(&program).ok()?;
        let id = filter.id().ok()?;
        self.0.push(SharedFilter {
            program,
            id,
            _keeps_it_loaded: filter,
        });
        Some(id)
    }
}

impl Cgroup {
    /// Applies `rules`, which either deny everything and then allow some devices, or allow
    /// everything. `shared_id` is what [`SharedFilters::id_for`] has returned for them.
    pub fn restrict_devices(
        &self,
        rules: &[LinuxDeviceCgroup],
        shared_id: Option<u32>,
    ) -> Result<()> {
        let Some(allowed) = allowed_by(rules)? else {
            return Ok(());
        };
        // Prefer v2 where both are mounted, because systemd may move processes around in v1's
        // hierarchy.
        if let Some(v2) = self.v2() {
            let dir = paths::open_dir(self.dir_in(v2)).context("open the cgroup")?;
            // A shared filter may have gone with the process that loaded it.
            let filter = match shared_id.map(DeviceFilter::open) {
                Some(Ok(shared)) => shared,
                _ => DeviceFilter::load(&compile(&allowed)?).context("load the device filter")?,
            };
            return filter
                .attach(dir.as_fd())
                .context("attach the device filter");
        }

        let dir = self
            .v1_dir("devices")
            .context("deny devices: the devices controller is not mounted")?;
        write(&dir.join("devices.deny"), "a").context("deny all devices")?;
        for device in allowed {
            let number = |number: Option<i32>| {
                number.map_or_else(|| "*".into(), |number| number.to_string())
            };
            let kind = if device.block { 'b' } else { 'c' };
            let rule = format!(
                "{kind} {}:{} {}",
                number(device.major),
                number(device.minor),
                device.access
            );
            write(&dir.join("devices.allow"), &rule)
                .with_context(|| format!("allow the device {rule}"))?;
        }
        Ok(())
    }
}

/// Returns whether `rule` allows devices of every type.
pub fn allows_everything(rule: &LinuxDeviceCgroup) -> bool {
    rule.allow() && rule.typ().is_none_or(|kind| kind == LinuxDeviceType::A)
}

/// Returns the devices that `rules` allow, or `None` if they allow all devices.
fn allowed_by(rules: &[LinuxDeviceCgroup]) -> Result<Option<Vec<Allowed>>> {
    let mut allowed = Vec::new();
    for rule in rules.iter().skip_while(|rule| !rule.allow()) {
        if allows_everything(rule) {
            return Ok(None);
        }
        if !rule.allow() {
            bail_with_code!(
                InvalidArgument,
                "a rule that denies a device may not follow one that allows any"
            );
        }
        allowed.push(Allowed {
            block: rule.typ() == Some(LinuxDeviceType::B),
            major: device_number(rule.major())?,
            minor: device_number(rule.minor())?,
            access: rule.access().clone().unwrap_or_else(|| "rwm".into()),
        });
    }
    Ok(Some(allowed))
}

/// Converts a rule's major or minor number. One that is missing or negative matches any device.
fn device_number(number: Option<i64>) -> Result<Option<i32>> {
    match number {
        Some(number) if number >= 0 => Ok(Some(i32::try_from(number)?)),
        _ => Ok(None),
    }
}

/// Builds the eBPF filter, which has one block of tests for each device. A mismatch jumps to the
/// next block, and reaching the end of a block allows the access.
fn compile(allowed: &[Allowed]) -> Result<Vec<Instruction>> {
    const LOAD_WORD: u8 = 0x61;
    const AND: u8 = 0x57;
    const SHIFT_RIGHT: u8 = 0x77;
    const SET: u8 = 0xb7;
    const JUMP_IF_UNEQUAL: u8 = 0x55;
    const JUMP_IF_ANY_BIT: u8 = 0x45;
    const EXIT: u8 = 0x95;

    // The registers that the program uses.
    let [result, request, kind, access, major, minor] = [0, 1, 2, 3, 4, 5];
    let answer = |value| {
        [
            Instruction::new(SET, result, 0, 0, value),
            Instruction::new(EXIT, 0, 0, 0, 0),
        ]
    };

    // The request is three words: access << 16 | kind, major, minor.
    let mut program = vec![
        Instruction::new(LOAD_WORD, kind, request, 0, 0),
        Instruction::new(AND, kind, 0, 0, 0xffff),
        Instruction::new(LOAD_WORD, access, request, 0, 0),
        Instruction::new(SHIFT_RIGHT, access, 0, 0, 16),
        Instruction::new(LOAD_WORD, major, request, 4, 0),
        Instruction::new(LOAD_WORD, minor, request, 8, 0),
    ];
    for device in allowed {
        let bits = [('m', 1), ('r', 2), ('w', 4)];
        let denied: i32 = bits
            .iter()
            .filter(|(letter, _)| !device.access.contains(*letter))
            .map(|(_, bit)| bit)
            .sum();

        let mut tests = vec![(JUMP_IF_UNEQUAL, kind, if device.block { 1 } else { 2 })];
        if denied != 0 {
            tests.push((JUMP_IF_ANY_BIT, access, denied));
        }
        if let Some(number) = device.major {
            tests.push((JUMP_IF_UNEQUAL, major, number));
        }
        if let Some(number) = device.minor {
            tests.push((JUMP_IF_UNEQUAL, minor, number));
        }

        for (index, &(jump, register, operand)) in tests.iter().enumerate() {
            let rest_of_block = i16::try_from(tests.len() - index + 1)?;
            program.push(Instruction::new(jump, register, 0, rest_of_block, operand));
        }
        program.extend(answer(1));
    }
    program.extend(answer(0));
    Ok(program)
}
