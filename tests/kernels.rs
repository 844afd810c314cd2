//! Tests `nacelle stage1 build` and `rm` with Debian's kernel, and with altered copies of it.

use lab::cli::{error_of, stdout_of};
use lab::node::nacelle;
use lab::shell::{tool, try_sh, until, write};
use lab::{Init, flavour, in_node, sh};

/// The directory that holds the kernel and the initramfs of the flavour `own`.
const STORED: &str = "/var/lib/nacelle/flavours/own";
const MANIFEST: &str = "/etc/nacelle/stage1.d/own.toml";
const BOOTS_DIRECTLY: &str = "boots directly";
const BOOTS_BY_DECOMPRESSOR: &str = "boots through its decompressor";

/// Builds the flavour `own`. Both the value and the error hold all of the command's output.
fn build(kernel: &str, flags: &str) -> Result<String, String> {
    let modules = tool("kernel").join("lib/modules").join(flavour::release());
    let modules = modules.display();
    let nacelle = nacelle().display().to_string();
    try_sh(&format!(
        "'{nacelle}' stage1 build --name own --kernel '{kernel}' --modules '{modules}' {flags} 2>&1"
    ))
}

/// Returns the path of Debian's kernel image.
fn stock_kernel() -> String {
    tool("kernel").join("vmlinuz").display().to_string()
}

fn assert_contains(output: String, phrase: &str) {
    assert!(output.contains(phrase), "{phrase} in {output}");
}

/// Edits the ELF file of Debian's kernel with a sed script. Writes the result to `/var/vmlinux`,
/// and a bzImage that holds it to `/var/vmlinuz`.
fn write_altered_kernel(edit: &str) {
    assert_contains(build(&stock_kernel(), "").unwrap(), BOOTS_DIRECTLY);

    sh(&format!(
        "lz4 -dc {STORED}/kernel | LC_ALL=C sed '{edit}' >/var/vmlinux; \
         gzip -1 </var/vmlinux >/var/payload"
    ));
    let payload = std::fs::read("/var/payload").unwrap();

    // Keep only the image's boot sector and its setup sectors, whose number is at 0x1f1.
    let mut image = std::fs::read(stock_kernel()).unwrap();
    image.truncate((1 + usize::from(image[0x1f1])) * 512);

    // These fields of the boot header are the size of the rest in units of 16 bytes, and the
    // payload's offset and length.
    let length = u32::try_from(payload.len()).unwrap();
    for (offset, value) in [(0x1f4, length.div_ceil(16)), (0x248, 0), (0x24c, length)] {
        image[offset..offset + 4].copy_from_slice(&value.to_le_bytes());
    }
    write("/var/vmlinuz", [image, payload].concat());
}

#[test]
fn a_kernel_keeps_its_decompressor_when_asked_or_when_it_cannot_be_started_directly() {
    in_node(Init::Systemd, |_| {
        let assert_stored_unchanged = |kernel: &str, flags| {
            assert_contains(build(kernel, flags).unwrap(), BOOTS_BY_DECOMPRESSOR);
            sh(&format!("cmp '{kernel}' {STORED}/kernel"));
        };

        assert_stored_unchanged(&stock_kernel(), "--kaslr");

        // An unchanged kernel boots directly, from either kind of file.
        write_altered_kernel("");
        for kernel in ["/var/vmlinuz", "/var/vmlinux"] {
            assert_contains(build(kernel, "").unwrap(), BOOTS_DIRECTLY);
        }
        assert_contains(
            build("/var/vmlinux", "--kaslr").unwrap_err(),
            "--kaslr needs a bzImage",
        );

        // A kernel with KASAN keeps its decompressor.
        write_altered_kernel("$a KernelAddressSanitizer initialized");
        assert_stored_unchanged("/var/vmlinuz", "");

        // So does a kernel without the ELF note that gives its PVH entry point.
        write_altered_kernel(r"s/\x12\x00\x00\x00Xen\x00/\x7f\x00\x00\x00Xen\x00/");
        assert_stored_unchanged("/var/vmlinuz", "");
        assert_contains(build("/var/vmlinux", "").unwrap_err(), "CONFIG_PVH");
    });
}

#[test]
fn a_build_that_fails_says_why_and_leaves_the_flavour_as_it_was() {
    in_node(Init::Systemd, |_| {
        // There is no room for a second kernel.
        sh("mkdir -p /var/lib/nacelle/flavours; \
            mount -t tmpfs -o size=24M tmpfs /var/lib/nacelle/flavours");
        let files = || {
            sh(
                "find /var/lib/nacelle/flavours /etc/nacelle/stage1.d -mindepth 1 \
                 -printf '%p %i %s\\n' | sort",
            )
        };

        build(&stock_kernel(), "").unwrap();
        let before = files();

        assert_contains(
            build(&stock_kernel(), "--kaslr").unwrap_err(),
            "No space left on device",
        );

        // Now there is room for that kernel, but not for its initramfs.
        sh(&format!(
            "cd /var/lib/nacelle/flavours; \
             mount -o remount,size=$(($(df -B1 --output=used . | \
             tail -1) + $(stat -Lc %s '{}') + 8192)) .",
            stock_kernel()
        ));
        assert_contains(
            build(&stock_kernel(), "--kaslr").unwrap_err(),
            "initramfs: No space left on device",
        );

        sh("mount -o remount,size=64M /var/lib/nacelle/flavours; \
            mount -o bind,ro /etc/nacelle /etc/nacelle");
        assert_contains(
            build(&stock_kernel(), "--kaslr").unwrap_err(),
            "own.toml: Read-only file system",
        );

        sh("umount /etc/nacelle");

        // The first length cuts the image in its payload, and the second in the decompressor that
        // follows the payload.
        for length in ["5M", "-20K"] {
            sh(&format!(
                "head -c {length} '{}' >/var/short",
                stock_kernel()
            ));
            for flags in ["", "--kaslr"] {
                assert_contains(
                    build("/var/short", flags).unwrap_err(),
                    "prepare the kernel /var/short: it is cut short",
                );
            }
        }

        // This kernel's configuration lacks two options that a guest needs.
        sh(&format!(
            "mkdir /var/bare; cd '{}'; cp vmlinuz /var/bare; cd boot; \
             grep -vE 'VIRTIO_FS|SECCOMP_FILTER' config-* >/var/bare/$(echo config-*)",
            tool("kernel").display()
        ));
        let error = try_sh(&format!(
            "'{}' stage1 build --name own --kernel /var/bare/vmlinuz --modules /var/bare",
            nacelle().display()
        ))
        .unwrap_err();
        assert!(error.contains("CONFIG_VIRTIO_FS"), "{error}");
        assert!(error.contains("CONFIG_SECCOMP_FILTER"), "{error}");

        assert_eq!(files(), before);
        sh("umount /var/lib/nacelle/flavours");
    });
}

#[test]
fn a_rebuild_keeps_the_keys_that_no_flag_sets() {
    in_node(Init::Systemd, |_| {
        build(&stock_kernel(), "--kaslr --cmdline old").unwrap();
        sh(&format!(
            "sed -i 's/^cpus.*/cpus = 3/; s,^qemu.*,qemu = \"/opt/qemu\",' {MANIFEST}"
        ));
        build(&stock_kernel(), "--kaslr").unwrap();
        for line in ["cpus = 3", "qemu = \"/opt/qemu\"", "cmdline = \"\""] {
            assert_contains(sh(&format!("cat {MANIFEST}")), line);
        }
    });
}

#[test]
fn a_build_waits_for_another_to_finish() {
    in_node(Init::Systemd, |_| {
        sh("mkdir -p /var/lib/nacelle/flavours");
        let other = std::fs::File::open("/var/lib/nacelle/flavours").unwrap();
        other.lock().unwrap();

        let waiting = std::thread::spawn(|| build(&stock_kernel(), "--kaslr"));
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
        let kernel = tool("kernel").display().to_string();
        let release = flavour::release();

        let output = sh(&format!(
            "mount -t tmpfs tmpfs /boot; cp '{kernel}/vmlinuz' /boot/vmlinuz-$(uname -r); \
             '{}' stage1 build --name own --modules '{kernel}/lib/modules/{release}' 2>&1; \
             umount /boot",
            nacelle().display()
        ));
        assert_contains(output, &format!("own.toml, for Linux {release}"));
    });
}

#[test]
fn a_built_flavour_is_removed_once_no_pod_has_it() {
    in_node(Init::Systemd, |_| {
        flavour::build_bootable(&nacelle(), "own", "");
        stdout_of("nacelle run --empty --name guest --network none --stage1 own");
        assert_contains(error_of("nacelle stage1 rm own"), "remove the pod first");
        assert_contains(error_of("nacelle stage1 rm ns"), "has made no flavour");

        stdout_of("nacelle rm guest && nacelle stage1 rm own");
        sh(&format!("test ! -e {STORED} && test ! -e {MANIFEST}"));
        let names = stdout_of("nacelle stage1 list -o json | jq -r '.[].name'");
        assert!(names.lines().all(|name| name != "own"), "{names}");
    });
}
