//! What a pod's network interfaces have carried.

use super::Pod;

pub struct Interface {
    pub name: String,
    pub received: Traffic,
    pub sent: Traffic,
}

pub struct Traffic {
    pub bytes: u64,
    pub packets: u64,
    pub errors: u64,
    pub dropped: u64,
}

impl Pod {
    /// A pod on the host's network has the host's, without those that lead to other pods.
    pub(super) fn interfaces(&self) -> Vec<Interface> {
        let table = self
            .supervisor_pid()
            .and_then(|pid| std::fs::read_to_string(format!("/proc/{pid}/net/dev")).ok());
        let mut interfaces: Vec<_> = table
            .unwrap_or_default()
            .lines()
            .filter_map(parse)
            .collect();
        interfaces.retain(|it| {
            it.name != "lo"
                && !it.name.starts_with(protocol::TAP_PREFIX)
                && (self.config.has_own_network() || !it.name.starts_with("veth"))
        });
        interfaces
    }
}

fn parse(line: &str) -> Option<Interface> {
    let (name, numbers) = line.rsplit_once(':')?;
    let numbers: Vec<u64> = numbers
        .split_whitespace()
        .map_while(|number| number.parse().ok())
        .collect();
    let traffic = |from: usize| {
        let &[bytes, packets, errors, dropped] = numbers.get(from..)?.first_chunk()?;
        Some(Traffic {
            bytes,
            packets,
            errors,
            dropped,
        })
    };
    Some(Interface {
        name: name.trim().into(),
        received: traffic(0)?,
        sent: traffic(8)?,
    })
}
