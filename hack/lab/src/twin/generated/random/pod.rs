//! Draws the choices for a pod.

use super::Chooser;
use crate::twin::generated::case::PodChoice;

impl Chooser {
    /// Draws a pod's namespaces, DNS settings and sysctls.
    pub(super) fn pod(&mut self) -> Vec<PodChoice> {
        use PodChoice::*;

        let mut pod = if self.one_in(6) {
            self.some_of([(1, UserNamespace), (3, SharedPid)])
        } else {
            let pid = if self.one_in(2) { HostPid } else { SharedPid };
            self.some_of([(2, HostNetwork), (4, HostIpc), (3, pid)])
        };
        let dns = Dns {
            servers: self.texts(&["10.96.0.10", "fd00::a"]),
            searches: self.texts(&["svc.cluster.local", "example.", "."]),
            options: self.texts(&["ndots:5", "edns0", "ndots:2 timeout:1", "rotate "]),
        };
        pod.extend(self.some_of([(1, dns), (3, PrivilegedPod)]));

        // A pod may set sysctls only in namespaces of its own.
        let sysctl = |key: &str, value: &str| Sysctl(key.into(), value.into());
        if !pod.contains(&HostNetwork) {
            pod.extend(self.some_of([
                (5, sysctl("net.ipv4.ip_unprivileged_port_start", "80")),
                (5, sysctl("net.ipv4.ip_local_port_range", "2000 3000")),
                (8, sysctl("net.ipv4.ping_group_range", "0 1000")),
            ]));
        }
        if !pod.contains(&HostIpc) && self.one_in(6) {
            pod.push(sysctl("kernel.shm_rmid_forced", "1"));
        }
        pod
    }
}
