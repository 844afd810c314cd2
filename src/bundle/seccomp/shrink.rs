//! Rewrites a filter in about a fifth of the instructions.
//!
//! The kernel compiles a filter anew for each start and each exec, in a time that grows with its
//! length. libseccomp tests every call by itself, although neighbouring calls mostly have the same
//! outcome.
//!
//! So the program is run once for each range of architectures and call numbers that it can tell
//! apart, as far as it gets without the call's arguments. Neighbouring ranges with the same outcome
//! are then joined, and the new program finds a range by binary search.

use std::collections::{BTreeSet, HashMap};

// The opcodes of classic BPF that libseccomp writes.
const LOAD: u16 = 0x20;
const AND: u16 = 0x54;
const JUMP: u16 = 0x05;
const IF_EQUAL: u16 = 0x15;
const IF_ABOVE: u16 = 0x25;
const IF_AT_LEAST: u16 = 0x35;
const RETURN: u16 = 0x06;

// The offsets of two fields in the kernel's `seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;

#[derive(Clone, Copy)]
struct Instruction {
    code: u16,
    /// How many instructions a test skips if it is true, and if it is false.
    skips: [u8; 2],
    operand: u32,
}

/// What a filter does with a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum FilterOutcome {
    /// It returns this value.
    Answer(u32),
    /// It needs the call's arguments, and goes on at this index in the original program.
    Resume(usize),
}

/// The first value of each range, in ascending order, with the range's outcome.
type Ranges<T> = Vec<(u32, T)>;

/// Returns an equivalent program, or `None` if this one has anything that libseccomp does not
/// write.
pub fn shrink(bytes: &[u8]) -> Option<Vec<u8>> {
    let original = decode(bytes);
    let number_boundaries = boundaries(&original, NUMBER);
    let architecture_boundaries = boundaries(&original, ARCHITECTURE);
    let by_architecture = ranges(&architecture_boundaries, |architecture| {
        ranges(&number_boundaries, |number| {
            run_without_arguments(&original, architecture, number)
        })
    })?;

    let mut writer = Writer {
        original: &original,
        reversed: Vec::new(),
        written: HashMap::new(),
    };
    let start = writer.branch_on(ARCHITECTURE, &by_architecture, &|writer, by_number| {
        writer.branch_on(NUMBER, by_number, &|writer, outcome| {
            writer.write_outcome(*outcome)
        })
    })?;
    // The program's first instruction must lead to `start`.
    writer.bring_within(0, start)?;
    Some(writer.reversed.iter().rev().flat_map(encode).collect())
}

fn decode(bytes: &[u8]) -> Vec<Instruction> {
    let (chunks, _) = bytes.as_chunks::<8>();
    let mut program = Vec::with_capacity(chunks.len());
    for &[a, b, if_true, if_false, c, d, e, f] in chunks {
        program.push(Instruction {
            code: u16::from_ne_bytes([a, b]),
            skips: [if_true, if_false],
            operand: u32::from_ne_bytes([c, d, e, f]),
        });
    }
    program
}

fn encode(instruction: &Instruction) -> [u8; 8] {
    let [a, b] = instruction.code.to_ne_bytes();
    let [if_true, if_false] = instruction.skips;
    let [c, d, e, f] = instruction.operand.to_ne_bytes();
    [a, b, if_true, if_false, c, d, e, f]
}

/// Returns zero, and each value of a field at which the result of some test of it may change.
fn boundaries(program: &[Instruction], field: u32) -> BTreeSet<u32> {
    let mut boundaries = BTreeSet::from([0]);
    // These are the instructions that can be reached with the field loaded. Jumps only go forward,
    // so one pass finds them all.
    let mut reached = BTreeSet::new();

    for (index, instruction) in program.iter().enumerate() {
        let operand = instruction.operand;
        let next = index + 1;
        match instruction.code {
            LOAD if operand == field => {
                reached.insert(next);
            }
            JUMP if reached.contains(&index) => {
                reached.insert(next + operand as usize);
            }
            IF_EQUAL | IF_ABOVE | IF_AT_LEAST if reached.contains(&index) => {
                boundaries.extend([operand, operand.saturating_add(1)]);
                reached.extend(instruction.skips.map(|skip| next + usize::from(skip)));
            }
            _ => {}
        }
    }
    boundaries
}

/// Finds the outcome at each boundary, and joins neighbouring ranges that have the same one.
fn ranges<T: PartialEq>(
    boundaries: &BTreeSet<u32>,
    outcome_at: impl Fn(u32) -> Option<T>,
) -> Option<Ranges<T>> {
    let mut ranges = Vec::new();
    for &first in boundaries {
        ranges.push((first, outcome_at(first)?));
    }
    ranges.dedup_by(|(_, later), (_, earlier)| later == earlier);
    Some(ranges)
}

fn run_without_arguments(
    program: &[Instruction],
    architecture: u32,
    number: u32,
) -> Option<FilterOutcome> {
    let read_field = |field| match field {
        ARCHITECTURE => Some(architecture),
        NUMBER => Some(number),
        _ => None,
    };
    run(program, read_field, false)
}

/// Runs a program until it answers, or loads a field for which `read_field` has no value.
///
/// Unless `may_mask` is set, a program that masks a value gives `None`. The outcome for one masked
/// value says nothing about the rest of its range.
fn run(
    program: &[Instruction],
    read_field: impl Fn(u32) -> Option<u32>,
    may_mask: bool,
) -> Option<FilterOutcome> {
    let mut index = 0;
    let mut value = 0;
    loop {
        let Instruction {
            code,
            skips: [if_true, if_false],
            operand,
        } = *program.get(index)?;
        let branch = |condition: bool| usize::from(if condition { if_true } else { if_false });

        let skip = match code {
            RETURN => return Some(FilterOutcome::Answer(operand)),
            LOAD => {
                let Some(loaded) = read_field(operand) else {
                    return Some(FilterOutcome::Resume(index));
                };
                value = loaded;
                0
            }
            AND if may_mask => {
                value &= operand;
                0
            }
            JUMP => operand.try_into().ok()?,
            IF_EQUAL => branch(value == operand),
            IF_ABOVE => branch(value > operand),
            IF_AT_LEAST => branch(value >= operand),
            _ => return None,
        };
        index += 1 + skip;
    }
}

/// Identifies an instruction of the new program by the number of instructions after it.
type Label = usize;

/// Writes the new program. Jumps only go forward, so it is written from its end. A method that
/// writes returns the label at which its instructions begin.
struct Writer<'a> {
    original: &'a [Instruction],
    reversed: Vec<Instruction>,
    /// Where the instructions for each outcome begin, so that they can be shared.
    written: HashMap<FilterOutcome, Label>,
}

/// A function that writes the instructions for one range.
type WriteRange<'a, T> = &'a dyn Fn(&mut Writer<'_>, &T) -> Option<Label>;

impl Writer<'_> {
    fn push(&mut self, code: u16, skips: [u8; 2], operand: u32) -> Label {
        self.reversed.push(Instruction {
            code,
            skips,
            operand,
        });
        self.reversed.len() - 1
    }

    /// Returns how many instructions the next one to be written must skip to reach `label`.
    fn distance(&self, label: Label) -> usize {
        self.reversed.len() - 1 - label
    }

    /// Returns a label that has the same effect as `label`, and is at most `max_distance` away. If
    /// need be, it writes a jump or a copy of a return.
    fn bring_within(&mut self, max_distance: usize, label: Label) -> Option<Label> {
        let target = self.reversed[label];
        let distance = self.distance(label);
        if distance <= max_distance {
            return Some(label);
        }

        if target.code == RETURN {
            let copy = self.push(RETURN, [0; 2], target.operand);
            self.written
                .insert(FilterOutcome::Answer(target.operand), copy);
            return Some(copy);
        }
        Some(self.push(JUMP, [0; 2], distance.try_into().ok()?))
    }

    /// Writes an instruction that does not jump, after which the program goes on at `next`.
    fn write_before(&mut self, next: Label, code: u16, operand: u32) -> Option<Label> {
        self.bring_within(0, next)?;
        Some(self.push(code, [0; 2], operand))
    }

    fn write_test(
        &mut self,
        code: u16,
        operand: u32,
        if_true: Label,
        if_false: Label,
    ) -> Option<Label> {
        // A test can skip 255 instructions, and the second call here may add one.
        let if_true = self.bring_within(254, if_true)?;
        let if_false = self.bring_within(254, if_false)?;
        let skips = [
            self.distance(if_true).try_into().ok()?,
            self.distance(if_false).try_into().ok()?,
        ];
        Some(self.push(code, skips, operand))
    }

    /// Writes a load of `field` and a search for its range. A single range needs no load.
    fn branch_on<T>(
        &mut self,
        field: u32,
        ranges: &[(u32, T)],
        write_range: WriteRange<'_, T>,
    ) -> Option<Label> {
        let search = self.write_search(ranges, write_range)?;
        if ranges.len() == 1 {
            Some(search)
        } else {
            self.write_before(search, LOAD, field)
        }
    }

    /// Writes a binary search for the range of the value that is loaded.
    fn write_search<T>(
        &mut self,
        ranges: &[(u32, T)],
        write_range: WriteRange<'_, T>,
    ) -> Option<Label> {
        if let [(_, only)] = ranges {
            return write_range(self, only);
        }

        let (lower, upper) = ranges.split_at(ranges.len() / 2);
        let if_upper = self.write_search(upper, write_range)?;
        let if_lower = self.write_search(lower, write_range)?;
        let (upper_start, _) = upper.first()?;
        self.write_test(IF_AT_LEAST, *upper_start, if_upper, if_lower)
    }

    /// Writes the instructions for an outcome, unless they are there already. The part of the
    /// original that depends on arguments is copied as it is.
    fn write_outcome(&mut self, outcome: FilterOutcome) -> Option<Label> {
        if let Some(label) = self.written.get(&outcome) {
            return Some(*label);
        }

        let label = match outcome {
            FilterOutcome::Answer(answer) => self.push(RETURN, [0; 2], answer),
            FilterOutcome::Resume(index) => {
                let instruction = *self.original.get(index)?;
                if instruction.code == RETURN {
                    return self.write_outcome(FilterOutcome::Answer(instruction.operand));
                }
                self.copy_instruction(instruction, index)?
            }
        };
        self.written.insert(outcome, label);
        Some(label)
    }

    /// Copies an instruction that is at `index` in the original, with all that can follow it.
    fn copy_instruction(&mut self, instruction: Instruction, index: usize) -> Option<Label> {
        let Instruction {
            code,
            skips,
            operand,
        } = instruction;
        let after_skipping = |skip: usize| FilterOutcome::Resume(index + 1 + skip);
        match code {
            JUMP => self.write_outcome(after_skipping(operand.try_into().ok()?)),
            LOAD | AND => {
                let next = self.write_outcome(after_skipping(0))?;
                self.write_before(next, code, operand)
            }
            IF_EQUAL | IF_ABOVE | IF_AT_LEAST => {
                let if_true = self.write_outcome(after_skipping(skips[0].into()))?;
                let if_false = self.write_outcome(after_skipping(skips[1].into()))?;
                self.write_test(code, operand, if_true, if_false)
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::{compile, default};
    use super::*;
    use crate::support::go::Reader;

    #[test]
    fn every_call_gets_the_answer_that_libseccomp_gives_it() {
        let mut random = fastrand::Rng::with_seed(1);
        let names = [
            "read",
            "socket",
            "connect",
            "personality",
            "mount",
            "clone3",
            "kill",
            "shmget",
            "openat",
        ];
        let mut rule = |name| {
            let op = random
                .choice(["EQ", "NE", "LT", "GE", "MASKED_EQ"])
                .unwrap();
            let args = [json!({
                "index": random.u32(..3),
                "value": random.u64(..8),
                "valueTwo": 1,
                "op": format!("SCMP_CMP_{op}"),
            })];
            json!({
                "names": [name],
                "action": "SCMP_ACT_ERRNO",
                "errnoRet": random.u32(1..9),
                "args": args[..random.usize(..=1)],
            })
        };
        let random_profiles = (0..10)
            .map(|_| json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": names.map(&mut rule)}));
        let profiles: Vec<_> = random_profiles
            .map(|json| Reader::new("x").json_value(&json).unwrap())
            .chain([default::profile(&[])])
            .collect();

        for profile in &profiles {
            let bytes = compile::unshrunk_program(profile, "x").unwrap();
            let long = decode(&bytes);
            let short = decode(&shrink(&bytes).unwrap());
            assert!(
                long.len() < 500 || short.len() * 3 < long.len(),
                "{} of {}",
                short.len(),
                long.len()
            );
            let constants: Vec<_> = long
                .iter()
                .map(|instruction| instruction.operand)
                .chain(0..8)
                .collect();
            // The large constants include the 64-bit architectures. A wrong architecture, x86 and
            // ARM are added to them.
            let mut architectures: BTreeSet<_> = constants
                .iter()
                .copied()
                .filter(|constant| *constant > 0x4000_0300)
                .collect();
            architectures.extend([7, 0x4000_0003, 0x4000_0028]);
            for architecture in architectures {
                for number in (0..1100).chain(0x4000_0000..0x4000_0300).chain([u32::MAX]) {
                    for _ in 0..3 {
                        let mut fields = [0; 16].map(|_| {
                            if random.bool() {
                                random.u32(..2)
                            } else {
                                *random.choice(&constants).unwrap()
                            }
                        });
                        fields[0] = number;
                        fields[1] = architecture;
                        let answer = |program| {
                            run(program, |field| Some(fields[field as usize / 4]), true).unwrap()
                        };
                        assert_eq!(answer(&short), answer(&long), "{fields:x?}");
                    }
                }
            }
        }
    }
}
