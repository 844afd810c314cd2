//! Chooses QEMU's arguments.

use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use super::options::{Accelerator, Options};
use super::size::Sizes;
use crate::kvm::guest::SHARE_TAG;
use crate::kvm::messages::Interface;

/// The fixed part of the kernel's command line.
///
/// - `panic=-1` makes a panic end QEMU at once.
/// - `cryptomgr.notests` skips the ciphers' self-tests, which take a seventh of a boot.
/// - `percpu_alloc=page` keeps per-CPU memory out of huge pages, since accounting for one of those
///   takes 4 MiB.
/// - `swiotlb=noforce` saves the 64 MiB of bounce buffers that a kernel sets aside if it may get
///   memory above 4 GiB. No virtio device needs them.
const CMDLINE: &str = "quiet panic=-1 cryptomgr.notests percpu_alloc=page swiotlb=noforce";

/// The ID of the device that memory is plugged into.
pub const ADDED_MEMORY: &str = "added-memory";
/// The ID of the SCSI controller that disks are plugged into.
pub const DISK_CONTROLLER: &str = "disks";

/// What differs from one of a flavour's machines to the next. QEMU must inherit the descriptors.
pub struct Machine<'a> {
    pub sizes: Sizes,
    /// The path at which QEMU finds the kernel.
    pub kernel: String,
    /// The path at which QEMU finds the initramfs.
    pub initramfs: String,
    /// The command that starts the guest's init.
    pub init: &'a str,
    /// The socket that takes the guest's console.
    pub console: &'a UnixStream,
    /// The connection to the supervisor.
    pub serial: &'a UnixStream,
    /// The connection on which the supervisor sends commands to QEMU itself.
    pub monitor: &'a UnixStream,
    /// The connection to the file server.
    pub files: &'a UnixStream,
    pub interfaces: &'a [Interface],
    /// A tap device for each of the interfaces.
    pub taps: &'a [OwnedFd],
}

/// Returns the arguments with which QEMU runs `machine`.
pub fn arguments(options: &Options, machine: &Machine<'_>) -> Vec<String> {
    let Sizes { boot, max, .. } = machine.sizes;
    let memory_mib = boot.memory_mib;
    let (board, console, emulated_cpu) = if cfg!(target_arch = "x86_64") {
        // Hide the fast string instructions. A guest would copy with them, and they are emulated
        // byte by byte.
        (
            "q35,sata=off,smbus=off,vmport=off",
            "ttyS0",
            "max,erms=off,fsrm=off",
        )
    } else {
        ("virt", "ttyAMA0", "max")
    };
    // `tb-size` caps the translated code, which alone could otherwise take a gigabyte.
    let (accel, cpu) = if options.accel == Accelerator::Kvm {
        ("kvm", "host")
    } else if max.cpus > boot.cpus {
        // With a thread for each processor, QEMU aborts if a new one finds that space taken.
        ("tcg,tb-size=16,thread=single", emulated_cpu)
    } else {
        ("tcg,tb-size=16", emulated_cpu)
    };

    // `-boot strict=on` keeps the firmware from searching the controller for a disk to boot from.
    let mut words = format!(
        "-machine {board},memory-backend=memory -accel {accel} -cpu {cpu} \
         -smp {},maxcpus={} -m {memory_mib}M,maxmem={}M \
         -object memory-backend-memfd,id=memory,size={memory_mib}M,share=on \
         -nodefaults -no-user-config -no-reboot -display none \
         -sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny \
         -chardev socket,id=console,fd={} -serial chardev:console \
         -chardev socket,id=monitor,fd={} -mon chardev=monitor,mode=control \
         -chardev socket,id=serial,fd={} -device virtio-serial-pci,max_ports=2 \
         -device virtserialport,chardev=serial \
         -chardev socket,id=files,fd={} -device vhost-user-fs-pci,chardev=files,tag={SHARE_TAG} \
         -device virtio-scsi-pci,id={DISK_CONTROLLER},num_queues=1,hotplug=off -boot strict=on \
         -device virtio-balloon-pci,free-page-reporting=on",
        boot.cpus,
        max.cpus,
        max.memory_mib,
        machine.console.as_raw_fd(),
        machine.monitor.as_raw_fd(),
        machine.serial.as_raw_fd(),
        machine.files.as_raw_fd(),
    );
    if max.memory_mib > memory_mib {
        words += &format!(
            " -object memory-backend-memfd,id=spare,size={}M,share=on \
             -device virtio-mem-pci,id={ADDED_MEMORY},memdev=spare",
            max.memory_mib - memory_mib
        );
    }
    for (index, (interface, tap)) in machine.interfaces.iter().zip(machine.taps).enumerate() {
        let mac = interface
            .mac
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect::<Vec<_>>()
            .join(":");
        words += &format!(
            " -netdev tap,id=net{index},fd={} \
             -device virtio-net-pci,netdev=net{index},mac={mac},romfile=",
            tap.as_raw_fd()
        );
    }

    let mut arguments: Vec<_> = words.split(' ').map(String::from).collect();
    arguments.extend([
        "-kernel".into(),
        machine.kernel.clone(),
        "-initrd".into(),
        machine.initramfs.clone(),
        "-append".into(),
        format!(
            "console={console} {CMDLINE} {} rdinit={} --guest",
            options.cmdline, machine.init
        ),
    ]);
    arguments
}
