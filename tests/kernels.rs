//! `nacelle stage1 build`, given Debian's kernel and altered copies of it.

use lab::node::nacelle;
use lab::shell::{tool, try_sh, until, write};
use lab::{Init, flavour, in_node, sh};

const STORED: &str = "/var/lib/nacelle/flavours/own";
const MANIFEST: &str = "/etc/nacelle/stage1.d/own.toml";
const DIRECTLY: &str = "boots directly";
const AS_IT_IS: &str = "boots through its decompressor";

/// What the command says, whether it succeeds or not.
fn build(kernel: &str, flags: &str) -> Result<String, String> {
    let modules = tool("kernel").join("lib/modules").join(flavour::release());
    let (nacelle, modules) = (nacelle().display().to_string(), modules.display());
    try_sh(&format!(
        "'{nacelle}' stage1 build --name own --kernel '{kernel}' --modules '{modules}' {flags} 2>&1"
    ))
}

fn stock() -> String {
    tool("kernel").join("vmlinuz").display().to_string()
}

fn assert_says(said: String, phrase: &str) {
    assert!(said.contains(phrase), "{phrase} in {said}");
}

/// Writes /var/vmlinux, the stock kernel's ELF file after an edit by sed, and /var/vmlinuz, an image of that.
fn alter(edit: &str) {
    assert_says(build(&stock(), "").unwrap(), DIRECTLY);
    sh(&format!(
        "lz4 -dc {STORED}/kernel | LC_ALL=C sed '{edit}' >/var/vmlinux; gzip -1 </var/vmlinux >/var/payload"
    ));
    let (mut image, payload) = (
        std::fs::read(stock()).unwrap(),
        std::fs::read("/var/payload").unwrap(),
    );
    image.truncate((1 + usize::from(image[0x1f1])) * 512);
    let length = u32::try_from(payload.len()).unwrap();
    for (offset, value) in [(0x1f4, length.div_ceil(16)), (0x248, 0), (0x24c, length)] {
        image[offset..offset + 4].copy_from_slice(&value.to_le_bytes());
    }
    write("/var/vmlinuz", [image, payload].concat());
}

#[test]
fn a_kernel_keeps_its_decompressor_when_asked_or_when_it_cannot_be_started_directly() {
    in_node(Init::Systemd, |_| {
        let is_kept = |kernel: &str, flags| {
            assert_says(build(kernel, flags).unwrap(), AS_IT_IS);
            sh(&format!("cmp '{kernel}' {STORED}/kernel"));
        };
        is_kept(&stock(), "--kaslr");

        alter("");
        for kernel in ["/var/vmlinuz", "/var/vmlinux"] {
            assert_says(build(kernel, "").unwrap(), DIRECTLY);
        }
        assert_says(
            build("/var/vmlinux", "--kaslr").unwrap_err(),
            "--kaslr needs a bzImage",
        );

        alter("$a KernelAddressSanitizer initialized");
        is_kept("/var/vmlinuz", "");

        alter(r"s/\x12\x00\x00\x00Xen\x00/\x7f\x00\x00\x00Xen\x00/");
        is_kept("/var/vmlinuz", "");
        assert_says(build("/var/vmlinux", "").unwrap_err(), "CONFIG_PVH");
    });
}

#[test]
fn a_build_that_fails_says_why_and_leaves_the_flavour_as_it_was() {
    in_node(Init::Systemd, |_| {
        // There is no room for a second kernel.
        sh(
            "mkdir -p /var/lib/nacelle/flavours; mount -t tmpfs -o size=24M tmpfs /var/lib/nacelle/flavours",
        );
        let files = || {
            sh(
                "find /var/lib/nacelle/flavours /etc/nacelle/stage1.d -mindepth 1 -printf '%p %i %s\\n' | sort",
            )
        };
        build(&stock(), "").unwrap();
        let before = files();

        assert_says(
            build(&stock(), "--kaslr").unwrap_err(),
            "No space left on device",
        );
        // Now there is room for that kernel, but not for its initramfs.
        sh(&format!(
            "cd /var/lib/nacelle/flavours; \
             mount -o remount,size=$(($(df -B1 --output=used . | tail -1) + $(stat -Lc %s '{}') + 8192)) .",
            stock()
        ));
        assert_says(
            build(&stock(), "--kaslr").unwrap_err(),
            "initramfs: No space left on device",
        );
        sh(
            "mount -o remount,size=64M /var/lib/nacelle/flavours; mount -o bind,ro /etc/nacelle /etc/nacelle",
        );
        assert_says(
            build(&stock(), "--kaslr").unwrap_err(),
            "own.toml: Read-only file system",
        );
        sh("umount /etc/nacelle");

        // In the payload, and in the decompressor after it.
        for length in ["5M", "-20K"] {
            sh(&format!("head -c {length} '{}' >/var/short", stock()));
            for flags in ["", "--kaslr"] {
                assert_says(
                    build("/var/short", flags).unwrap_err(),
                    "prepare the kernel /var/short: it is cut short",
                );
            }
        }
        sh(&format!(
            "mkdir /var/bare; cd '{}'; cp vmlinuz /var/bare; cd boot; \
             grep -vE 'VIRTIO_FS|SECCOMP_FILTER' config-* >/var/bare/$(echo config-*)",
            tool("kernel").display()
        ));
        let complaint = try_sh(&format!(
            "'{}' stage1 build --name own --kernel /var/bare/vmlinuz",
            nacelle().display()
        ))
        .unwrap_err();
        assert!(
            complaint.contains("CONFIG_VIRTIO_FS") && complaint.contains("CONFIG_SECCOMP_FILTER"),
            "{complaint}"
        );
        assert_eq!(files(), before);
        sh("umount /var/lib/nacelle/flavours");
    });
}

#[test]
fn a_rebuild_keeps_the_keys_that_no_flag_sets() {
    in_node(Init::Systemd, |_| {
        build(&stock(), "--kaslr --cmdline old").unwrap();
        sh(&format!(
            "sed -i 's/^cpus.*/cpus = 3/; s,^qemu.*,qemu = \"/opt/qemu\",' {MANIFEST}"
        ));
        build(&stock(), "--kaslr").unwrap();
        for line in ["cpus = 3", "qemu = \"/opt/qemu\"", "cmdline = \"\""] {
            assert_says(sh(&format!("cat {MANIFEST}")), line);
        }
    });
}

#[test]
fn a_build_waits_for_another_to_finish() {
    in_node(Init::Systemd, |_| {
        sh("mkdir -p /var/lib/nacelle/flavours");
        let other = std::fs::File::open("/var/lib/nacelle/flavours").unwrap();
        other.lock().unwrap();
        let waiting = std::thread::spawn(|| build(&stock(), "--kaslr"));
        until("the build waits", || {
            try_sh("grep -e '-> FLOCK' /proc/locks")
        });
        assert_eq!(sh("ls /var/lib/nacelle/flavours"), "");
        other.unlock().unwrap();
        waiting.join().unwrap().unwrap();
        assert_eq!(sh(&format!("ls {STORED}")), "initramfs\nkernel");
    });
}

#[test]
fn the_default_is_the_kernel_that_the_node_runs() {
    in_node(Init::Systemd, |_| {
        let (kernel, release) = (tool("kernel").display().to_string(), flavour::release());
        let said = sh(&format!(
            "mount -t tmpfs tmpfs /boot; cp '{kernel}/vmlinuz' /boot/vmlinuz-$(uname -r); \
             '{}' stage1 build --name own --modules '{kernel}/lib/modules/{release}' 2>&1; umount /boot",
            nacelle().display()
        ));
        assert_says(said, &format!("own.toml, for Linux {release}"));
    });
}
