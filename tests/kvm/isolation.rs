//! Tests that a privileged app controls its guest, and that the host is protected from it.

use lab::api::Mount;
use lab::client::Pod;
use lab::image::{Image, Layer, compile};
use lab::request::{app, idle, pod, volume};
use lab::shell::write;
use lab::{Init, Node, eventually, in_node, sh};

use super::boot;

/// A C program that loads an empty BPF program, and says whether the kernel has allowed it.
const LOAD_BPF: &str = r#"
#include <stdio.h>
#include <unistd.h>
#include <sys/syscall.h>
#include <linux/bpf.h>
int main(void) {
    struct bpf_insn code[] = {{.code = BPF_ALU64 | BPF_MOV | BPF_K}, {.code = BPF_JMP | BPF_EXIT}};
    union bpf_attr attr = {
        .prog_type = BPF_PROG_TYPE_TRACEPOINT,
        .insn_cnt = 2,
        .insns = (long)code,
        .license = (long)"GPL"
    };
    puts(syscall(SYS_bpf, BPF_PROG_LOAD, &attr, sizeof attr) < 0 ? "refused" : "loaded");
}"#;

#[test]
fn a_privileged_app_has_all_of_the_guest_and_none_of_the_host() {
    in_node(Init::Systemd, |node| {
        let load_bpf = compile(LOAD_BPF);
        node.publish(
            "library/busybox:latest",
            &Image::busybox()
                .layer(Layer::default().program("bin/load-bpf", load_bpf))
                .with("Volumes", serde_json::json!({"/seeded": {}})),
        );
        write("/var/headers/version.h", "headers\n");
        let web = boot(
            node,
            pod("web").privileged(),
            "--cmdline 'lab.mark=1 loglevel=7' --console-dir /var/consoles \
             --add /var/headers:/usr/src/linux",
        );

        check_access_to_the_guests_kernel(node, &web);
        check_volumes_stay_restricted(node, &web);
        check_an_images_volume_has_no_devices(node, &web);
        check_host_processes_are_confined(node, &web);
        check_a_panic_ends_the_pod(node, &web);
    });
}

/// Checks that an app can load modules, trace and load BPF, but cannot open the guest's channel to
/// the host. Also checks the effects of `--cmdline`, `--add` and `--console-dir`.
fn check_access_to_the_guests_kernel(node: &Node, web: &Pod) {
    let script = "ip link add type dummy && modprobe veth && grep -c ^dummy /proc/modules; \
                  mount -t tracefs tracefs /tmp && cat /tmp/current_tracer; load-bpf; \
                  grep -o lab.mark=1 /proc/cmdline; cat /usr/src/linux/version.h; \
                  echo 'said by the app' >/dev/kmsg; ! cat /dev/vport*p1 2>/dev/null";
    assert_eq!(
        node.output_of(web, app("tester", script).privileged()),
        "1\nnop\nloaded\nlab.mark=1\nheaders"
    );

    eventually("the console is saved", || {
        sh(&format!(
            "grep -c -e 'Linux version' -e 'said by the app' /var/consoles/{}.log",
            web.id
        )) == "2"
    });
}

/// Checks that an app cannot make a read-only volume or root writable, or create a device on a
/// volume. Also checks that a volume is released when the app exits.
fn check_volumes_stay_restricted(node: &Node, web: &Pod) {
    write("/var/data/file", "from the host\n");
    sh(
        "truncate --size 8M /var/disk.img; mkfs.ext4 -q /var/disk.img; mkdir /var/disk; \
         mount -o loop /var/disk.img /var/disk",
    );

    let script = "cat /single; mount -o remount,rw /data; mount -o remount,rw /; \
                  touch /data/new /new 2>&1; mknod /disk/node b 8 0 2>&1; echo kept >/disk/file";
    let config = app("writer", script)
        .privileged()
        .with(|app| app.security().readonly_rootfs = true)
        .mounting(volume("/var/data/file", "/single"))
        .mounting(Mount {
            readonly: true,
            ..volume("/var/data", "/data")
        })
        .mounting(volume("/var/disk", "/disk"));
    let id = node.add(web, config);
    node.wait_for_exit(&id);

    let expected = "from the host\ntouch: /data/new: Read-only file system\n\
                    touch: /new: Read-only file system\n\
                    mknod: /disk/node: Operation not permitted\n";
    assert_eq!(node.log(&id).stdout, expected);
    assert_eq!(sh("cat /var/disk/file; umount /var/disk"), "kept");

    eventually("the volume is released", || {
        sh("losetup --associated /var/disk.img").is_empty()
    });
}

/// Checks that the file server could not open a device node that an image has in a `VOLUME`.
fn check_an_images_volume_has_no_devices(node: &Node, web: &Pod) {
    let id = node.add(web, lab::request::idle("holder"));
    let options = sh(
        "for pid in $(pgrep virtiofsd); do cat /proc/$pid/mountinfo; done | \
                      awk '$4 ~ /volume/ { print $6 }'",
    );
    assert!(!options.is_empty());
    assert!(
        options.lines().all(|line| line.contains("nodev")),
        "{options}"
    );
    node.stop(&id, 0);
}

/// Checks that QEMU and the file server are filtered by seccomp, and have small, read-only roots.
/// QEMU must also have a user of its own and no capabilities.
fn check_host_processes_are_confined(node: &Node, web: &Pod) {
    let qemu = sh("pgrep qemu-system");
    let status = sh(&format!(
        "grep -E '^(Uid|CapEff|NoNewPrivs|Seccomp):' /proc/{qemu}/status | cut -f 2 | xargs"
    ));
    let uid = 0x7f00_0000 + node.supervisor_pid(web);
    assert_eq!(status, format!("{uid} 0000000000000000 1 2"));

    let files = sh(&format!(
        "echo $(ls /proc/{qemu}/root /proc/{qemu}/root/etc | grep -v ^/)"
    ));
    assert_eq!(files, "dev etc initramfs kernel lib lib64 usr ld.so.cache");

    // QEMU's copies of the kernel and the initramfs are emptied once the guest has booted.
    let size = sh(&format!(
        "cd /proc/{qemu}/root; ! touch new 2>/dev/null && cat kernel initramfs | wc -c"
    ));
    assert_eq!(size, "0");

    let server = sh("pgrep --newest virtiofsd");
    let files_and_filter = sh(&format!(
        "ls /proc/{server}/root; ! touch /proc/{server}/root/new 2>/dev/null; \
         grep Seccomp: /proc/{server}/status"
    ));
    assert_eq!(files_and_filter, "Seccomp:\t2");
}

/// Checks that a panic of the guest's kernel ends every app, and is given as the reason.
fn check_a_panic_ends_the_pod(node: &Node, web: &Pod) {
    let bystander = node.add(web, idle("bystander"));
    // The guest may panic before it has reported the start, so this call may fail.
    let _ = node.try_add(
        web,
        app("crasher", "echo c >/proc/sysrq-trigger").privileged(),
    );

    let status = node.wait_for_exit(&bystander);
    assert_eq!(status.exit_code, 255, "{status:?}");
    assert!(!node.is_ready(web), "{status:?}");

    for phrase in ["the guest has panicked", "sysrq triggered crash"] {
        assert!(status.message.contains(phrase), "{}", status.message);
    }
}
