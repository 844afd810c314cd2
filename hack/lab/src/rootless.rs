//! An ordinary user in a node, with a daemon of their own.

use std::path::Path;

use crate::Cri;
use crate::runtime::{CERTS_DIR, CNI_CONFIG, bridge, portmap, set_network};
use crate::shell::{sh, tool, until, write};

pub const UID: u32 = 4242;
pub const FIRST_SUBORDINATE_ID: u32 = 700_000;
pub const HOME: &str = "/var/tester";
pub const STATE: &str = "/run/user/4242/nacelle";
/// In front of a command. It then has no capabilities.
pub const AS_USER: &str = "setpriv --reuid tester --regid tester --init-groups env -i -C /var/tester HOME=/var/tester \
                           XDG_RUNTIME_DIR=/run/user/4242 PATH=/var/tester/bin:/usr/bin:/bin";

/// With the node's network and registry configuration, and copies of the programs, whose own directories may be closed.
pub fn add_user(nacelle: &Path, tools: &[&str]) {
    let mut bridge = bridge();
    // Only the namespace's own address leads out.
    bridge["ipMasq"] = true.into();
    set_network(&[bridge, portmap()]);
    let tools: String = tools
        .iter()
        .map(|name| format!(" '{}'", tool(name).display()))
        .collect();
    sh(&format!(
        "useradd --uid {UID} --user-group --home-dir {HOME} tester
        mkdir -p {HOME}/{{bin,.config/cni/net.d,.config/nacelle}} /run/user/{UID}
        cp '{0}' '{0}-stage1' {tools} {HOME}/bin
        cp {CNI_CONFIG} {HOME}/.config/cni/net.d; cp -r {CERTS_DIR} {HOME}/.config/nacelle
        chown -R tester: {HOME} /run/user/{UID}; chmod 666 /dev/net/tun",
        nacelle.display()
    ));
    ["/etc/subuid", "/etc/subgid"]
        .iter()
        .for_each(|file| write(file, format!("tester:{FIRST_SUBORDINATE_ID}:200000\n")));
    write(
        "/etc/crictl.yaml",
        format!("runtime-endpoint: unix://{STATE}/nacelle.sock\ntimeout: 60\n"),
    );
}

/// As a login would.
pub fn start_user_manager() {
    sh(&format!(
        "systemd-run --quiet --unit user@{UID} --slice user --uid tester --service-type notify --property Delegate=yes \
         --property TasksMax=infinity --setenv XDG_RUNTIME_DIR=/run/user/{UID} /lib/systemd/systemd --user"
    ));
    until("the user's bus is up", || {
        std::fs::metadata(format!("/run/user/{UID}/bus"))
    });
}

/// As `runtime.service` of the user's manager.
pub fn start_daemon(flags: &str) -> Cri {
    sh(&format!(
        "{AS_USER} systemd-run --user --quiet --collect --unit runtime --service-type notify {HOME}/bin/nacelle daemon {flags} ||
        {{ journalctl --no-pager --lines 20; exit 1; }}"
    ));
    client()
}

pub fn client() -> Cri {
    let cri = Cri::as_user(&format!("{STATE}/nacelle.sock"), UID);
    cri.wait_until_serving();
    cri
}

/// In front of a command, which then runs where a rootless kubelet would: in the daemon's namespaces.
pub fn among_the_pods() -> String {
    format!(
        "{AS_USER} nsenter --preserve-credentials --user --mount --net --target {}",
        sh(&format!("cat {STATE}/namespaces.pid"))
    )
}
