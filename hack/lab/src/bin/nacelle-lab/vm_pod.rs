//! Runs a pod in a virtual machine on a test host, with the commands that the manual gives.

use std::path::Path;

use lab::image::Image;
use lab::runtime::{Runtime, prepare_node};
use lab::shell::{try_sh, until, write};
use lab::{leftovers, sh};

/// Builds a flavour from the host's kernel, runs a web server in it, and removes that again.
pub fn run(nacelle: &Path) {
    assert!(
        lab::node::is_on_test_host(),
        "this needs a test host; see hack/vm"
    );
    assert!(
        sh("nproc") == "1",
        "an emulated host runs guests only if it has one processor; set NACELLE_VM_CPUS=1"
    );
    prepare_node().push("library/busybox:latest", &Image::busybox());
    if Path::new("/sys/fs/selinux/enforce").exists() {
        write("/etc/nacelle/config.toml", "selinux = true");
    }
    let cri = Runtime::Nacelle.start(nacelle);
    // The host's emulated processor offers hardware virtualization, and is slow.
    sh("nacelle stage1 build --name kvm
        sed -i 's/^boot-timeout-seconds.*/boot-timeout-seconds = 600/' /etc/nacelle/stage1.d/kvm.toml");
    let findings = sh("nacelle doctor");
    println!("{findings}");
    assert!(!findings.contains(" warning "));

    let server = "uname -rm >/var/www/index.html; exec httpd -f -h /var/www";
    sh(&format!(
        "nacelle run -d --name web --stage1 kvm busybox -- sh -c '{server}'"
    ));
    let pod = sh("nacelle status web -o json | jq -r .id");
    let address = cri.try_pod_status(&pod).unwrap().network.unwrap().ip;
    let fetch = format!("curl --silent --show-error --fail --max-time 60 {address}");
    let page = until("the pod answers", || try_sh(&fetch));
    assert_eq!(page, sh("uname -rm"));
    let read_boot_id = "cat /proc/sys/kernel/random/boot_id";
    assert_ne!(
        sh(&format!("nacelle enter web -- {read_boot_id}")),
        sh(read_boot_id)
    );

    sh("nacelle rm --force web");
    leftovers::assert_none();
    println!("==> a pod has run in a virtual machine, on Linux {page}");
}
