//! Follows the helper that assembles an app's root on the host, and then hands the app to the guest.

use std::os::fd::OwnedFd;
use std::time::Instant;

use anyhow::{Context, Result};
use linux::poller::Interest;
use nix::unistd::Pid;
use prost::Message;
use protocol::{App, Code, Failure};

use super::{KvmEngine, share};
use crate::engine::{Event, START_TIMEOUT, Task};
use crate::kvm::messages::guest_request::Kind as RequestKind;
use crate::kvm::messages::{AttachedDisk, MemoryVolume, Start};
use crate::ns::confine::report::{self, Report, Reports};

/// An app whose root a helper is still assembling. The guest does not know of it yet.
pub struct Assembly {
    app: App,
    pid_target: Option<Task>,
    helper: Pid,
    reports: Reports,
    /// What the helper last said that it was doing.
    step: String,
    memory_volumes: Vec<MemoryVolume>,
    disks: Vec<AttachedDisk>,
    pub deadline: Instant,
}

impl KvmEngine {
    /// Forks the helper that assembles the root of `app`, and returns the app's new task.
    pub(super) fn begin_assembly(&mut self, app: App, pid_target: Option<Task>) -> Result<Task> {
        let task = self.new_task();
        let (reporter, reports) = report::channel()?;
        self.poller.watch(&reports, task.0, Interest::EPOLLIN)?;
        let helper = self.share.add(&app, &reporter)?;
        self.children.add_helper(helper);

        let assembly = Assembly {
            app,
            pid_target,
            helper,
            reports,
            step: "assemble the root filesystem".into(),
            memory_volumes: Vec::new(),
            disks: Vec::new(),
            deadline: Instant::now() + START_TIMEOUT,
        };
        self.assembling.insert(task, assembly);
        Ok(task)
    }

    pub(super) fn cancel_overdue_assemblies(&mut self) {
        let overdue: Vec<_> = self
            .assembling
            .iter()
            .filter(|(_, assembly)| assembly.deadline <= Instant::now())
            .map(|(task, _)| *task)
            .collect();
        for task in overdue {
            let reason = format!("no progress in {} seconds", START_TIMEOUT.as_secs());
            self.cancel_assembly(task, Code::DeadlineExceeded, &reason);
        }
    }

    pub(super) fn handle_helper_report(&mut self, task: Task) {
        let Some(assembly) = self.assembling.get_mut(&task) else {
            return;
        };
        match assembly.reports.next() {
            Ok(None) => {}
            Ok(Some(Report::Step(step))) => assembly.step = step,
            Ok(Some(Report::MemoryVolume(bytes))) => match MemoryVolume::decode(&bytes[..]) {
                Ok(volume) => assembly.memory_volumes.push(volume),
                Err(error) => self.cancel_assembly(task, Code::Unknown, &error.to_string()),
            },
            Ok(Some(Report::Disk(device))) => {
                if let Err(error) = self.attach_next_disk(task, &device) {
                    self.fail_assembly(task, Failure::from_error(&error));
                }
            }
            Ok(Some(Report::Pid(_))) => self.start_in_guest(task),
            Ok(Some(Report::Failure(failure))) => self.fail_assembly(task, failure),
            _ => self.cancel_assembly(
                task,
                Code::Unknown,
                "the helper was killed, perhaps for lack of memory",
            ),
        }
    }

    /// Plugs in a device that the helper has opened. It sends them in the order of `App.disks`.
    fn attach_next_disk(&mut self, task: Task, device: &OwnedFd) -> Result<()> {
        let Some(Assembly { app, disks, .. }) = self.assembling.get_mut(&task) else {
            return Ok(());
        };
        let disk = app
            .disks
            .get(disks.len())
            .context("the helper has opened too many devices")?;
        let attached = self.disks.attach(&mut self.monitor, &app.id, disk, device);
        disks.push(
            attached.with_context(|| format!("give the guest the device {}", disk.host_path))?,
        );
        Ok(())
    }

    /// Asks the guest to start an app whose root has been assembled.
    fn start_in_guest(&mut self, task: Task) {
        let Some(Assembly {
            app,
            pid_target,
            reports,
            memory_volumes,
            disks,
            ..
        }) = self.assembling.remove(&task)
        else {
            return;
        };
        self.poller.forget(&reports);
        self.guest_tasks.add(task, Some(app.id.clone()));
        let start = Start {
            app: Some(share::for_guest(app)),
            memory_volumes,
            disks,
        };
        self.send_with_target(task, pid_target, RequestKind::Start(start));
    }

    /// Fails `task` if it is still being assembled, with an error that names the current step.
    pub(super) fn cancel_assembly(&mut self, task: Task, code: Code, reason: &str) {
        if let Some(assembly) = self.assembling.get(&task) {
            let failure = Failure::new(code, format!("{}: {reason}", assembly.step));
            self.fail_assembly(task, failure);
        }
    }

    /// Kills an assembly's helper, removes what it has shared, and reports `failure`.
    fn fail_assembly(&mut self, task: Task, failure: Failure) {
        let Some(Assembly {
            app,
            helper,
            reports,
            ..
        }) = self.assembling.remove(&task)
        else {
            return;
        };
        self.poller.forget(&reports);
        self.children.kill(helper);
        self.share.remove(&app.id);
        self.disks.release(&mut self.monitor, &app.id);
        self.events.push_back(Event::Failed(task, failure));
    }
}
