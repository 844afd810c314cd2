//! Tests hardware acceleration, on machines whose `/dev/kvm` works, hangs or is missing.

use lab::client::Pod;
use lab::node::{assert_refused, nacelle};
use lab::request::{app, pod};
use lab::{Code, Init, Node, flavour, in_node, sh};
use serde_json::json;

/// Builds the flavour `kvm` with hardware acceleration, which is the default.
fn build_accelerated(boot_timeout_seconds: u32) {
    flavour::build(&nacelle(), "kvm", "");
    flavour::set_boot_timeout("kvm", boot_timeout_seconds);
}

/// Checks that the pod runs the guest's kernel, and that QEMU uses KVM for it.
fn assert_runs_accelerated(node: &Node, pod: &Pod) {
    assert_eq!(
        node.output_of(pod, app("app", "uname -r")),
        flavour::release()
    );
    sh("ls -l /proc/$(pgrep qemu-system)/fd | grep kvm-vcpu");
}

#[test]
#[ignore = "needs a /dev/kvm that can run a guest, which the test VM has"]
fn hardware_acceleration_runs_the_pod() {
    in_node(Init::Systemd, |node| {
        build_accelerated(300);
        let web = node.try_run_pod_as("kvm", pod("web")).unwrap();
        assert_runs_accelerated(node, &web);
    });
}

/// A machine's `/dev/kvm` may work, be missing, or hang every guest. This test accepts any of those
/// machines, as long as the pod is not silently emulated.
#[test]
fn hardware_acceleration_never_falls_back_to_emulation() {
    in_node(Init::Systemd, |node| {
        build_accelerated(10);
        match node.try_run_pod_as("kvm", pod("web")) {
            Ok(web) => assert_runs_accelerated(node, &web),
            Err(status) => {
                let message = status.message();
                let (_, from_qemu) = message.split_once("QEMU has ended").unwrap_or_default();
                assert!(
                    message.contains("/dev/kvm") || from_qemu.to_lowercase().contains("kvm"),
                    "{status:?}"
                );
            }
        }
    });
}

#[test]
fn without_dev_kvm_the_commands_work_and_say_that_it_is_missing() {
    in_node(Init::Systemd, |node| {
        // The node has a /dev of its own, so the machine keeps its device.
        sh("rm -f /dev/kvm");
        flavour::build(&nacelle(), "kvm", "");

        for command in ["nacelle stage1 list", "nacelle doctor"] {
            let output = lab::cli::stdout_of(command);
            assert!(output.contains("open /dev/kvm"), "{command}: {output}");
        }

        assert_refused(
            node.try_run_pod_as("kvm", pod("web")),
            Code::FailedPrecondition,
            &["the flavour kvm cannot run here", "open /dev/kvm"],
        );

        flavour::build(&nacelle(), "kvm", "--accel tcg");
        let flavours = lab::cli::json("stage1 list");
        assert_eq!(flavours[0]["name"], "kvm");
        assert_eq!(flavours[0]["problem"], json!(null));
    });
}
