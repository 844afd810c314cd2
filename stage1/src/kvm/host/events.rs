//! Turns what the guest sends, and what becomes of QEMU and the helpers, into the engine's events.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use super::{ALARM, CHILDREN, CONSOLE, FILE_SERVER, KvmEngine, MONITOR, SERIAL, ValidatedEvent};
use crate::engine::{Event, Task};
use crate::kvm::messages::Counters;

impl KvmEngine {
    /// Handles one descriptor that is ready. An error means that the machine has ended.
    pub(super) fn poll_once(&mut self, timeout: Duration, scratch: &mut [u8]) -> Result<()> {
        let Some((token, _)) = self.poller.next(Some(timeout))? else {
            return Ok(());
        };
        match token {
            SERIAL => {
                if !self.serial.fill(scratch) {
                    // QEMU is about to exit, and its exit explains more than the closed port does.
                    std::thread::sleep(Duration::from_millis(10));
                    self.reap()?;
                }
            }
            CONSOLE => {
                self.console.read(scratch);
            }
            CHILDREN => self.reap()?,
            MONITOR => {
                if !self.monitor.skip_events() {
                    self.poller.forget(&self.monitor);
                }
            }
            ALARM => {
                self.cancel_overdue_assemblies();
                self.advance_resize();
                self.disks.close_unplugged(&mut self.monitor);
            }
            task => self.handle_helper_report(Task(task)),
        }
        Ok(())
    }

    /// Reaps the children that have exited. Fails if that means the end of the machine.
    fn reap(&mut self) -> Result<()> {
        while let Some((pid, code)) = self.children.reap() {
            self.children.owner_of_exit(pid, code);
            if let Some(index) = self
                .programs
                .iter()
                .position(|(program, _)| *program == pid)
            {
                let (_, name) = self.programs.remove(index);
                // The file server exits with 0 only after QEMU has hung up. Wait for QEMU's own
                // exit, which says why.
                let cause = match (name, code) {
                    (FILE_SERVER, 0) => continue,
                    (_, 0) => "the guest has panicked or powered off".into(),
                    _ => format!("{name} has ended with {code}"),
                };
                return Err(anyhow!("{cause}; {}", self.console.last_lines()));
            }
        }
        Ok(())
    }

    /// Writes an app's counters where the daemon reads them, as if they were a cgroup on the host.
    fn write_counters(&self, app_id: &str, counters: Counters) -> std::io::Result<()> {
        let dir = self.counters_dir.join(app_id);
        fs::create_dir_all(&dir)?;
        for (name, text) in &counters.files {
            fs::write(dir.join("new"), text)?;
            fs::rename(dir.join("new"), dir.join(name))?;
        }
        Ok(())
    }

    /// Returns the next message that has arrived from the guest, once it has been validated.
    fn next_validated(&mut self, buffer: &mut [u8]) -> Result<Option<ValidatedEvent>> {
        match self.serial.next()? {
            Some(event) => Ok(Some(self.guest_tasks.validate(event, buffer)?)),
            None => Ok(None),
        }
    }

    /// Returns the next event, if there is one. This polls at most once, and does not wait.
    pub(super) fn take_event(&mut self, buffer: &mut [u8]) -> Result<Option<Event>> {
        let mut has_polled = false;
        loop {
            if let Some(event) = self.events.pop_front() {
                return Ok(Some(event));
            }
            let validated = self
                .next_validated(buffer)
                .context("the guest has broken the protocol")?;
            match validated {
                Some(ValidatedEvent::Event(Event::Updated(task, outcome), _)) => {
                    if let Some(event) = self.handle_outcome(task, outcome) {
                        return Ok(Some(event));
                    }
                }
                Some(ValidatedEvent::Event(event, ended_app)) => {
                    if let Some(id) = ended_app {
                        self.share.remove(&id);
                        self.disks.release(&mut self.monitor, &id);
                        let _ = fs::remove_dir_all(self.counters_dir.join(id));
                    }
                    return Ok(Some(event));
                }
                Some(ValidatedEvent::Counters(id, counters)) => {
                    // A failure is ignored, since statistics are not worth a log line every few
                    // seconds.
                    let _ = self.write_counters(&id, counters);
                }
                Some(ValidatedEvent::Nothing) => {}
                None if has_polled => return Ok(None),
                None => {
                    has_polled = true;
                    self.poll_once(Duration::ZERO, buffer)?;
                }
            }
        }
    }
}
