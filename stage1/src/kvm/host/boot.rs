//! Starts the file server and QEMU, and waits until the guest has set itself up.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use linux::poller::{Interest, Poller};
use protocol::{Pod, bail_with_code};

use super::console::Console;
use super::disks::Disks;
use super::guest_tasks::{self, GuestTasks};
use super::jail::Jail;
use super::monitor::Monitor;
use super::resize::Resizes;
use super::share::Share;
use super::size::Sizes;
use super::{
    ALARM, Accelerator, CHILDREN, CONSOLE, FILE_SERVER, KvmEngine, MONITOR, Options, SERIAL,
    network, programs,
};
use crate::engine::Task;
use crate::engine::alarm::Alarm;
use crate::engine::children::Children;
use crate::kvm::messages::guest_event::Kind as EventKind;
use crate::kvm::messages::guest_request::Kind as RequestKind;
use crate::kvm::messages::{Boot, GuestEvent};
use crate::kvm::serial::Serial;
use crate::ns::confine::join_network;

impl KvmEngine {
    /// Starts the machine, and blocks until the guest is ready. The supervisor has nothing else to
    /// do until then.
    pub fn boot(pod: Pod, pod_dir: &Path, options: &Options) -> Result<Self> {
        if pod.network_namespace.is_empty() || pod.host_ipc || pod.users.is_some() {
            bail_with_code!(
                InvalidArgument,
                "a virtual machine has neither the host's namespaces nor a user namespace"
            );
        }

        let cgroup = crate::engine::join_pod_cgroup(&pod)?.child("machine");
        let sizes = Sizes::of(&pod, &cgroup.parent(), options);
        join_network(&pod.network_namespace)?;
        let network = network::connect_to_guest()?;

        let transcript = options.console_dir.as_ref().map(|dir| {
            dir.join(pod_dir.file_name().unwrap_or_default())
                .with_extension("log")
        });
        let (console, console_end) = Console::open(transcript.as_deref())?;
        let (serial, serial_end) = UnixStream::pair()?;
        let (monitor, monitor_end) = Monitor::open()?;
        let (share, view) = Share::create(pod_dir, options.modules.clone())?;
        let mut machine = Self {
            programs: Vec::new(),
            serial: Serial::new(serial.into(), SERIAL)?,
            console,
            monitor,
            resizes: Resizes::new(sizes),
            disks: Disks::default(),
            share,
            counters_dir: pod.counters_dir.clone().into(),
            assembling: BTreeMap::new(),
            guest_tasks: GuestTasks::default(),
            awaiting_release: None,
            unsent_sizes: BTreeMap::new(),
            last_task: 0,
            events: VecDeque::new(),
            children: Children::new()?,
            alarm: Alarm::new()?,
            poller: Poller::new()?,
        };
        for (fd, token) in [
            (machine.console.as_fd(), CONSOLE),
            (machine.children.as_fd(), CHILDREN),
            (machine.monitor.as_fd(), MONITOR),
            (machine.alarm.as_fd(), ALARM),
        ] {
            machine.poller.watch(fd, token, Interest::EPOLLIN)?;
        }

        let environment = programs::VmmEnvironment {
            cgroup: &cgroup,
            pod_dir,
            console: &console_end,
        };
        let (file_server, files) = programs::start_file_server(&environment, options, &view)?;
        machine.programs.push((file_server, FILE_SERVER));
        let jail = Jail::create(options)?;
        let qemu = programs::start_qemu(
            &environment,
            options,
            &jail,
            sizes,
            &network,
            [&files, &serial_end, &monitor_end],
        )?;
        machine.programs.push((qemu, "QEMU"));
        drop((files, serial_end, monitor_end, network.taps));

        let boot = Boot {
            pod: Some(pod),
            time: 0,
            interfaces: network.interfaces,
            network: network.messages,
        };
        if let Err(error) = machine.wait_for_guest(boot, options) {
            // Kill QEMU before the jail is dropped, which empties the files that QEMU has mapped.
            drop(machine);
            return Err(error.context("boot the virtual machine"));
        }
        Ok(machine)
    }

    /// Waits for the guest's first message, sends it `boot`, and waits for the outcome.
    fn wait_for_guest(&mut self, boot: Boot, options: &Options) -> Result<()> {
        let deadline = Instant::now() + Duration::from_secs(options.boot_timeout_seconds);
        let mut buffer = vec![0; 4096];
        let mut unsent_boot = Some(boot);
        while let Some(timeout) = deadline.checked_duration_since(Instant::now()) {
            self.serial.flush(&self.poller)?;
            self.poll_once(timeout, &mut buffer)?;
            let Some(event) = self.serial.next::<GuestEvent>()? else {
                continue;
            };

            // The request waits for the guest's first message, so that its time is fresh.
            if let Some(mut boot) = unsent_boot.take() {
                boot.time = protocol::now();
                self.send(Task(0), RequestKind::Boot(boot));
                continue;
            }
            let Some(EventKind::Outcome(failure)) = event.kind else {
                bail_with_code!(Unknown, "the guest's answer makes no sense");
            };
            if failure.message.is_empty() {
                return Ok(());
            }
            return Err(guest_tasks::sanitize_failure(failure).into());
        }

        let hint = if options.accel == Accelerator::Kvm {
            ", as happens where /dev/kvm opens but cannot run a guest"
        } else {
            ""
        };
        bail_with_code!(
            DeadlineExceeded,
            "it is not up after {} seconds{hint}; {}",
            options.boot_timeout_seconds,
            self.console.last_lines()
        )
    }
}
