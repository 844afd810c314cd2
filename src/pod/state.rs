//! The states of a pod, and how it moves between them. Nothing here has a side effect.

use super::Change;

/// How far a pod is in its life.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lifecycle {
    /// No caller has been told of the pod.
    Creating,
    /// The pod failed to start, and is being undone.
    RollingBack,
    /// The pod has started, and nobody has asked it to stop. Its supervisor may have died.
    Started,
    /// This daemon has begun to stop the pod.
    Stopping,
    /// Only the pod's files are left.
    Stopped,
}

/// What the daemon knows of a pod's supervisor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Supervisor {
    /// It has not said hello to this daemon. It may be frozen, so it counts as alive.
    Silent,
    /// It has said hello, and has given its PID.
    Alive { pid: i32 },
    /// It has ended. Other processes of the pod may be left.
    Dead,
    /// It has ended, the pod's other processes have been killed, and each app has its final status.
    CleanedUp,
}

/// Something that has happened to a pod.
#[derive(Clone, Copy, Debug)]
pub enum Transition {
    /// The pod is set up, recorded and listed.
    StartFinished,
    /// The supervisor has said hello.
    SupervisorAnswered { pid: i32 },
    /// The supervisor is known to have ended.
    SupervisorEnded,
    /// The pod's processes have been killed, and each app has its final status.
    ProcessesCleanedUp,
    /// A stop or a rollback has begun.
    StopBegan,
    /// Nothing but the pod's files is left.
    StopFinished,
}

/// All that changes about a pod, apart from its network and its apps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct State {
    pub lifecycle: Lifecycle,
    pub supervisor: Supervisor,
}

impl State {
    /// Returns the state after `transition`, and the events to publish for it.
    ///
    /// Listeners are told that a pod has stopped exactly once, and only if it had started.
    pub fn after(self, transition: Transition) -> (Self, Vec<Change>) {
        let next = Self {
            lifecycle: self.lifecycle.after(transition),
            supervisor: self.supervisor.after(transition),
        };

        let mut events = Vec::new();
        if self.lifecycle == Lifecycle::Creating && next.lifecycle == Lifecycle::Started {
            events.extend([Change::Created, Change::Started]);
        }
        if next.has_ended() && !self.has_ended() {
            events.push(Change::Stopped);
        }
        (next, events)
    }

    /// Returns whether the pod has started, still has its supervisor, and is not being stopped.
    pub fn is_ready(self) -> bool {
        self.lifecycle == Lifecycle::Started && !self.is_supervisor_gone()
    }

    /// Returns whether a stop or a rollback has begun.
    pub fn stop_has_begun(self) -> bool {
        !matches!(self.lifecycle, Lifecycle::Creating | Lifecycle::Started)
    }

    /// Returns whether the supervisor is known to have ended.
    pub fn is_supervisor_gone(self) -> bool {
        matches!(self.supervisor, Supervisor::Dead | Supervisor::CleanedUp)
    }

    /// Returns whether the pod had started and now has no processes.
    fn has_ended(self) -> bool {
        matches!(self.lifecycle, Lifecycle::Started | Lifecycle::Stopping)
            && self.supervisor == Supervisor::CleanedUp
    }
}

impl Lifecycle {
    fn after(self, transition: Transition) -> Self {
        match (self, transition) {
            (Self::Creating, Transition::StartFinished) => Self::Started,
            (Self::Creating, Transition::StopBegan) => Self::RollingBack,
            (Self::Started, Transition::StopBegan) => Self::Stopping,
            (Self::RollingBack | Self::Stopping, Transition::StopFinished) => Self::Stopped,
            _ => self,
        }
    }
}

impl Supervisor {
    fn after(self, transition: Transition) -> Self {
        match (self, transition) {
            (_, Transition::ProcessesCleanedUp) => Self::CleanedUp,
            (Self::Dead | Self::CleanedUp, _) => self,
            (_, Transition::SupervisorAnswered { pid }) => Self::Alive { pid },
            (_, Transition::SupervisorEnded) => Self::Dead,
            _ => self,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Transition::*;
    use super::*;

    const HELLO: Transition = SupervisorAnswered { pid: 7 };
    const WHOLE_LIFE: [Change; 3] = [Change::Created, Change::Started, Change::Stopped];

    /// Returns the state of a new pod after these transitions, and all of their events.
    fn play(transitions: &[Transition]) -> (State, Vec<Change>) {
        let mut state = State {
            lifecycle: Lifecycle::Creating,
            supervisor: Supervisor::Silent,
        };
        let mut all_events = Vec::new();
        for transition in transitions {
            let (next, events) = state.after(*transition);
            state = next;
            all_events.extend(events);
        }
        (state, all_events)
    }

    #[test]
    fn a_pod_is_ready_from_its_start_until_its_stop_or_its_supervisors_death() {
        assert!(!play(&[HELLO]).0.is_ready());
        assert!(play(&[HELLO, StartFinished]).0.is_ready());
        assert!(!play(&[HELLO, StartFinished, StopBegan]).0.is_ready());
        assert!(!play(&[HELLO, StartFinished, SupervisorEnded]).0.is_ready());
    }

    #[test]
    fn a_late_hello_does_not_bring_a_dead_supervisor_back() {
        let (state, _) = play(&[StartFinished, SupervisorEnded, HELLO]);
        assert_eq!(state.supervisor, Supervisor::Dead);
    }

    #[test]
    fn a_rollback_publishes_nothing() {
        let (state, events) = play(&[HELLO, StopBegan, ProcessesCleanedUp, StopFinished]);
        assert_eq!(state.lifecycle, Lifecycle::Stopped);
        assert_eq!(events, []);
    }

    #[test]
    fn a_supervisor_that_dies_as_its_pod_starts_is_reported() {
        let (_, events) = play(&[HELLO, SupervisorEnded, ProcessesCleanedUp, StartFinished]);
        assert_eq!(events, WHOLE_LIFE);
    }

    #[test]
    fn any_order_of_transitions_publishes_each_event_at_most_once_and_in_order() {
        let all = [
            StartFinished,
            HELLO,
            SupervisorEnded,
            ProcessesCleanedUp,
            StopBegan,
            StopFinished,
        ];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let transitions: Vec<_> = (0..8).filter_map(|_| random.choice(all)).collect();
            let (_, events) = play(&transitions);
            assert!(WHOLE_LIFE.starts_with(&events), "{transitions:?}");
        }
    }
}
