//! Boots a kernel in QEMU with no pod, for comparison with the start of a kvm pod.
//!
//! Such a bare boot has a pod's machine type, processor and accelerator. It has no devices, and its
//! init only exits.

use lab::image::compile;
use lab::sh;
use lab::shell::{tool, write};

use crate::bench::work::time_of;

/// One way to boot the kernel.
pub struct BareBoot {
    /// The name of the kernel's file in `/var/bare`.
    kernel: &'static str,
    /// What is added to the kernel's command line.
    cmdline: &'static str,
}

/// The kernel as Debian ships it.
pub const SHIPPED: BareBoot = BareBoot {
    kernel: "image",
    cmdline: "",
};

/// The same kernel, with the shortcuts that a kvm pod takes.
pub const TUNED: BareBoot = BareBoot {
    kernel: "unpacked",
    cmdline: "cryptomgr.notests percpu_alloc=page swiotlb=noforce",
};

/// Writes the kernels and the initramfs, and checks that both ways boot. The flavour `kvm` must
/// have been built.
pub fn prepare() {
    write(
        "/var/bare/init",
        compile("#include <sys/reboot.h>\nint main(void) { return reboot(RB_AUTOBOOT); }"),
    );
    sh(&format!(
        "cd /var/bare; chmod +x init; echo init | cpio --quiet --create --format newc >initramfs; \
         cp '{}/vmlinuz' image; lz4 -dc /var/lib/nacelle/flavours/kvm/kernel >unpacked",
        tool("kernel").display()
    ));
    // QEMU exits in the same way after a kernel panic, so only the console shows that init has run.
    for boot in [SHIPPED, TUNED] {
        let console = boot.run("stdio");
        assert!(console.contains("reboot: Restarting system"), "{console}");
    }
}

impl BareBoot {
    /// Times one boot, up to QEMU's exit.
    pub fn time(&self) -> f64 {
        time_of(|| self.run("null"))
    }

    /// Boots with the serial port connected to `console`, and returns QEMU's output.
    fn run(&self, console: &str) -> String {
        let Self { kernel, cmdline } = self;
        sh(&format!(
            "qemu-system-x86_64 -machine q35,sata=off,smbus=off,vmport=off \
             -accel tcg,tb-size=16 -cpu max,erms=off,fsrm=off \
             -m 512M -nodefaults -no-reboot -display none -serial {console} \
             -kernel /var/bare/{kernel} -initrd /var/bare/initramfs \
             -append 'console=ttyS0 quiet panic=-1 {cmdline}'"
        ))
    }
}
