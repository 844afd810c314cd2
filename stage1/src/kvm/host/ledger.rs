//! What the guest may say about each task. Anything else is a guest gone wrong or hostile, and ends the pod.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use protocol::{Failure, Limit};

use crate::engine::{Event, Stream, Task};
use crate::kvm::messages::news::Kind as Said;
use crate::kvm::messages::{Counters, News};
use crate::kvm::serial::COUNTER_FILES;

/// How much output may still arrive after the guest has been told to hold it.
const MAX_OVERRUN: usize = 8 << 20;
const MAX_MESSAGE: usize = 16 << 10;
const MAX_COUNTER_FILE: usize = 256 << 10;

#[derive(Default)]
struct Entry {
    app_id: Option<String>,
    has_started: bool,
    overrun: Option<usize>,
}

/// The tasks that the guest has been given, and has not reported the end of.
#[derive(Default)]
pub struct Ledger(BTreeMap<Task, Entry>);

pub enum Verdict {
    /// With the ID of an app, if this is its end.
    Event(Event, Option<String>),
    Counters(String, Counters),
    Nothing,
}

impl Ledger {
    pub fn open(&mut self, task: Task, app_id: Option<String>) {
        self.0.insert(
            task,
            Entry {
                app_id,
                ..Entry::default()
            },
        );
    }

    pub fn has(&self, task: Task) -> bool {
        self.0.contains_key(&task)
    }

    pub fn hold(&mut self, task: Task, held: bool) {
        if let Some(entry) = self.0.get_mut(&task) {
            entry.overrun = held.then(|| entry.overrun.unwrap_or(0));
        }
    }

    /// Output is copied to the front of `buffer`.
    pub fn judge(&mut self, News { task, kind }: News, buffer: &mut [u8]) -> Result<Verdict> {
        let task = Task(task);
        let (said, entry) = match (kind, self.0.get_mut(&task)) {
            // An update can cross the app's exit on its way.
            (Some(Said::Outcome(failure)), _) => {
                return Ok(Verdict::Event(
                    Event::Updated(
                        task,
                        if failure.message.is_empty() {
                            Ok(())
                        } else {
                            Err(bounded(failure))
                        },
                    ),
                    None,
                ));
            }
            (Some(said), Some(entry)) => (said, entry),
            _ => bail!("it spoke of a task that it does not have"),
        };
        let mut output = |stream, bytes: Vec<u8>| {
            entry.overrun = entry.overrun.map(|overrun| overrun + bytes.len());
            ensure!(
                entry.has_started
                    && bytes.len() <= buffer.len()
                    && entry.overrun < Some(MAX_OVERRUN),
                "it sent output that was not asked for"
            );
            buffer[..bytes.len()].copy_from_slice(&bytes);
            Ok(Event::Output {
                task,
                stream,
                length: bytes.len(),
            })
        };
        let event = match said {
            Said::Stdout(bytes) => output(Stream::Stdout, bytes)?,
            Said::Stderr(bytes) => output(Stream::Stderr, bytes)?,
            Said::InputTaken(_) => Event::InputTaken(task),
            // Its PID would mean another process on the host.
            Said::Started(_) if !std::mem::replace(&mut entry.has_started, true) => {
                Event::Started { task, pid: 0 }
            }
            Said::Failed(failure) if !entry.has_started => Event::Failed(task, bounded(failure)),
            Said::Exited(exit) if entry.has_started => Event::Exited {
                task,
                code: exit.code & 0xff,
                exceeded: whose(exit.exceeded()),
                at: protocol::now(),
            },
            Said::Counters(mut counters) => {
                counters.files.retain(|name, text| {
                    COUNTER_FILES.contains(&name.as_str()) && text.len() <= MAX_COUNTER_FILE
                });
                return Ok(entry
                    .app_id
                    .clone()
                    .map_or(Verdict::Nothing, |id| Verdict::Counters(id, counters)));
            }
            _ => bail!("it reported a task's steps out of order"),
        };
        let has_ended = matches!(event, Event::Failed(..) | Event::Exited { .. });
        Ok(Verdict::Event(
            event,
            has_ended.then(|| self.0.remove(&task)?.app_id).flatten(),
        ))
    }
}

/// All of the guest's memory is the pod's.
fn whose(limit: Limit) -> Option<Limit> {
    match limit {
        Limit::Unspecified => None,
        Limit::App => Some(Limit::App),
        Limit::Pod | Limit::Node => Some(Limit::Pod),
    }
}

pub fn bounded(failure: Failure) -> Failure {
    // An empty message would pass for success.
    let message: String = failure.message.chars().take(MAX_MESSAGE).collect();
    Failure::new(
        failure.code(),
        if message.is_empty() {
            "the guest gave no reason".into()
        } else {
            message
        },
    )
}

#[cfg(test)]
mod tests {
    use protocol::Empty;

    use super::*;
    use crate::kvm::messages::Exit;

    fn judge_all(held: bool, said: Vec<Said>) -> Result<Verdict> {
        let mut ledger = Ledger::default();
        ledger.open(Task(1), Some("app".into()));
        ledger.hold(Task(1), held);
        said.into_iter().try_fold(Verdict::Nothing, |_, said| {
            ledger.judge(
                News {
                    task: 1,
                    kind: Some(said),
                },
                &mut vec![0; 1 << 20],
            )
        })
    }

    #[test]
    fn a_guest_is_held_to_the_order_and_size_of_things() {
        let (started, exited, output) = (
            || Said::Started(Empty {}),
            || Said::Exited(Exit::default()),
            |length| Said::Stdout(vec![0; length]),
        );
        let flood = || [vec![started()], vec![output(1 << 20); 9]].concat();
        assert!(matches!(
            judge_all(false, [flood(), vec![exited()]].concat()),
            Ok(Verdict::Event(_, Some(_)))
        ));
        for said in [
            flood(),
            vec![output(1)],
            vec![exited()],
            vec![started(), started()],
            vec![started(), exited(), exited()],
            vec![started(), output(2 << 20)],
        ] {
            assert!(judge_all(true, said).is_err());
        }
    }

    #[test]
    fn a_guest_names_no_file_on_the_host() {
        let files = ["../../etc/passwd", "cpu.stat"]
            .map(|name| (name.to_owned(), String::new()))
            .into();
        let Ok(Verdict::Counters(_, counters)) =
            judge_all(false, vec![Said::Counters(Counters { files })])
        else {
            panic!()
        };
        assert_eq!(counters.files.keys().collect::<Vec<_>>(), ["cpu.stat"]);
    }
}
