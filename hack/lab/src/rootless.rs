//! Adds an ordinary user to a test node, and runs a daemon as that user.

use std::path::Path;

use crate::Cri;
use crate::runtime::{CERTS_DIR, CNI_CONFIG, bridge, portmap, set_network};
use crate::shell::{sh, tool, until, write};

/// The ID of the user, whose name is `tester`.
pub const UID: u32 = 4242;
/// The start of the user's range in `/etc/subuid` and `/etc/subgid`.
pub const FIRST_SUBORDINATE_ID: u32 = 700_000;
/// The user's home directory.
pub const HOME: &str = "/var/tester";
/// The state directory of the user's daemon.
pub const STATE: &str = "/run/user/4242/nacelle";
/// A prefix that runs a command as the user, with no capabilities.
pub const AS_USER: &str = "setpriv --reuid tester --regid tester --init-groups \
                           env -i -C /var/tester HOME=/var/tester \
                           XDG_RUNTIME_DIR=/run/user/4242 PATH=/var/tester/bin:/usr/bin:/bin";

/// Creates the user, with a copy of the node's network and registry configuration. The user also
/// gets copies of nacelle and of `tools`, since the originals may be in directories that only root
/// can read.
pub fn add_user(nacelle: &Path, tools: &[&str]) {
    let mut bridge = bridge();
    // Only traffic from the address of the daemon's network namespace can leave that namespace.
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
    for file in ["/etc/subuid", "/etc/subgid"] {
        write(file, format!("tester:{FIRST_SUBORDINATE_ID}:200000\n"));
    }
    write(
        "/etc/crictl.yaml",
        format!("runtime-endpoint: unix://{STATE}/nacelle.sock\ntimeout: 60\n"),
    );
}

/// Starts the user's systemd, as a login would.
pub fn start_user_manager() {
    sh(&format!(
        "systemd-run --quiet --unit user@{UID} --slice user --uid tester --service-type notify \
         --property Delegate=yes --property TasksMax=infinity \
         --setenv XDG_RUNTIME_DIR=/run/user/{UID} /lib/systemd/systemd --user"
    ));
    until("the user's bus is up", || {
        std::fs::metadata(format!("/run/user/{UID}/bus"))
    });
}

/// Starts the daemon as `runtime.service` of the user's systemd, and returns a client.
pub fn start_daemon(flags: &str) -> Cri {
    sh(&format!(
        "{AS_USER} systemd-run --user --quiet --collect --unit runtime --service-type notify \
         {HOME}/bin/nacelle daemon {flags} ||
        {{ journalctl --no-pager --lines 20; exit 1; }}"
    ));
    client()
}

/// Returns a client of the user's daemon, once that daemon serves.
pub fn client() -> Cri {
    let cri = Cri::as_user(&format!("{STATE}/nacelle.sock"), UID);
    cri.wait_until_serving();
    cri
}

/// Returns a prefix that runs a command in the daemon's namespaces, where the pods' bridge is. A
/// rootless kubelet would run there too.
pub fn in_bridge_namespace() -> String {
    format!(
        "{AS_USER} nsenter --preserve-credentials --user --mount --net --target {}",
        sh(&format!("cat {STATE}/namespaces.pid"))
    )
}
