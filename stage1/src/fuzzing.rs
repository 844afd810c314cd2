//! Checks what must hold for any bytes that arrive from a daemon, a stage1 or a guest.

use std::collections::BTreeSet;

use prost::Message;
use protocol::{Reply, Request, frame};

use crate::engine::{Event, Task};
use crate::kvm::host::{GuestTasks, ValidatedEvent};
use crate::kvm::messages::{GuestEvent, GuestRequest};

/// Decodes `input` as each kind of message, and panics if a rule is broken.
pub fn protocols(input: &[u8]) {
    decode_whole_and_in_pieces::<Request>(input);
    decode_whole_and_in_pieces::<Reply>(input);
    decode_whole_and_in_pieces::<GuestRequest>(input);
    check_guest_events(decode_whole_and_in_pieces::<GuestEvent>(input));
}

/// Returns the messages in `input`, and checks that they do not depend on how it is split up.
fn decode_whole_and_in_pieces<M: Message + Default + PartialEq>(input: &[u8]) -> Vec<M> {
    let messages = decode_in_pieces::<M>(input, usize::MAX);
    assert!(messages == decode_in_pieces::<M>(input, 61));
    messages
}

fn decode_in_pieces<M: Message + Default>(input: &[u8], piece_size: usize) -> Vec<M> {
    let mut received = Vec::new();
    let mut messages = Vec::new();
    for piece in input.chunks(piece_size) {
        received.extend_from_slice(piece);
        while let Ok(Some(message)) = frame::decode::<M>(&mut received) {
            messages.push(message);
        }
    }
    messages
}

/// Checks the events that pass validation. A task starts once, has output only while it runs, and
/// ends once. A guest cannot name a file on the host.
fn check_guest_events(events: Vec<GuestEvent>) {
    let mut guest_tasks = GuestTasks::default();
    guest_tasks.add(Task(1), Some("app".into()));
    guest_tasks.add(Task(2), None);

    let mut buffer = [0; 256];
    let mut waiting = BTreeSet::from([Task(1), Task(2)]);
    let mut running = BTreeSet::new();
    for event in events {
        match guest_tasks.validate(event, &mut buffer) {
            Err(_) => return,
            Ok(ValidatedEvent::Counters(id, counters)) => {
                assert!(id == "app" && counters.files.keys().all(|name| !name.contains('/')))
            }
            Ok(ValidatedEvent::Event(event, _)) => {
                let is_allowed = match event {
                    Event::Started { task, pid } => {
                        pid == 0 && waiting.remove(&task) && running.insert(task)
                    }
                    Event::Failed(task, failure) => {
                        waiting.remove(&task) && !failure.message.is_empty()
                    }
                    Event::Output { task, length, .. } => {
                        running.contains(&task) && length <= buffer.len()
                    }
                    Event::Exited { task, code, .. } => {
                        running.remove(&task) && (0..=255).contains(&code)
                    }
                    Event::InputTaken(_) | Event::Updated(..) => true,
                    Event::PodBroken => false,
                };
                assert!(is_allowed);
            }
            Ok(ValidatedEvent::Nothing) => {}
        }
    }
}
