//! Gives an app the real-time scheduling that its pod asks for, if the operator allows it. CRI has
//! no field for that, so the pod asks in an annotation.

use anyhow::{Context, Result, bail, ensure};
use oci_spec::runtime::{LinuxSchedulerPolicy, Process, Scheduler};
use protocol::error::{Code, ContextWithCode};

use crate::bundle::{Request, Ulimit};

/// The annotation for all of a pod's apps. With a dot and an app's name after it, it is for that
/// app alone.
const ANNOTATION: &str = "nacelle/real-time";

/// Sets the scheduling policy that the pod asks for, if any. `highest` is the operator's limit.
pub fn apply(highest: u8, request: &Request<'_>, process: &mut Process) -> Result<()> {
    let annotations = &request.pod.annotations;
    let for_this_app = format!("{ANNOTATION}.{}", request.app.name.name);
    let asked = annotations
        .get_key_value(&for_this_app)
        .or_else(|| annotations.get_key_value(ANNOTATION));
    let Some((key, value)) = asked else {
        return Ok(());
    };

    let (policy, priority) = parse(value, highest)
        .context_with_code(Code::InvalidArgument, || {
            format!("honour its pod's annotation {key}")
        })?;
    let mut scheduler = Scheduler::default();
    scheduler
        .set_policy(policy)
        .set_priority(Some(priority.into()));
    process.set_scheduler(Some(scheduler));

    // The limit lets a process without privileges take the priority, as in a user namespace. The
    // app can also give its threads lower priorities, and raise them again.
    let limit = Ulimit::new("rtprio", priority.into(), priority.into())?;
    let mut limits = process.rlimits().clone().unwrap_or_default();
    limit.replace_in(&mut limits)?;
    process.set_rlimits(Some(limits));
    Ok(())
}

/// Parses a value such as `fifo:10`.
fn parse(value: &str, highest: u8) -> Result<(LinuxSchedulerPolicy, u8)> {
    const FORM: &str = "it must be fifo:PRIORITY or rr:PRIORITY";
    ensure!(
        highest > 0,
        "this node allows no real-time scheduling; see max-real-time-priority"
    );

    let (policy, priority) = value.split_once(':').context(FORM)?;
    let policy = match policy.trim().to_ascii_lowercase().as_str() {
        "fifo" => LinuxSchedulerPolicy::SchedFifo,
        "rr" => LinuxSchedulerPolicy::SchedRr,
        _ => bail!(FORM),
    };
    match priority.trim().parse() {
        Ok(priority) if (1..=highest).contains(&priority) => Ok((policy, priority)),
        _ => bail!("the priority must be from 1 to this node's max-real-time-priority, {highest}"),
    }
}
