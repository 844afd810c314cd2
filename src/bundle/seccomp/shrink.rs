//! The same filter in a fifth of the instructions. The kernel compiles a filter anew for each start and each exec, in
//! time that goes by its length, and libseccomp tests every call by itself although neighbours mostly fare alike.
//!
//! So the program is run for each range of architectures and numbers that it can tell apart, as far as that goes
//! without the call's arguments. Then the ranges that end alike are joined, and searched by halves.

use std::collections::{BTreeSet, HashMap};

const LOAD: u16 = 0x20;
const AND: u16 = 0x54;
const JUMP: u16 = 0x05;
const IF_EQUAL: u16 = 0x15;
const IF_ABOVE: u16 = 0x25;
const IF_AT_LEAST: u16 = 0x35;
const RETURN: u16 = 0x06;
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;

#[derive(Clone, Copy)]
struct Instruction {
    code: u16,
    skips: [u8; 2],
    operand: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Fate {
    Answer(u32),
    /// It depends on arguments, and goes on with the load at this place in the original.
    Resume(usize),
}

/// Each range's fate, by its first value.
type Ranges<T> = Vec<(u32, T)>;

/// `None` for a program with anything in it that libseccomp does not write.
pub fn shrink(bytes: &[u8]) -> Option<Vec<u8>> {
    let original = decode(bytes);
    let edges = edges_of(&original, NUMBER);
    let by_architecture = ranges(&edges_of(&original, ARCHITECTURE), |architecture| {
        ranges(&edges, |number| {
            let known = |field| match field {
                ARCHITECTURE => Some(architecture),
                NUMBER => Some(number),
                _ => None,
            };
            run(&original, known, false)
        })
    })?;

    let mut writer = Writer {
        original: &original,
        reversed: Vec::new(),
        written: HashMap::new(),
    };
    let start = writer.branch_on(ARCHITECTURE, &by_architecture, &|writer, by_number| {
        writer.branch_on(NUMBER, by_number, &|writer, fate| writer.fate(*fate))
    })?;
    writer.within(0, start)?;
    let encode = |it: &Instruction| {
        [
            &it.code.to_ne_bytes()[..],
            &it.skips,
            &it.operand.to_ne_bytes(),
        ]
        .concat()
    };
    Some(writer.reversed.iter().rev().flat_map(encode).collect())
}

fn decode(bytes: &[u8]) -> Vec<Instruction> {
    let one = |&[a, b, if_true, if_false, c, d, e, f]: &[u8; 8]| Instruction {
        code: u16::from_ne_bytes([a, b]),
        skips: [if_true, if_false],
        operand: u32::from_ne_bytes([c, d, e, f]),
    };
    bytes.as_chunks().0.iter().map(one).collect()
}

/// The values of a field at which some test of it changes its mind.
fn edges_of(program: &[Instruction], field: u32) -> BTreeSet<u32> {
    // The places that can be reached with the field loaded. Jumps only go forward, so one pass finds them all.
    let (mut loaded, mut edges) = (BTreeSet::new(), BTreeSet::from([0]));
    for (
        place,
        &Instruction {
            code,
            skips,
            operand,
        },
    ) in program.iter().enumerate()
    {
        match code {
            LOAD => loaded.extend((operand == field).then_some(place + 1)),
            _ if !loaded.contains(&place) => {}
            JUMP => loaded.extend([place + 1 + operand as usize]),
            IF_EQUAL | IF_ABOVE | IF_AT_LEAST => {
                edges.extend([operand, operand.saturating_add(1)]);
                loaded.extend(skips.map(|skip| place + 1 + usize::from(skip)));
            }
            _ => {}
        }
    }
    edges
}

fn ranges<T: PartialEq>(
    edges: &BTreeSet<u32>,
    fate: impl Fn(u32) -> Option<T>,
) -> Option<Ranges<T>> {
    let mut ranges = edges
        .iter()
        .map(|edge| Some((*edge, fate(*edge)?)))
        .collect::<Option<Vec<_>>>()?;
    ranges.dedup_by(|later, earlier| later.1 == earlier.1);
    Some(ranges)
}

/// Until it answers, or loads a field that is not `known`. A masked value says nothing of its range, hence `may_mask`.
fn run(
    program: &[Instruction],
    known: impl Fn(u32) -> Option<u32>,
    may_mask: bool,
) -> Option<Fate> {
    let (mut place, mut value) = (0, 0);
    loop {
        let Instruction {
            code,
            skips,
            operand,
        } = *program.get(place)?;
        let skip_if = |condition: bool| usize::from(skips[usize::from(!condition)]);
        place += 1 + match code {
            RETURN => return Some(Fate::Answer(operand)),
            LOAD => {
                let Some(loaded) = known(operand) else {
                    return Some(Fate::Resume(place));
                };
                value = loaded;
                0
            }
            AND if may_mask => {
                value &= operand;
                0
            }
            JUMP => operand.try_into().ok()?,
            IF_EQUAL => skip_if(value == operand),
            IF_ABOVE => skip_if(value > operand),
            IF_AT_LEAST => skip_if(value >= operand),
            _ => return None,
        };
    }
}

/// Jumps only go forward, so a program is written from its end. A label is the number of instructions after one.
struct Writer<'a> {
    original: &'a [Instruction],
    reversed: Vec<Instruction>,
    written: HashMap<Fate, usize>,
}

type Leaf<'a, T> = &'a dyn Fn(&mut Writer<'_>, &T) -> Option<usize>;

impl Writer<'_> {
    fn push(&mut self, code: u16, skips: [u8; 2], operand: u32) -> usize {
        self.reversed.push(Instruction {
            code,
            skips,
            operand,
        });
        self.reversed.len() - 1
    }

    fn distance(&self, label: usize) -> usize {
        self.reversed.len() - 1 - label
    }

    /// A label that does the same, at most this far away.
    fn within(&mut self, distance: usize, label: usize) -> Option<usize> {
        Some(match self.reversed[label] {
            _ if self.distance(label) <= distance => label,
            Instruction {
                code: RETURN,
                operand,
                ..
            } => {
                let copy = self.push(RETURN, [0; 2], operand);
                self.written.insert(Fate::Answer(operand), copy);
                copy
            }
            _ => self.push(JUMP, [0; 2], self.distance(label).try_into().ok()?),
        })
    }

    fn before(&mut self, next: usize, code: u16, operand: u32) -> Option<usize> {
        self.within(0, next)?;
        Some(self.push(code, [0; 2], operand))
    }

    fn test(&mut self, code: u16, operand: u32, if_true: usize, if_false: usize) -> Option<usize> {
        let (if_true, if_false) = (self.within(254, if_true)?, self.within(254, if_false)?);
        Some(self.push(
            code,
            [
                self.distance(if_true).try_into().ok()?,
                self.distance(if_false).try_into().ok()?,
            ],
            operand,
        ))
    }

    fn branch_on<T>(
        &mut self,
        field: u32,
        ranges: &[(u32, T)],
        leaf: Leaf<'_, T>,
    ) -> Option<usize> {
        let search = self.search(ranges, leaf)?;
        if ranges.len() == 1 {
            Some(search)
        } else {
            self.before(search, LOAD, field)
        }
    }

    fn search<T>(&mut self, ranges: &[(u32, T)], leaf: Leaf<'_, T>) -> Option<usize> {
        if let [(_, only)] = ranges {
            return leaf(self, only);
        }
        let (lower, upper) = ranges.split_at(ranges.len() / 2);
        let (if_upper, if_lower) = (self.search(upper, leaf)?, self.search(lower, leaf)?);
        self.test(IF_AT_LEAST, upper.first()?.0, if_upper, if_lower)
    }

    /// What depends on arguments is copied as it is.
    fn fate(&mut self, fate: Fate) -> Option<usize> {
        if let Some(label) = self.written.get(&fate) {
            return Some(*label);
        }
        let label = match fate {
            Fate::Answer(answer) => self.push(RETURN, [0; 2], answer),
            Fate::Resume(place) => {
                let Instruction {
                    code,
                    skips,
                    operand,
                } = *self.original.get(place)?;
                let mut after = |skip: usize| self.fate(Fate::Resume(place + 1 + skip));
                match code {
                    RETURN => return self.fate(Fate::Answer(operand)),
                    JUMP => after(operand.try_into().ok()?)?,
                    LOAD | AND => after(0).and_then(|next| self.before(next, code, operand))?,
                    IF_EQUAL | IF_ABOVE | IF_AT_LEAST => {
                        let (if_true, if_false) =
                            (after(skips[0].into())?, after(skips[1].into())?);
                        self.test(code, operand, if_true, if_false)?
                    }
                    _ => return None,
                }
            }
        };
        self.written.insert(fate, label);
        Some(label)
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
            let args = [
                json!({"index": random.u32(..3), "value": random.u64(..8), "valueTwo": 1, "op": format!("SCMP_CMP_{op}")}),
            ];
            json!({"names": [name], "action": "SCMP_ACT_ERRNO", "errnoRet": random.u32(1..9), "args": args[..random.usize(..=1)]})
        };
        let own = (0..10)
            .map(|_| json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": names.map(&mut rule)}));
        let profiles: Vec<_> = own
            .map(|it| Reader::new("x").json_value(&it).unwrap())
            .chain([default::profile(&[])])
            .collect();

        for profile in &profiles {
            let bytes = compile::as_libseccomp_does(profile, "x").unwrap();
            let (long, short) = (decode(&bytes), decode(&shrink(&bytes).unwrap()));
            assert!(
                long.len() < 500 || short.len() * 3 < long.len(),
                "{} of {}",
                short.len(),
                long.len()
            );
            let constants: Vec<_> = long.iter().map(|it| it.operand).chain(0..8).collect();
            // The 64-bit ones, among other constants; then a wrong one, x86 and ARM.
            let mut architectures: BTreeSet<_> = constants
                .iter()
                .copied()
                .filter(|it| *it > 0x4000_0300)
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
                        (fields[0], fields[1]) = (number, architecture);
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
