//! Checks what the guest reports about each task. An invalid report means that the guest is broken
//! or hostile, and ends the pod.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use protocol::{Failure, Limit};

use crate::engine::{Event, Stream, Task};
use crate::kvm::messages::guest_event::Kind as EventKind;
use crate::kvm::messages::{Counters, GuestEvent};
use crate::kvm::serial::COUNTER_FILES;

/// How much of an app's output may still arrive after the guest has been told to hold it.
const MAX_APP_OVERRUN: usize = 8 << 20;
/// The same for an exec or a dial, whose output the guest sends one piece at a time.
const MAX_COMMAND_OVERRUN: usize = 256 << 10;
/// The most characters of a guest's error message that are kept.
const MAX_MESSAGE: usize = 16 << 10;
const MAX_COUNTER_FILE: usize = 256 << 10;

#[derive(Default)]
struct Entry {
    app_id: Option<String>,
    has_started: bool,
    /// How many bytes have arrived since the output was held, or `None` if it is not held.
    overrun: Option<usize>,
}

/// The tasks that the guest has been given, and has not reported the end of.
#[derive(Default)]
pub struct GuestTasks(BTreeMap<Task, Entry>);

/// What is to be done with a report that has passed the checks.
pub enum ValidatedEvent {
    /// An event for the supervisor, with the app's ID if it is the end of an app.
    Event(Event, Option<String>),
    /// An app's ID, and its counters.
    Counters(String, Counters),
    /// There is nothing to do.
    Nothing,
}

impl GuestTasks {
    /// Notes that the guest has been given `task`. An exec or a dial has no `app_id`.
    pub fn add(&mut self, task: Task, app_id: Option<String>) {
        self.0.insert(
            task,
            Entry {
                app_id,
                ..Entry::default()
            },
        );
    }

    /// Returns whether the guest has this task.
    pub fn contains(&self, task: Task) -> bool {
        self.0.contains_key(&task)
    }

    /// Returns whether `task` is an exec or a dial, and its output is not held.
    pub fn is_unheld_command(&self, task: Task) -> bool {
        self.0
            .get(&task)
            .is_some_and(|entry| entry.app_id.is_none() && entry.overrun.is_none())
    }

    /// Notes that the guest has been told to hold, or to release, the task's output.
    pub fn hold(&mut self, task: Task, held: bool) {
        if let Some(entry) = self.0.get_mut(&task) {
            if !held {
                entry.overrun = None;
            } else if entry.overrun.is_none() {
                entry.overrun = Some(0);
            }
        }
    }

    /// Checks a report against the state of its task. Output is copied to the front of `buffer`.
    pub fn validate(&mut self, report: GuestEvent, buffer: &mut [u8]) -> Result<ValidatedEvent> {
        let task = Task(report.task);
        let (kind, entry) = match (report.kind, self.0.get_mut(&task)) {
            // An update may be answered after the app has exited, so its task need not exist.
            (Some(EventKind::Outcome(failure)), _) => {
                let outcome = if failure.message.is_empty() {
                    Ok(())
                } else {
                    Err(sanitize_failure(failure))
                };
                return Ok(ValidatedEvent::Event(Event::Updated(task, outcome), None));
            }
            (Some(kind), Some(entry)) => (kind, entry),
            _ => bail!("it spoke of a task that it does not have"),
        };

        let event = match kind {
            EventKind::Stdout(bytes) => {
                entry.accept_output(task, Stream::Stdout, &bytes, buffer)?
            }
            EventKind::Stderr(bytes) => {
                entry.accept_output(task, Stream::Stderr, &bytes, buffer)?
            }
            EventKind::InputTaken(_) => Event::InputTaken(task),
            EventKind::Started(_) if !entry.has_started => {
                entry.has_started = true;
                // No PID is reported, since the guest's would name another process on the host.
                Event::Started { task, pid: 0 }
            }
            EventKind::Failed(failure) if !entry.has_started => {
                Event::Failed(task, sanitize_failure(failure))
            }
            EventKind::Exited(exit) if entry.has_started => Event::Exited {
                task,
                code: exit.code & 0xff,
                exceeded: limit_on_host(exit.exceeded()),
                oom_kills: exit.oom_kills,
                at: protocol::now(),
            },
            EventKind::Counters(counters) => return Ok(entry.accept_counters(counters)),
            _ => bail!("it reported a task's steps out of order"),
        };

        let ended_app = match event {
            Event::Failed(..) | Event::Exited { .. } => {
                self.0.remove(&task).and_then(|entry| entry.app_id)
            }
            _ => None,
        };
        Ok(ValidatedEvent::Event(event, ended_app))
    }
}

impl Entry {
    /// Checks that the task may send this output, and copies it to the front of `buffer`.
    fn accept_output(
        &mut self,
        task: Task,
        stream: Stream,
        bytes: &[u8],
        buffer: &mut [u8],
    ) -> Result<Event> {
        let length = bytes.len();
        if let Some(overrun) = &mut self.overrun {
            *overrun += length;
        }
        let max_overrun = if self.app_id.is_some() {
            MAX_APP_OVERRUN
        } else {
            MAX_COMMAND_OVERRUN
        };
        let is_within_overrun = self.overrun.is_none_or(|overrun| overrun < max_overrun);
        ensure!(
            self.has_started && length <= buffer.len() && is_within_overrun,
            "it sent output that was not asked for"
        );

        buffer[..length].copy_from_slice(bytes);
        Ok(Event::Output {
            task,
            stream,
            length,
        })
    }

    /// Drops the files that are unknown or too large. Only an app has counters.
    fn accept_counters(&self, mut counters: Counters) -> ValidatedEvent {
        counters.files.retain(|name, text| {
            COUNTER_FILES.contains(&name.as_str()) && text.len() <= MAX_COUNTER_FILE
        });
        match &self.app_id {
            Some(id) => ValidatedEvent::Counters(id.clone(), counters),
            None => ValidatedEvent::Nothing,
        }
    }
}

/// Translates the limit that an OOM kill was for. All of the guest's memory belongs to the pod.
fn limit_on_host(limit: Limit) -> Option<Limit> {
    match limit {
        Limit::Unspecified => None,
        Limit::App => Some(Limit::App),
        Limit::Pod | Limit::Node => Some(Limit::Pod),
    }
}

/// Shortens the message of a guest's failure. An empty one is replaced, as it would mean success.
pub fn sanitize_failure(failure: Failure) -> Failure {
    let mut message: String = failure.message.chars().take(MAX_MESSAGE).collect();
    if message.is_empty() {
        message = "the guest gave no reason".into();
    }
    Failure::new(failure.code(), message)
}

#[cfg(test)]
mod tests {
    use protocol::Empty;

    use super::*;
    use crate::kvm::messages::Exit;

    fn validate_all(held: bool, reports: Vec<EventKind>) -> Result<ValidatedEvent> {
        let mut guest_tasks = GuestTasks::default();
        guest_tasks.add(Task(1), Some("app".into()));
        guest_tasks.hold(Task(1), held);

        let mut last = ValidatedEvent::Nothing;
        for kind in reports {
            let report = GuestEvent {
                task: 1,
                kind: Some(kind),
            };
            last = guest_tasks.validate(report, &mut vec![0; 1 << 20])?;
        }
        Ok(last)
    }

    #[test]
    fn a_guest_is_held_to_the_order_and_size_of_things() {
        let started = || EventKind::Started(Empty {});
        let exited = || EventKind::Exited(Exit::default());
        let output = |length| EventKind::Stdout(vec![0; length]);
        let flood = || [vec![started()], vec![output(1 << 20); 9]].concat();
        assert!(matches!(
            validate_all(false, [flood(), vec![exited()]].concat()),
            Ok(ValidatedEvent::Event(_, Some(_)))
        ));
        for reports in [
            flood(),
            vec![output(1)],
            vec![exited()],
            vec![started(), started()],
            vec![started(), exited(), exited()],
            vec![started(), output(2 << 20)],
        ] {
            assert!(validate_all(true, reports).is_err());
        }
    }

    #[test]
    fn a_guest_names_no_file_on_the_host() {
        let files = ["../../etc/passwd", "cpu.stat"]
            .map(|name| (name.to_owned(), String::new()))
            .into();
        let Ok(ValidatedEvent::Counters(_, counters)) =
            validate_all(false, vec![EventKind::Counters(Counters { files })])
        else {
            panic!()
        };
        assert_eq!(counters.files.keys().collect::<Vec<_>>(), ["cpu.stat"]);
    }
}
