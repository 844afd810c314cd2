//! Tests that raw block volumes reach the guest as disks.

use lab::api::{Capability, ContainerConfig, Device};
use lab::node::assert_refused;
use lab::request::{app, idle, pod};
use lab::shell::{tool, try_sh};
use lab::{Code, Init, eventually, flavour, in_node, sh};

use super::boot;

/// A loop device, with a link to it as kubelet makes one.
struct Volume {
    link: String,
    device: String,
}

impl Volume {
    fn create(name: &str, block_size: u32) -> Self {
        let link = format!("/var/{name}");
        let device = sh(&format!(
            "echo {name} >{link}.img; truncate --size 8M {link}.img; \
             losetup --find --show --sector-size {block_size} {link}.img"
        ));
        sh(&format!("ln -s {device} {link}"));
        Self { link, device }
    }

    fn give_to(&self, app: ContainerConfig, path: &str, permissions: &str) -> ContainerConfig {
        let device = Device {
            container_path: path.into(),
            host_path: self.link.clone(),
            permissions: permissions.into(),
        };
        app.with(|app| app.devices.push(device))
    }

    fn first_line(&self) -> String {
        sh(&format!("head -n 1 {}.img", self.link))
    }

    fn is_open_in_qemu(&self) -> bool {
        let script = format!("find /proc/$(pgrep qemu-system)/fd -lname {}", self.device);
        !sh(&script).is_empty()
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        let _ = try_sh(&format!("losetup --detach {}", self.device));
    }
}

#[test]
fn a_block_volume_is_a_disk_for_as_long_as_an_app_has_it() {
    in_node(Init::Systemd, |node| {
        let web = boot(node, pod("web").privileged(), "");
        let data = Volume::create("data", 512);
        let archive = Volume::create("archive", 4096);

        let config = data
            .give_to(idle("writer"), "/dev/data", "mrw")
            .with(|app| app.security().readonly_rootfs = true);
        let writer = node.add(&web, archive.give_to(config, "/disks/archive", "r"));
        let script = "head -qn 1 /dev/data /disks/archive; blockdev --getsize64 /dev/data; \
                      echo written | dd of=/dev/data conv=fsync 2>/dev/null";
        assert_eq!(node.exec(&writer, script), "data\narchive\n8388608");
        assert_eq!(data.first_line(), "written");

        // An app that has not been given the disk cannot open it.
        let number = node.exec(&writer, "stat -c '0x%t 0x%T' /dev/data");
        let script = format!(
            "mknod /dev/stolen b $(printf '%d %d' {number}) && ! head -n 1 /dev/stolen 2>&1"
        );
        let stranger = app("stranger", &script).with(|app| {
            app.security().capabilities = Some(Capability {
                add_capabilities: vec!["MKNOD".into()],
                ..Default::default()
            });
        });
        let said = node.output_of(&web, stranger);
        assert!(said.contains("Operation not permitted"), "{said}");

        // Another app gets the same disk, and its end does not take that from the first.
        let reader = data.give_to(
            app("reader", "stat -c '0x%t 0x%T' /dev/same"),
            "/dev/same",
            "mrw",
        );
        assert_eq!(node.output_of(&web, reader), number);
        assert_eq!(node.exec(&writer, "head -n 1 /dev/data"), "written");

        // A read-only volume is so even for an app that controls the guest.
        let script = "head -n 1 /dev/archive; blockdev --getss /dev/archive; \
                      blockdev --setrw /dev/archive; \
                      ! echo changed | dd of=/dev/archive conv=fsync 2>/dev/null";
        let config = archive.give_to(app("owner", script).privileged(), "/dev/archive", "r");
        assert_eq!(node.output_of(&web, config), "archive\n4096");
        assert_eq!(archive.first_line(), "archive");

        // What an app has not synced is written before its disk goes.
        node.exec(&writer, "echo last >/dev/data");
        assert!(data.is_open_in_qemu());
        node.remove(&writer);
        eventually("QEMU has closed the devices", || {
            !data.is_open_in_qemu() && !archive.is_open_in_qemu()
        });
        assert_eq!(data.first_line(), "last");

        // The place of the first disk now has another.
        let config = archive.give_to(app("later", "head -n 1 /dev/next"), "/dev/next", "r");
        assert_eq!(node.output_of(&web, config), "archive");
    });
}

#[test]
fn a_flavour_of_the_last_release_refuses_a_block_volume() {
    in_node(Init::Systemd, |node| {
        flavour::build_bootable(&tool("released").join("nacelle"), "kvm", "");
        let web = node.try_run_pod_as("kvm", pod("web")).unwrap();
        let data = Volume::create("data", 512);
        assert_refused(
            node.try_add(&web, data.give_to(idle("app"), "/dev/data", "mrw")),
            Code::FailedPrecondition,
            &["lacks the driver virtio_scsi"],
        );
        eventually("QEMU has closed the device", || !data.is_open_in_qemu());
    });
}
