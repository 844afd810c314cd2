//! Cleans up after an app: removes its cgroup, and then runs its `poststop` hooks.
//!
//! A step that fails or takes too long is only a warning, and the next step still runs.

use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use linux::cgroup::Cgroup;
use nix::unistd::Pid;
use protocol::App;
use protocol::error::warn;

use super::retry::{KILL_TIMEOUT, Retry};
use crate::ns::{Context, confine};

/// How far the clean-up of one app has got.
pub struct Cleanup {
    retry: Retry,
    /// The helper that runs the hooks. This is `None` while the cgroup is being removed.
    hook_helper: Option<Pid>,
}

impl Cleanup {
    /// Returns a cleanup that has not begun.
    pub fn new() -> Self {
        Self {
            retry: Retry::new(),
            hook_helper: None,
        }
    }

    /// Returns when [`Self::advance`] must next be called.
    pub fn next_wake(&self) -> Instant {
        self.retry.next
    }

    /// Takes the next step if it is due. Returns true once the clean-up is over.
    pub fn advance(&mut self, app: &App, cgroup: &Cgroup, context: &mut Context) -> bool {
        if !self.retry.begin_check_if_due() {
            return false;
        }
        if let Some(helper) = self.hook_helper {
            return self.stops_waiting_for(helper, app, context);
        }

        match self.remove_cgroup(cgroup) {
            Ok(false) => return false,
            Ok(true) => {}
            Err(error) => warn(&error),
        }
        if let Err(error) = linux::resctrl::remove_groups(&app.id) {
            warn(&error);
        }

        if app.has_hooks {
            self.start_hooks(app, context);
        }
        self.hook_helper.is_none()
    }

    /// Makes one attempt to remove the cgroup. Returns false if another should follow.
    fn remove_cgroup(&self, cgroup: &Cgroup) -> Result<bool> {
        // An app's mounts go with its last process, and its cgroup can go only after that.
        let removed = cgroup.remove();
        if matches!(removed, Ok(true)) {
            return Ok(true);
        }
        let killed = cgroup.kill();
        removed.and(killed)?;
        ensure!(
            !self.retry.has_timed_out(),
            "remove the cgroup {}: it is still in use after {} seconds",
            cgroup.path(),
            KILL_TIMEOUT.as_secs()
        );
        Ok(false)
    }

    fn start_hooks(&mut self, app: &App, context: &mut Context) {
        match confine::spawn_poststop_helper(app, &context.namespaces) {
            Ok(helper) => {
                context.children.add_helper(helper);
                self.hook_helper = Some(helper);
                self.retry = Retry::new();
            }
            Err(error) => warn(&error.context(format!("run the poststop hooks of app {}", app.id))),
        }
    }

    /// Returns true once the hooks have finished, or have held the app's exit back for too long.
    fn stops_waiting_for(&self, helper: Pid, app: &App, context: &Context) -> bool {
        if !context.children.is_alive(helper) {
            return true;
        }
        let has_timed_out = self.retry.has_timed_out();
        if has_timed_out {
            warn(&anyhow!(
                "the poststop hooks of app {} are still running after {} seconds",
                app.id,
                KILL_TIMEOUT.as_secs()
            ));
        }
        has_timed_out
    }
}
