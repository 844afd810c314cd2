//! The files that the daemon writes for a pod, by their names in its directory and in its apps' `/etc`.

pub const HOSTNAME: &str = "hostname";
pub const HOSTS: &str = "hosts";
pub const RESOLV_CONF: &str = "resolv.conf";
pub const ALL: [&str; 3] = [HOSTNAME, HOSTS, RESOLV_CONF];
