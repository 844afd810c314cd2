//! Serves the seccomp listeners of apps and commands. Each listener lasts as long as any process
//! that has its filter.

use std::os::fd::OwnedFd;

use linux::poller::{Interest, Poller};
use linux::sys::notify::Listener;
use protocol::error::warn;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::NOTIFIERS;
use crate::engine::children::Children;
use crate::ns::confine::mknod;

/// All of a pod's listeners. They share one token in the poller.
#[derive(Default)]
pub struct Notifiers(Vec<Listener>);

impl Notifiers {
    /// Starts serving `listener`. If it cannot be watched, it is closed, and the calls that it was
    /// for fail with ENOSYS.
    pub fn add(&mut self, listener: OwnedFd, poller: &Poller) {
        match poller.watch(&listener, NOTIFIERS, Interest::EPOLLIN) {
            Ok(()) => self.0.push(Listener(listener)),
            Err(error) => warn(&error),
        }
    }

    /// Answers one waiting call on each listener, and drops the listeners whose processes are gone.
    pub fn serve(&mut self, poller: &Poller, children: &mut Children) {
        self.0
            .retain(|listener| serve_one(listener, poller, children));
    }
}

/// Answers a waiting call, if there is one. Returns whether the listener is still needed.
fn serve_one(listener: &Listener, poller: &Poller, children: &mut Children) -> bool {
    let mut polled = [PollFd::new(listener, PollFlags::IN)];
    let readiness = match poll(&mut polled, Some(&Timespec::default())) {
        Ok(_) => polled[0].revents(),
        Err(_) => PollFlags::empty(),
    };

    if readiness.contains(PollFlags::IN) {
        // Answering fails if the caller has been killed since the poll.
        if let Ok(helper) = mknod::answer(listener) {
            children.add_helper(helper);
        }
    } else if readiness.contains(PollFlags::HUP) {
        poller.forget(listener);
        return false;
    }
    true
}
