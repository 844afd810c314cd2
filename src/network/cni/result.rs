//! Reading what ADD returned, in any version of the specification.

use std::net::IpAddr;

use serde_json::Value;

/// Those of `interface`, and those that name none. IPv4 comes first.
pub fn addresses(result: &Value, interface: &str) -> Vec<IpAddr> {
    let is_ours = |entry: &&Value| {
        let index = entry["interface"].as_u64().and_then(|index| usize::try_from(index).ok());
        index.is_none_or(|index| result["interfaces"][index]["name"] == interface)
    };
    let listed = result["ips"].as_array().into_iter().flatten().filter(is_ours).map(|entry| &entry["address"]);
    let before_0_3 = [&result["ip4"]["ip"], &result["ip6"]["ip"]];
    let mut addresses: Vec<_> = listed.chain(before_0_3).filter_map(|cidr| address_of(cidr.as_str()?)).collect();
    addresses.sort_by_key(IpAddr::is_ipv6);
    addresses
}

pub fn address_of(cidr: &str) -> Option<IpAddr> {
    cidr.split('/').next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_pods_interface_counts() {
        let result = json!({
            "interfaces": [{"name": "cni0"}, {"name": "eth0"}],
            "ips": [{"interface": 0, "address": "10.0.0.1/24"}, {"interface": 1, "address": "fd00::2/64"}, {"address": "10.0.0.2/24"}],
        });
        assert_eq!(format!("{:?}", addresses(&result, "eth0")), "[10.0.0.2, fd00::2]");
        assert_eq!(format!("{:?}", addresses(&json!({"ip4": {"ip": "10.0.0.3/8"}}), "eth0")), "[10.0.0.3]");
    }
}
