//! The seccomp listeners of apps and commands. Each lasts as long as any process that has its filter.

use std::os::fd::OwnedFd;

use linux::poller::{Interest, Poller};
use linux::sys::notify::Listener;
use protocol::error::warn;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::NOTIFIERS;
use crate::engine::children::Children;
use crate::ns::confine::mknod;

#[derive(Default)]
pub struct Notifiers(Vec<Listener>);

impl Notifiers {
    /// Without us, the calls that it was for fail with ENOSYS.
    pub fn add(&mut self, listener: OwnedFd, poller: &Poller) {
        match poller.watch(&listener, NOTIFIERS, Interest::EPOLLIN) {
            Ok(()) => self.0.push(Listener(listener)),
            Err(error) => warn(&error),
        }
    }

    pub fn serve(&mut self, poller: &Poller, children: &mut Children) {
        self.0.retain(|listener| {
            let mut state = [PollFd::new(listener, PollFlags::IN)];
            let readiness = poll(&mut state, Some(&Timespec::default()))
                .map_or(PollFlags::empty(), |_| state[0].revents());
            if readiness.contains(PollFlags::IN) {
                // It fails if the caller has been killed since.
                mknod::answer(listener)
                    .into_iter()
                    .for_each(|helper| children.add_helper(helper));
            } else if readiness.contains(PollFlags::HUP) {
                poller.forget(listener);
                return false;
            }
            true
        });
    }
}
