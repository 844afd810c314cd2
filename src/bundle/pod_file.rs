//! The names of the files that the daemon writes for a pod. Each has the same name in the pod's
//! directory and in its apps' `/etc`.

/// The file with the pod's hostname.
pub const HOSTNAME: &str = "hostname";
/// The pod's table of hosts and addresses.
pub const HOSTS: &str = "hosts";
/// The pod's DNS settings.
pub const RESOLV_CONF: &str = "resolv.conf";
/// The files that are mounted in each app's `/etc`.
pub const ALL: [&str; 3] = [HOSTNAME, HOSTS, RESOLV_CONF];
