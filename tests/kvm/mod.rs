//! Tests pods in virtual machines. The machines are emulated and slow to boot, so each test checks
//! several things in one pod.

mod acceleration;
mod apps;
mod isolation;
mod networking;
mod requests;

use lab::api::*;
use lab::client::Pod;
use lab::node::nacelle;
use lab::shell::{try_sh, until};
use lab::{Node, flavour};

/// A script that serves the pod's hostname over HTTP.
const SERVER: &str = "hostname >/var/www/index.html; exec httpd -f -h /var/www";

/// Builds the flavour `kvm` with these flags of `nacelle stage1 build`, and runs a pod in it.
fn boot(node: &Node, config: PodSandboxConfig, flags: &str) -> Pod {
    boot_as(node, "kvm", config, flags)
}

/// Builds a flavour named `name`, and runs a pod in it.
fn boot_as(node: &Node, name: &str, config: PodSandboxConfig, flags: &str) -> Pod {
    flavour::build_bootable(&nacelle(), name, flags);
    node.try_run_pod_as(name, config).unwrap()
}

/// Waits until `address` answers over HTTP, and returns its page.
fn fetch(address: &str) -> String {
    until("the pod answers", || {
        try_sh(&format!(
            "curl --silent --fail --max-time 5 'http://{address}'"
        ))
    })
}
