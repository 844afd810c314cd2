//! Tells NRI plugins of kubelet's pods and apps, and does what they ask for. They hear nothing of
//! those that the command line has made.
//!
//! `session` serves one plugin from its connection to its end. `pods`, `apps` and `creation` send
//! the events, `describe` fills them in, and `updates` changes the limits of other apps.

mod apps;
mod creation;
mod describe;
mod pods;
mod session;
mod updates;

pub(super) use creation::NewApp;
use parking_lot::Mutex;
pub use session::serve_plugin;

/// The last step of a pod's or an app's life that plugins have been told of, or would have been.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Stage {
    /// Plugins do not know of it, and get no event for it.
    Unannounced,
    Live,
    Stopped,
    Removed,
}

/// Makes sure that plugins get each event of one pod or app once, and in order.
pub(super) struct Announcements {
    stage: Mutex<Stage>,
    /// This is held while an app is started with its two events, and while its end is announced. It
    /// is taken before the plugins' turn.
    order: tokio::sync::Mutex<()>,
}

impl Announcements {
    /// Returns the state of a pod or an app that is at `stage`.
    pub fn at(stage: Stage) -> Self {
        Self {
            stage: Mutex::new(stage),
            order: tokio::sync::Mutex::default(),
        }
    }

    fn stage(&self) -> Stage {
        *self.stage.lock()
    }

    /// Moves on from the stage `from`, and returns true. In any other stage, it returns false.
    fn advance(&self, from: Stage, to: Stage) -> bool {
        let mut stage = self.stage.lock();
        let is_due = *stage == from;
        if is_due {
            *stage = to;
        }
        is_due
    }

    /// Returns whether a plugin that connects now is told of the pod or app.
    fn is_known(&self) -> bool {
        matches!(self.stage(), Stage::Live | Stage::Stopped)
    }
}
