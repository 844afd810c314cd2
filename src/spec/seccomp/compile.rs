//! From a profile to BPF, with libseccomp.

use std::fs::File;
use std::io::{Read, Seek};

use anyhow::{Context, Result, bail};
use libseccomp::{ScmpAction, ScmpArch, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall};
use nix::libc::{ENOSYS, EPERM};
use rustix::fs::{MemfdFlags, memfd_create};
use stage1::sys::seccomp as bpf;

use super::profile::{Comparison, Profile, Rule};
use super::shrink::shrink;
use crate::image::Platform;

/// From here up, a system call has the same number on every architecture. Private ranges begin far above the end.
const COMMON_NUMBERS: std::ops::Range<u32> = 424..1024;

pub struct Filter {
    pub program: Vec<u8>,
    pub flags: u32,
}

pub fn compile(profile: &Profile, capabilities: &[String]) -> Result<Filter> {
    let program = as_libseccomp_does(profile, capabilities)?;
    Ok(Filter {
        program: shrink(&program).filter(|shrunk| shrunk.len() < program.len()).unwrap_or(program),
        flags: profile.flags.iter().flatten().try_fold(0, |all, name| flag(name).map(|bit| all | bit))?,
    })
}

pub(super) fn as_libseccomp_does(profile: &Profile, capabilities: &[String]) -> Result<Vec<u8>> {
    let default = action(&profile.default_action, profile.default_errno_ret)?;
    let mut context = ScmpFilterContext::new(default)?;
    // A binary search, rather than a comparison for each call.
    context.set_ctl_optimize(2)?;
    for architecture in architectures(profile)? {
        match context.add_arch(architecture) {
            // Of the other byte order, so it cannot run here.
            Err(error) if error.errno() == Some(libseccomp::error::SeccompErrno::EDOM) => {}
            added => drop(added.with_context(|| format!("add the architecture {architecture:?}"))?),
        }
    }

    let (native, kernel) = (Platform::native().swap_remove(0).architecture, rustix::system::uname());
    let mut newest_known = COMMON_NUMBERS.start - 1;
    for rule in profile.syscalls.iter().flatten() {
        let action = action(&rule.action, rule.errno_ret)?;
        let applies = rule.applies(capabilities, &native, &kernel.release().to_string_lossy());
        for name in rule.names() {
            let Ok(call) = ScmpSyscall::from_name(name) else {
                // Leaving it to the default action is safe only if that is no more lenient.
                if applies && is_lenient(default) && !is_lenient(action) {
                    bail!("it denies {name}, a system call that this node's libseccomp does not know");
                }
                continue;
            };
            let number = u32::try_from(i32::from(call)).ok().filter(|number| COMMON_NUMBERS.contains(number));
            newest_known = newest_known.max(number.unwrap_or(0));
            if applies && action != default {
                add(&mut context, action, call, rule).with_context(|| format!("add the rule for {name}"))?;
            }
        }
    }

    let mut program = if is_lenient(default) { Vec::new() } else { answer_enosys_above(newest_known) };
    let mut file = File::from(memfd_create("seccomp", MemfdFlags::CLOEXEC)?);
    context.export_bpf(&file)?;
    file.rewind()?;
    file.read_to_end(&mut program)?;
    Ok(program)
}

fn is_lenient(action: ScmpAction) -> bool {
    matches!(action, ScmpAction::Allow | ScmpAction::Log)
}

/// A C library falls back from a new system call only on ENOSYS. Those newer than the profile get that, not its EPERM.
fn answer_enosys_above(newest_known: u32) -> Vec<u8> {
    let prefix = [
        bpf::read(bpf::SYSCALL_NUMBER),
        bpf::skip_if_above(newest_known, 0, 2),
        bpf::skip_if_above(COMMON_NUMBERS.end, 1, 0),
        bpf::answer_errno(ENOSYS),
    ];
    prefix.concat()
}

fn architectures(profile: &Profile) -> Result<Vec<ScmpArch>> {
    let is_native = |name: &String| name.parse().ok() == Some(ScmpArch::native());
    let family = profile.arch_map.iter().flatten().filter(|family| is_native(&family.architecture));
    let names =
        profile.architectures.iter().flatten().chain(family.flat_map(|it| it.sub_architectures.iter().flatten()));
    names.map(|name| name.parse().ok().with_context(|| format!("there is no architecture {name:?}"))).collect()
}

fn add(context: &mut ScmpFilterContext, action: ScmpAction, call: ScmpSyscall, rule: &Rule) -> Result<()> {
    let args = rule.args.as_deref().unwrap_or_default();
    let comparisons = args.iter().map(comparison).collect::<Result<Vec<_>>>()?;
    // libseccomp cannot test one argument twice in a rule. Other runtimes read that as alternatives.
    let repeats = args.iter().enumerate().any(|(at, arg)| args[..at].iter().any(|earlier| earlier.index == arg.index));
    let alternatives = if repeats { comparisons.chunks(1).collect() } else { vec![comparisons.as_slice()] };
    alternatives.into_iter().try_for_each(|all| Ok(context.add_rule_conditional(action, call, all).map(drop)?))
}

fn comparison(Comparison { index, value, value_two, op }: &Comparison) -> Result<ScmpArgCompare> {
    Ok(match op.parse().ok().with_context(|| format!("there is no comparison {op:?}"))? {
        ScmpCompareOp::MaskedEqual(_) => ScmpArgCompare::new(*index, ScmpCompareOp::MaskedEqual(*value), *value_two),
        op => ScmpArgCompare::new(*index, op, *value),
    })
}

fn action(name: &str, errno: Option<i32>) -> Result<ScmpAction> {
    match ScmpAction::from_str(name, Some(errno.unwrap_or(EPERM))) {
        Ok(ScmpAction::Notify) => bail!("SCMP_ACT_NOTIFY is not supported"),
        parsed => parsed.ok().with_context(|| format!("there is no action {name:?}")),
    }
}

fn flag(name: &str) -> Result<u32> {
    Ok(match name {
        // The process has one thread, and there is no listener.
        "SECCOMP_FILTER_FLAG_TSYNC" | "SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV" => 0,
        "SECCOMP_FILTER_FLAG_LOG" => 2,
        "SECCOMP_FILTER_FLAG_SPEC_ALLOW" => 4,
        _ => bail!("there is no flag {name:?}"),
    })
}
