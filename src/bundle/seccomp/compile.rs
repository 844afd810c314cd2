//! From a profile in the OCI form to BPF, with libseccomp.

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

/// Without this flag, a kernel before 5.16 turns slow mitigations of Spectre on for any process that has a filter.
const SPEC_ALLOW: u32 = 4;

pub struct Filter {
    pub program: Vec<u8>,
    pub flags: u32,
}

/// `file` is for warnings.
pub fn compile(profile: &Profile, file: &str) -> Result<Filter> {
    let program = as_libseccomp_does(profile, file)?;
    let flags = match &profile.flags {
        Some(names) => names
            .iter()
            .try_fold(0, |all, name| flag(name).map(|bit| all | bit))?,
        None => SPEC_ALLOW,
    };
    Ok(Filter {
        program: shrink(&program)
            .filter(|shrunk| shrunk.len() < program.len())
            .unwrap_or(program),
        flags,
    })
}

pub(super) fn as_libseccomp_does(profile: &Profile, file: &str) -> Result<Vec<u8>> {
    let default =
        action(&profile.default_action, profile.default_errno_ret).context("read defaultAction")?;
    let mut context = ScmpFilterContext::new(default)?;
    // A binary search, rather than a comparison for each call.
    context.set_ctl_optimize(2)?;
    let mut covered = vec![ScmpArch::native()];
    for name in &profile.architectures {
        let architecture = architectures::parse(name)?;
        match context.add_arch(architecture) {
            Ok(_) if covered.contains(&architecture) => {}
            Ok(_) => covered.push(architecture),
            // Of the other byte order, so it cannot run here.
            Err(error) if error.errno() == Some(libseccomp::error::SeccompErrno::EDOM) => {}
            Err(error) => {
                return Err(error).with_context(|| format!("add the architecture {name}"));
            }
        }
    }

    // What we write ourselves goes before libseccomp's program.
    let mut prefix = Vec::new();
    for (index, rule) in profile.syscalls.iter().enumerate() {
        let action = action(&rule.action, rule.errno_ret)
            .with_context(|| format!("read syscalls[{index}].action"))?;
        if action == default {
            continue;
        }
        for name in &rule.names {
            if let Ok(call) = ScmpSyscall::from_name(name) {
                add(&mut context, action, call, rule)
                    .with_context(|| format!("add the rule for {name}"))?;
            } else if may_permit(&profile.default_action) && !permits(&rule.action) {
                // In any other case the default action is safe for a call that libseccomp does not know.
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

/// For a call that libseccomp does not know. runc lets such a call through without a word.
fn deny_by_number(name: &str, action: ScmpAction, rule: &Rule, file: &str) -> Vec<Instruction> {
    let Some(number) = architectures::common_number(name).filter(|_| rule.args.is_empty()) else {
        warn_once(&format!(
            "{file}: the rule for {name} is ignored, as this node's libseccomp knows no such call"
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

/// A C library falls back from a new system call only on ENOSYS. So a call with a higher number than any that the
/// profile names gets that, and not the default action.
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

fn add(
    context: &mut ScmpFilterContext,
    action: ScmpAction,
    call: ScmpSyscall,
    rule: &Rule,
) -> Result<()> {
    let args = &rule.args;
    let comparisons = args.iter().map(comparison).collect::<Result<Vec<_>>>()?;
    // libseccomp cannot test one argument twice in a rule. Other runtimes read that as alternatives.
    let repeats = args
        .iter()
        .enumerate()
        .any(|(at, arg)| args[..at].iter().any(|earlier| earlier.index == arg.index));
    let alternatives = if repeats {
        comparisons.chunks(1).collect()
    } else {
        vec![comparisons.as_slice()]
    };
    alternatives
        .into_iter()
        .try_for_each(|all| Ok(context.add_rule_conditional(action, call, all).map(drop)?))
}

fn comparison(
    Comparison {
        index,
        value,
        value_two,
        op,
    }: &Comparison,
) -> Result<ScmpArgCompare> {
    Ok(
        match op
            .parse()
            .ok()
            .with_context(|| format!("there is no comparison {op:?}"))?
        {
            ScmpCompareOp::MaskedEqual(_) => {
                ScmpArgCompare::new(*index, ScmpCompareOp::MaskedEqual(*value), *value_two)
            }
            op => ScmpArgCompare::new(*index, op, *value),
        },
    )
}

fn action(name: &str, errno: Option<u32>) -> Result<ScmpAction> {
    match ScmpAction::from_str(name, Some(returned_data(errno).cast_signed())) {
        Ok(ScmpAction::Notify) => bail!("SCMP_ACT_NOTIFY is not supported"),
        parsed => parsed
            .ok()
            .with_context(|| format!("there is no action {name:?}")),
    }
}

/// An answer has 16 bits for its errno.
fn returned_data(errno: Option<u32>) -> u32 {
    errno.unwrap_or(EPERM.unsigned_abs()) & libc::SECCOMP_RET_DATA
}

fn flag(name: &str) -> Result<u32> {
    Ok(match name {
        // The process has one thread, and there is no listener.
        "SECCOMP_FILTER_FLAG_TSYNC" | "SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV" => 0,
        "SECCOMP_FILTER_FLAG_LOG" => 2,
        "SECCOMP_FILTER_FLAG_SPEC_ALLOW" => SPEC_ALLOW,
        _ => bail!("there is no flag {name:?}"),
    })
}
