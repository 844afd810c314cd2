//! Reads the traffic counters of a pod's network interfaces.

use super::Pod;

/// A network interface, with all that it has carried so far.
pub struct Interface {
    pub name: String,
    pub received: Traffic,
    pub sent: Traffic,
}

/// An interface's counters for one direction.
pub struct Traffic {
    pub bytes: u64,
    pub packets: u64,
    pub errors: u64,
    pub dropped: u64,
}

impl Pod {
    /// Returns the interfaces in the supervisor's network namespace. For a pod on the host's
    /// network these are the host's, without those that lead to other pods.
    pub(super) fn interfaces(&self) -> Vec<Interface> {
        let Some(pid) = self.supervisor_pid() else {
            return Vec::new();
        };
        let table = std::fs::read_to_string(format!("/proc/{pid}/net/dev")).unwrap_or_default();
        table
            .lines()
            .filter_map(parse_interface)
            .filter(|interface| self.reports_interface(&interface.name))
            .collect()
    }

    fn reports_interface(&self, name: &str) -> bool {
        let leads_to_other_pod = !self.config.has_own_network() && name.starts_with("veth");
        name != "lo" && !name.starts_with(protocol::TAP_PREFIX) && !leads_to_other_pod
    }
}

/// Parses a line of `/proc/net/dev`: a name, eight columns for receiving, then those for sending.
fn parse_interface(line: &str) -> Option<Interface> {
    let (name, columns) = line.rsplit_once(':')?;
    let columns: Vec<u64> = columns
        .split_whitespace()
        .map_while(|number| number.parse().ok())
        .collect();
    Some(Interface {
        name: name.trim().into(),
        received: parse_traffic(&columns)?,
        sent: parse_traffic(columns.get(8..)?)?,
    })
}

fn parse_traffic(columns: &[u64]) -> Option<Traffic> {
    let &[bytes, packets, errors, dropped] = columns.first_chunk()?;
    Some(Traffic {
        bytes,
        packets,
        errors,
        dropped,
    })
}
