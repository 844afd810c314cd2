//! Tests pods in virtual machines. The machines are emulated and slow to boot, so each test checks
//! several things in one pod.

mod acceleration;
mod apps;
mod disks;
mod isolation;
mod networking;
mod postgresql;
mod requests;
mod resizing;
mod volumes;

use lab::api::*;
use lab::client::Pod;
use lab::cluster::Cluster;
use lab::node::nacelle;
use lab::shell::{repository, try_sh, until};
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

/// Creates the RuntimeClass `kvm` as nacelle ships it. Without its overhead, a pod's memory limit
/// would leave no room for the guest's kernel.
fn add_runtime_class_with_overhead(cluster: &Cluster) {
    let classes = repository().join("dist/runtime-classes.yaml");
    cluster.kubectl(&format!("apply -f '{}'", classes.display()));
}

/// Waits until `address` answers over HTTP, and returns its page.
fn fetch(address: &str) -> String {
    until("the pod answers", || {
        try_sh(&format!(
            "curl --silent --fail --max-time 5 'http://{address}'"
        ))
    })
}
