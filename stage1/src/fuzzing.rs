//! What must hold for whatever arrives from a daemon, a stage1 or a guest.

use std::collections::BTreeSet;

use prost::Message;
use protocol::{Reply, Request, frame};

use crate::engine::{Event, Task};
use crate::kvm::host::{Ledger, Verdict};
use crate::kvm::messages::{News, Order};

pub fn protocols(input: &[u8]) {
    arrives_the_same_in_pieces::<Request>(input);
    arrives_the_same_in_pieces::<Reply>(input);
    arrives_the_same_in_pieces::<Order>(input);
    guest(arrives_the_same_in_pieces::<News>(input));
}

fn arrives_the_same_in_pieces<M: Message + Default + PartialEq>(input: &[u8]) -> Vec<M> {
    let receive = |piece_size: usize| {
        let (mut received, mut messages) = (Vec::new(), Vec::new());
        for piece in input.chunks(piece_size) {
            received.extend_from_slice(piece);
            messages.extend(std::iter::from_fn(|| {
                frame::decode::<M>(&mut received).ok()?
            }));
        }
        messages
    };
    let messages = receive(usize::MAX);
    assert!(messages == receive(61));
    messages
}

/// A task starts once, speaks only while it runs, and ends once; and a guest names no file.
fn guest(said: Vec<News>) {
    let (mut ledger, mut buffer) = (Ledger::default(), [0; 256]);
    ledger.open(Task(1), Some("app".into()));
    ledger.open(Task(2), None);
    let (mut waiting, mut running) = (BTreeSet::from([Task(1), Task(2)]), BTreeSet::new());
    for news in said {
        match ledger.judge(news, &mut buffer) {
            Err(_) => return,
            Ok(Verdict::Counters(id, counters)) => {
                assert!(id == "app" && counters.files.keys().all(|name| !name.contains('/')))
            }
            Ok(Verdict::Event(event, _)) => assert!(match event {
                Event::Started { task, pid } =>
                    pid == 0 && waiting.remove(&task) && running.insert(task),
                Event::Failed(task, failure) =>
                    waiting.remove(&task) && !failure.message.is_empty(),
                Event::Output { task, length, .. } =>
                    running.contains(&task) && length <= buffer.len(),
                Event::Exited { task, code, .. } =>
                    running.remove(&task) && (0..=255).contains(&code),
                Event::InputTaken(_) | Event::Updated(..) => true,
                Event::PodBroken => false,
            }),
            Ok(Verdict::Nothing) => {}
        }
    }
}
