//! Reads and converts the result of ADD, in any version of the specification.
//!
//! As under libcni, the next plugin gets a result with only the keys of its version, in their usual
//! spelling.

use std::net::IpAddr;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::version::Version;
use crate::support::go;

/// A plugin's answer to ADD. It has the keys of every version.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AddResult {
    cni_version: String,
    interfaces: Vec<Interface>,
    ips: Vec<Address>,
    routes: Vec<Route>,
    dns: Dns,
    ip4: Option<Family>,
    ip6: Option<Family>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Interface {
    name: String,
    mac: String,
    sandbox: String,
    mtu: i64,
    socket_path: String,
    #[serde(rename = "pciID")]
    pci_id: String,
}

#[derive(Deserialize)]
struct Address {
    /// An index into the result's `interfaces`.
    interface: Option<i64>,
    address: String,
    gateway: String,
}

#[derive(Deserialize)]
struct Route {
    dst: String,
    gw: String,
    mtu: i64,
    advmss: i64,
    priority: i64,
    table: Option<i64>,
    scope: Option<i64>,
}

#[derive(Serialize, Deserialize)]
struct Dns {
    nameservers: Vec<String>,
    domain: String,
    search: Vec<String>,
    options: Vec<String>,
}

/// The one address of an IP family, with its routes, as results had it before version 0.3.
#[derive(Deserialize)]
struct Family {
    ip: String,
    gateway: String,
    routes: Vec<Route>,
}

impl AddResult {
    /// Reads what a plugin printed. A result that names no version has the network's.
    pub fn read(output: &[u8], network_version: &str) -> Result<Self> {
        let mut result: Self = go::json("its result", output)?;
        if result.cni_version.is_empty() {
            let version = if network_version.is_empty() {
                "0.1.0"
            } else {
                network_version
            };
            result.cni_version = version.into();
        }
        result.move_families_into_lists();

        for entry in &result.ips {
            address_of(&entry.address)
                .with_context(|| format!("its result has the address {:?}", entry.address))?;
        }
        Ok(result)
    }

    /// Moves the addresses and routes of a result from before version 0.3 into the lists.
    fn move_families_into_lists(&mut self) {
        for family in [self.ip4.take(), self.ip6.take()].into_iter().flatten() {
            if self.ips.iter().any(|listed| listed.address == family.ip) {
                continue;
            }
            self.ips.push(Address {
                interface: None,
                address: family.ip,
                gateway: family.gateway,
            });
            self.routes.extend(family.routes);
        }
    }

    /// Reads the result that is kept in a pod's record.
    pub fn from_record(recorded: &Value) -> Result<Self> {
        Self::read(&serde_json::to_vec(recorded)?, "")
    }

    /// Returns the result in the version that the plugin answered in.
    pub fn to_json(&self) -> Value {
        self.to_version(&self.cni_version)
    }

    /// Returns the result with the keys of this version. A malformed version counts as the newest.
    pub fn to_version(&self, version_text: &str) -> Value {
        let version = Version::parse(version_text).unwrap_or(Version::NEWEST);
        let mut result = json!({"cniVersion": version_text, "dns": without_zeros(json!(self.dns))});
        if version < Version::LISTS {
            result["ip4"] = self.family_to_json(false);
            result["ip6"] = self.family_to_json(true);
        } else {
            result["interfaces"] = self
                .interfaces
                .iter()
                .map(|interface| interface.to_json(version))
                .collect();
            result["ips"] = self
                .ips
                .iter()
                .map(|address| address.to_json(version))
                .collect();
            result["routes"] = self.routes.iter().map(Route::to_json).collect();
        }

        let mut result = without_zeros(result);
        if version < Version::ONE && result.get("dns").is_none() {
            result["dns"] = json!({});
        }
        result
    }

    fn family_to_json(&self, ipv6: bool) -> Value {
        let Some(first) = self
            .ips
            .iter()
            .find(|entry| is_ipv6(&entry.address) == ipv6)
        else {
            return Value::Null;
        };
        let routes: Vec<_> = self
            .routes
            .iter()
            .filter(|route| is_ipv6(&route.dst) == ipv6)
            .map(Route::to_json)
            .collect();
        without_zeros(json!({"ip": first.address, "gateway": first.gateway, "routes": routes}))
    }
}

impl Interface {
    fn to_json(&self, version: Version) -> Value {
        let mut entry = json!({"mac": self.mac, "sandbox": self.sandbox});
        if version >= Version::ONE {
            entry["mtu"] = json!(self.mtu);
            entry["socketPath"] = json!(self.socket_path);
            entry["pciID"] = json!(self.pci_id);
        }
        let mut entry = without_zeros(entry);
        entry["name"] = json!(self.name);
        entry
    }
}

impl Address {
    fn to_json(&self, version: Version) -> Value {
        let mut entry = without_zeros(json!({"address": self.address, "gateway": self.gateway}));
        if let Some(index) = self.interface {
            entry["interface"] = json!(index);
        }
        if version < Version::ONE {
            entry["version"] = json!(if is_ipv6(&self.address) { "6" } else { "4" });
        }
        entry
    }
}

impl Route {
    fn to_json(&self) -> Value {
        let mut entry = without_zeros(json!({
            "dst": self.dst,
            "gw": self.gw,
            "mtu": self.mtu,
            "advmss": self.advmss,
            "priority": self.priority,
        }));
        // These two are kept even if they are 0, which is a real table and a real scope.
        for (key, value) in [("table", self.table), ("scope", self.scope)] {
            if let Some(value) = value {
                entry[key] = json!(value);
            }
        }
        entry
    }
}

/// Leaves out the keys of an object whose values are empty or 0.
fn without_zeros(mut object: Value) -> Value {
    let zeros = [
        Value::Null,
        json!(""),
        json!(0),
        json!([]),
        Value::Object(Map::new()),
    ];
    if let Value::Object(entries) = &mut object {
        entries.retain(|_, value| !zeros.contains(value));
    }
    object
}

/// Returns the addresses in a recorded result that are on `interface`, or that name no interface.
/// The first IPv4 address is moved to the front.
pub fn addresses(result: &Value, interface: &str) -> Vec<IpAddr> {
    let listed = result["ips"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|entry| is_on_interface(result, entry, interface))
        .map(|entry| &entry["address"]);
    let before_0_3 = [&result["ip4"]["ip"], &result["ip6"]["ip"]];
    let mut addresses: Vec<_> = listed
        .chain(before_0_3)
        .filter_map(|cidr| address_of(cidr.as_str()?))
        .collect();

    if let Some(first_ipv4) = addresses.iter().position(IpAddr::is_ipv4) {
        addresses[..=first_ipv4].rotate_right(1);
    }
    addresses
}

/// Returns whether an entry of the result's `ips` is on `interface`, or names no interface.
fn is_on_interface(result: &Value, entry: &Value, interface: &str) -> bool {
    match entry["interface"].as_u64().map(usize::try_from) {
        Some(Ok(index)) => result["interfaces"][index]["name"] == interface,
        _ => true,
    }
}

/// Returns the address in a text such as `10.0.0.2/24`. An IPv4 address that is written as IPv6
/// counts as IPv4.
pub fn address_of(cidr: &str) -> Option<IpAddr> {
    let address: IpAddr = cidr.split('/').next()?.parse().ok()?;
    Some(address.to_canonical())
}

fn is_ipv6(cidr: &str) -> bool {
    address_of(cidr).is_some_and(|address| address.is_ipv6())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_pods_interface_counts() {
        let result = json!({
            "interfaces": [{"name": "cni0"}, {"name": "eth0"}],
            "ips": [
                {"interface": 0, "address": "10.0.0.1/24"},
                {"interface": 1, "address": "fd00::2/64"},
                {"address": "10.0.0.2/24"},
            ],
        });
        assert_eq!(
            format!("{:?}", addresses(&result, "eth0")),
            "[10.0.0.2, fd00::2]"
        );
        assert_eq!(
            format!(
                "{:?}",
                addresses(&json!({"ip4": {"ip": "10.0.0.3/8"}}), "eth0")
            ),
            "[10.0.0.3]"
        );
    }
}
