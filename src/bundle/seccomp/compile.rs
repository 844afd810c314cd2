//! Compiles a profile in the OCI form to BPF, with libseccomp.

use std::fs::File;
use std::io::{Read, Seek};

use anyhow::{Context, Result, bail};
use libseccomp::{
    ScmpAction, ScmpArch, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall,
};
use linux::sys::seccomp::{self as bpf, Instruction};
use nix::libc::{self, ENOSYS, EPERM};
use rustix::fs::{MemfdFlags, memfd_create};

use super::architectures::{self, X32_BIT};
use super::profile::{Comparison, Profile, Rule, may_permit, permits};
use super::shrink::shrink;
use crate::support::go::warn_once;

/// The kernel's `SECCOMP_FILTER_FLAG_LOG`.
const LOG: u32 = 2;

/// The kernel's `SECCOMP_FILTER_FLAG_SPEC_ALLOW`. Without it, a kernel before 5.16 turns slow
/// mitigations of Spectre on for any process that has a filter.
const SPEC_ALLOW: u32 = 4;

/// A BPF program, and the flags to load it with.
#[derive(Clone)]
pub struct Filter {
    pub program: Vec<u8>,
    pub flags: u32,
}

/// Compiles a profile, and shrinks the program if it can. `file` names the profile in warnings.
pub fn compile(profile: &Profile, file: &str) -> Result<Filter> {
    let program = unshrunk_program(profile, file)?;
    let flags = filter_flags(profile)?;
    let program = match shrink(&program) {
        Some(shrunk) if shrunk.len() < program.len() => shrunk,
        _ => program,
    };
    Ok(Filter { program, flags })
}

/// Returns libseccomp's program for a profile, after a prefix for the calls that libseccomp or the
/// profile does not know.
pub(super) fn unshrunk_program(profile: &Profile, file: &str) -> Result<Vec<u8>> {
    let default_action = parse_action(&profile.default_action, profile.default_errno_ret)
        .context("read defaultAction")?;
    let mut context = ScmpFilterContext::new(default_action)?;
    // Level 2 gives a binary search, rather than a comparison for each call.
    context.set_ctl_optimize(2)?;
    let covered = add_architectures(&mut context, profile)?;

    let mut prefix = Vec::new();
    for (index, rule) in profile.syscalls.iter().enumerate() {
        let action = parse_action(&rule.action, rule.errno_ret)
            .with_context(|| format!("read syscalls[{index}].action"))?;
        if action == default_action {
            continue;
        }
        for name in &rule.names {
            if let Ok(call) = ScmpSyscall::from_name(name) {
                add_rule(&mut context, action, call, rule)
                    .with_context(|| format!("add the rule for {name}"))?;
            } else if may_permit(&profile.default_action) && !permits(&rule.action) {
                // Only in this case is the default action unsafe for a call that libseccomp does
                // not know.
                prefix.extend(deny_by_number(name, action, rule, file));
            }
        }
    }
    if !may_permit(&profile.default_action) {
        for architecture in covered {
            prefix.extend(answer_enosys_to_newer_calls(profile, architecture));
        }
    }

    let mut program = prefix.concat();
    let mut exported = File::from(memfd_create("seccomp", MemfdFlags::CLOEXEC)?);
    context.export_bpf(&exported)?;
    exported.rewind()?;
    exported.read_to_end(&mut program)?;
    Ok(program)
}

/// Adds the profile's architectures, and returns all that the filter then covers.
fn add_architectures(context: &mut ScmpFilterContext, profile: &Profile) -> Result<Vec<ScmpArch>> {
    let mut covered = vec![ScmpArch::native()];
    for name in &profile.architectures {
        let architecture = architectures::parse(name)?;
        match context.add_arch(architecture) {
            Ok(_) if covered.contains(&architecture) => {}
            Ok(_) => covered.push(architecture),
            // The architecture has the other byte order, so its programs cannot run here.
            Err(error) if error.errno() == Some(libseccomp::error::SeccompErrno::EDOM) => {}
            Err(error) => {
                return Err(error).with_context(|| format!("add the architecture {name}"));
            }
        }
    }
    Ok(covered)
}

/// Returns instructions that deny a call which libseccomp does not know. runc lets such a call
/// through without a warning.
fn deny_by_number(name: &str, action: ScmpAction, rule: &Rule, file: &str) -> Vec<Instruction> {
    let number = if rule.args.is_empty() {
        architectures::common_number(name)
    } else {
        None
    };
    let Some(number) = number else {
        warn_once(&format!(
            "{file}: the rule for {name} is ignored, as this node's libseccomp \
             knows no such call"
        ));
        return Vec::new();
    };

    let answer = match action {
        ScmpAction::Errno(_) => libc::SECCOMP_RET_ERRNO | returned_data(rule.errno_ret),
        ScmpAction::Trace(_) => libc::SECCOMP_RET_TRACE | returned_data(rule.errno_ret),
        ScmpAction::Trap => libc::SECCOMP_RET_TRAP,
        ScmpAction::KillThread => libc::SECCOMP_RET_KILL_THREAD,
        _ => libc::SECCOMP_RET_KILL_PROCESS,
    };
    vec![
        bpf::read(bpf::SYSCALL_NUMBER),
        bpf::skip_if_equal(number, 1, 0),
        bpf::skip_if_equal(number | X32_BIT, 0, 1),
        bpf::answer(answer),
    ]
}

/// Returns instructions that answer ENOSYS, in place of the default action, to any call with a
/// higher number than all that the profile names. A C library falls back from a new system call
/// only on ENOSYS.
fn answer_enosys_to_newer_calls(profile: &Profile, architecture: ScmpArch) -> Vec<Instruction> {
    let Some((audit_value, numbers)) = architectures::identify(architecture) else {
        return Vec::new();
    };

    let number_of = |name: &String| {
        let call = ScmpSyscall::from_name_by_arch(name, architecture).ok()?;
        u32::try_from(i32::from(call))
            .ok()
            .filter(|number| numbers.contains(number))
    };
    let names = profile.syscalls.iter().flat_map(|rule| &rule.names);
    let Some(newest) = names.filter_map(number_of).max() else {
        return Vec::new();
    };
    vec![
        bpf::read(bpf::ARCHITECTURE),
        bpf::skip_if_equal(audit_value, 0, 4),
        bpf::read(bpf::SYSCALL_NUMBER),
        bpf::skip_if_above(newest, 0, 2),
        bpf::skip_if_above(*numbers.end(), 1, 0),
        bpf::answer_errno(ENOSYS),
    ]
}

fn add_rule(
    context: &mut ScmpFilterContext,
    action: ScmpAction,
    call: ScmpSyscall,
    rule: &Rule,
) -> Result<()> {
    let comparisons = rule
        .args
        .iter()
        .map(parse_comparison)
        .collect::<Result<Vec<_>>>()?;

    // libseccomp cannot test one argument twice in a rule. Other runtimes read the comparisons of
    // such a rule as alternatives, so each becomes a rule of its own.
    if tests_an_argument_twice(&rule.args) {
        for comparison in comparisons {
            context.add_rule_conditional(action, call, &[comparison])?;
        }
    } else {
        context.add_rule_conditional(action, call, &comparisons)?;
    }
    Ok(())
}

fn tests_an_argument_twice(args: &[Comparison]) -> bool {
    args.iter()
        .enumerate()
        .any(|(at, arg)| args[..at].iter().any(|earlier| earlier.index == arg.index))
}

fn parse_comparison(comparison: &Comparison) -> Result<ScmpArgCompare> {
    let Ok(op) = comparison.op.parse() else {
        bail!("there is no comparison {:?}", comparison.op);
    };
    let (op, operand) = match op {
        ScmpCompareOp::MaskedEqual(_) => (
            ScmpCompareOp::MaskedEqual(comparison.value),
            comparison.value_two,
        ),
        op => (op, comparison.value),
    };
    Ok(ScmpArgCompare::new(comparison.index, op, operand))
}

fn parse_action(name: &str, errno: Option<u32>) -> Result<ScmpAction> {
    match ScmpAction::from_str(name, Some(returned_data(errno).cast_signed())) {
        Ok(ScmpAction::Notify) => bail!("SCMP_ACT_NOTIFY is not supported"),
        Ok(action) => Ok(action),
        Err(_) => bail!("there is no action {name:?}"),
    }
}

/// Returns the errno, which is EPERM by default, cut to the 16 bits that an answer has for it.
pub(super) fn returned_data(errno: Option<u32>) -> u32 {
    errno.unwrap_or(EPERM.unsigned_abs()) & libc::SECCOMP_RET_DATA
}

fn filter_flags(profile: &Profile) -> Result<u32> {
    let Some(names) = &profile.flags else {
        return Ok(SPEC_ALLOW);
    };

    let mut flags = 0;
    for name in names {
        flags |= match name.as_str() {
            // These two are not needed: the process has one thread, and there is no listener.
            "SECCOMP_FILTER_FLAG_TSYNC" | "SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV" => 0,
            "SECCOMP_FILTER_FLAG_LOG" => LOG,
            "SECCOMP_FILTER_FLAG_SPEC_ALLOW" => SPEC_ALLOW,
            _ => bail!("there is no flag {name:?}"),
        };
    }
    Ok(flags)
}
