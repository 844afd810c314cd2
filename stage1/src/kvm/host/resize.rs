//! Takes the guest through a resize, while the supervisor goes on with its other work.
//!
//! The guest first agrees to the change, then QEMU makes it, and then the guest confirms that it
//! uses its new size. If a step fails, the same steps lead back to the old size.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::Result;
use protocol::error::warn;
use protocol::{Failure, PodSize, bail_with_code};

use super::size::{Size, Sizes};
use super::{KvmEngine, hardware};
use crate::engine::{Event, Task};
use crate::kvm::messages::guest_request::Kind as RequestKind;
use crate::kvm::messages::{self, MemoryChange};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long the guest's memory may stay the same before the guest counts as unwilling.
const STALL_TIMEOUT: Duration = Duration::from_secs(15);
/// After this long without a change, the guest is asked once more. A page may have been busy, and
/// the guest's driver would wait most of a minute before it tried again by itself.
const INSIST_AFTER: Duration = Duration::from_secs(5);
// Together, these two are less than the daemon waits for an answer.
const TIMEOUT: Duration = Duration::from_secs(70);
const UNDO_TIMEOUT: Duration = Duration::from_secs(30);

/// The guest's size, and the changes of it that have been asked for.
pub struct Resizes {
    sizes: Sizes,
    present: Size,
    /// False if a resize could neither be finished nor undone.
    is_settled: bool,
    running: Option<Resize>,
    waiting: VecDeque<(Task, PodSize)>,
}

struct Resize {
    task: Task,
    goal: Size,
    step: Step,
    deadline: Instant,
    /// Why the resize has failed. If this is set, `goal` is the old size.
    failure: Option<Failure>,
}

#[derive(Clone, Copy)]
enum Step {
    /// The guest has been asked to agree, under this number.
    Preparing(Task),
    /// The guest has had this much memory since that time.
    Moving {
        memory_mib: u64,
        since: Instant,
        has_insisted: bool,
        next_look: Instant,
    },
    /// The guest has been asked to confirm, under this number.
    Finishing(Task),
}

impl Step {
    fn begin_moving() -> Self {
        Self::Moving {
            memory_mib: 0,
            since: Instant::now(),
            has_insisted: false,
            next_look: Instant::now(),
        }
    }
}

impl Resizes {
    /// Starts at the size that the guest boots with.
    pub fn new(sizes: Sizes) -> Self {
        Self {
            sizes,
            present: sizes.boot,
            is_settled: true,
            running: None,
            waiting: VecDeque::new(),
        }
    }

    /// Returns when [`KvmEngine::advance_resize`] next has something to do.
    pub fn due(&self) -> Option<Instant> {
        let resize = self.running.as_ref()?;
        match resize.step {
            Step::Moving { next_look, .. } => Some(next_look),
            _ => Some(resize.deadline),
        }
    }
}

impl KvmEngine {
    /// Queues a resize, and returns its task.
    pub(super) fn queue_resize(&mut self, limits: PodSize) -> Task {
        let task = self.new_task();
        self.resizes.waiting.push_back((task, limits));
        self.begin_next_resize();
        task
    }

    fn begin_next_resize(&mut self) {
        while self.resizes.running.is_none()
            && let Some((task, limits)) = self.resizes.waiting.pop_front()
        {
            let Resizes {
                sizes,
                present,
                is_settled,
                ..
            } = self.resizes;
            match sizes.for_limits(limits, present) {
                Ok(goal) if goal == present && is_settled => {
                    self.events.push_back(Event::Updated(task, Ok(())));
                }
                Ok(goal) => {
                    let question = self.ask(RequestKind::PrepareResize(MemoryChange {
                        plugs: goal.memory_mib > sizes.boot.memory_mib,
                        takes_mib: present.memory_mib.saturating_sub(goal.memory_mib),
                    }));
                    self.resizes.running = Some(Resize {
                        task,
                        goal,
                        step: Step::Preparing(question),
                        deadline: Instant::now() + TIMEOUT,
                        failure: None,
                    });
                }
                Err(error) => {
                    let failure = Failure::from_error(&error);
                    self.events.push_back(Event::Updated(task, Err(failure)));
                }
            }
        }
    }

    fn ask(&mut self, question: RequestKind) -> Task {
        let task = self.new_task();
        self.send(task, question);
        task
    }

    /// Handles an outcome that the guest has sent. Returns it if it is that of an app's update.
    pub(super) fn handle_outcome(
        &mut self,
        task: Task,
        outcome: Result<(), Failure>,
    ) -> Option<Event> {
        let Some(resize) = &mut self.resizes.running else {
            return Some(Event::Updated(task, outcome));
        };
        // Only the host says how a resize has ended.
        if task == resize.task || self.resizes.waiting.iter().any(|(other, _)| *other == task) {
            return None;
        }
        match (resize.step, outcome) {
            (Step::Preparing(asked) | Step::Finishing(asked), Err(failure)) if asked == task => {
                self.fail_resize(failure.into());
            }
            (Step::Preparing(asked), Ok(())) if asked == task => resize.step = Step::begin_moving(),
            (Step::Finishing(asked), Ok(())) if asked == task => {
                self.resizes.present = resize.goal;
                self.resizes.is_settled = true;
                self.end_resize();
            }
            (_, outcome) => return Some(Event::Updated(task, outcome)),
        }
        None
    }

    /// Looks at the running resize, if that is due.
    pub(super) fn advance_resize(&mut self) {
        if self.resizes.due().is_some_and(|due| due <= Instant::now())
            && let Some(Resize {
                goal,
                step,
                deadline,
                ..
            }) = self.resizes.running
        {
            match self.next_step(goal, step, deadline) {
                Ok(next) => {
                    if let Some(resize) = &mut self.resizes.running {
                        resize.step = next;
                    }
                }
                Err(error) => self.fail_resize(error),
            }
        }
    }

    fn next_step(&mut self, goal: Size, step: Step, deadline: Instant) -> Result<Step> {
        let Step::Moving {
            memory_mib: before,
            mut since,
            mut has_insisted,
            ..
        } = step
        else {
            bail_with_code!(DeadlineExceeded, "the guest does not answer");
        };
        let sizes = self.resizes.sizes;
        self.resizes.is_settled = false;
        let insist = !has_insisted && since.elapsed() >= INSIST_AFTER;
        has_insisted |= insist;
        let memory_mib =
            hardware::steer_memory(&mut self.monitor, &sizes, goal.memory_mib, insist)?;
        if memory_mib == goal.memory_mib {
            if goal.cpus > sizes.boot.cpus {
                hardware::add_processors(&mut self.monitor, goal.cpus)?;
            }
            let size = messages::Size {
                added_mib: i64::try_from(memory_mib)? - i64::try_from(sizes.boot.memory_mib)?,
                cpus: goal.cpus,
            };
            return Ok(Step::Finishing(self.ask(RequestKind::FinishResize(size))));
        }

        let now = Instant::now();
        if memory_mib != before {
            since = now;
            has_insisted = false;
        }
        if now >= deadline.min(since + STALL_TIMEOUT) {
            let verb = if memory_mib > goal.memory_mib {
                "shrink"
            } else {
                "grow"
            };
            bail_with_code!(
                FailedPrecondition,
                "the guest's memory does not {verb} to {} MiB, but only to {memory_mib} MiB",
                goal.memory_mib
            );
        }
        Ok(Step::Moving {
            memory_mib,
            since,
            has_insisted,
            next_look: now + POLL_INTERVAL,
        })
    }

    /// Turns the running resize back, or ends it if there is nothing to undo or the undo has failed.
    fn fail_resize(&mut self, error: anyhow::Error) {
        let Some(resize) = &mut self.resizes.running else {
            return;
        };
        if resize.failure.is_some() {
            warn(&error.context("give the guest its old size back"));
            return self.end_resize();
        }
        resize.failure = Some(Failure::from_error(&error));
        if matches!(resize.step, Step::Preparing(_)) {
            return self.end_resize();
        }
        resize.goal = self.resizes.present;
        resize.step = Step::begin_moving();
        resize.deadline = Instant::now() + UNDO_TIMEOUT;
    }

    fn end_resize(&mut self) {
        if let Some(Resize { task, failure, .. }) = self.resizes.running.take() {
            self.events
                .push_back(Event::Updated(task, failure.map_or(Ok(()), Err)));
        }
        self.begin_next_resize();
    }
}
