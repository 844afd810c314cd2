//! Which devices a cgroup may use: none, but for those that a rule allows.

use std::os::fd::AsFd;

use anyhow::{Context, Result};
use oci_spec::runtime::{LinuxDeviceCgroup, LinuxDeviceType};
use protocol::bail_with_code;

use super::{Cgroup, write};
use crate::paths;
use crate::sys::bpf::{self, Instruction};

struct Allowed {
    block: bool,
    major: Option<i32>,
    minor: Option<i32>,
    access: String,
}

impl Cgroup {
    /// Takes a list that denies everything and then allows some devices, or one that allows everything.
    pub fn restrict_devices(&self, rules: &[LinuxDeviceCgroup]) -> Result<()> {
        let Some(allowed) = allowed_by(rules)? else {
            return Ok(());
        };
        // Where both are mounted v2 is the safer: systemd may move processes around in v1's hierarchy.
        if let Some(v2) = self.v2() {
            let dir = paths::open_dir(self.dir_in(v2)).context("open the cgroup")?;
            return bpf::attach_device_filter(dir.as_fd(), &compile(&allowed)?)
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

pub fn allows_everything(rule: &LinuxDeviceCgroup) -> bool {
    rule.allow() && rule.typ().is_none_or(|kind| kind == LinuxDeviceType::A)
}

/// `None` stands for all devices.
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
        let number = |number: Option<i64>| {
            number
                .filter(|number| *number >= 0)
                .map(i32::try_from)
                .transpose()
        };
        allowed.push(Allowed {
            block: rule.typ() == Some(LinuxDeviceType::B),
            major: number(rule.major())?,
            minor: number(rule.minor())?,
            access: rule.access().clone().unwrap_or_else(|| "rwm".into()),
        });
    }
    Ok(Some(allowed))
}

/// One block of tests for each device: any mismatch jumps to the next block, and the end of a block allows.
fn compile(allowed: &[Allowed]) -> Result<Vec<Instruction>> {
    const LOAD_WORD: u8 = 0x61;
    const AND: u8 = 0x57;
    const SHIFT_RIGHT: u8 = 0x77;
    const SET: u8 = 0xb7;
    const JUMP_IF_UNEQUAL: u8 = 0x55;
    const JUMP_IF_ANY_BIT: u8 = 0x45;
    const EXIT: u8 = 0x95;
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
        tests.extend((denied != 0).then_some((JUMP_IF_ANY_BIT, access, denied)));
        tests.extend(device.major.map(|number| (JUMP_IF_UNEQUAL, major, number)));
        tests.extend(device.minor.map(|number| (JUMP_IF_UNEQUAL, minor, number)));
        for (index, &(jump, register, operand)) in tests.iter().enumerate() {
            let rest_of_block = i16::try_from(tests.len() - index + 1)?;
            program.push(Instruction::new(jump, register, 0, rest_of_block, operand));
        }
        program.extend(answer(1));
    }
    program.extend(answer(0));
    Ok(program)
}
