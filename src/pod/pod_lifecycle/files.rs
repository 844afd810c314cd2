//! The files that a pod's apps find in `/etc`.

use std::fs::{self, Permissions};
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use protocol::bail_with_code;
use protocol::error::OrAbsent;

use super::resolver;
use crate::bundle::pod_file;
use crate::request::{Dns, PodConfig};

/// The names and contents of a pod's `hostname`, `hosts` and `resolv.conf`.
pub struct Files([(&'static str, Vec<u8>); 3]);

impl Files {
    /// Works out the files' contents. A pod without DNS settings gets `default_resolv_conf`, or
    /// else the host's file.
    pub fn for_pod(config: &PodConfig, default_resolv_conf: Option<&str>) -> Result<Self> {
        let resolv_conf = match (&config.dns, default_resolv_conf) {
            _ if config.by_cli => {
                resolv_conf(&resolver::for_pod(config, default_resolv_conf)?)?.into()
            }
            (Some(dns), _) => resolv_conf(dns)?.into(),
            (None, Some(default)) => default.into(),
            (None, None) => read_host_file(pod_file::RESOLV_CONF)?,
        };
        let hostname = format!(
            "{}\n",
            single_line("hostname", &config.effective_hostname())?
        );
        // kubelet mounts its own hosts file over this one.
        let hosts = hosts(config, &[])?;

        Ok(Self([
            (pod_file::HOSTNAME, hostname.into()),
            (pod_file::HOSTS, hosts),
            (pod_file::RESOLV_CONF, resolv_conf),
        ]))
    }

    /// Writes the files into `dir`, readable by every user.
    pub fn write(&self, dir: &Path) -> Result<()> {
        for (name, content) in &self.0 {
            let path = dir.join(name);
            let action = || format!("write {}", path.display());
            fs::write(&path, content).with_context(action)?;
            fs::set_permissions(&path, Permissions::from_mode(0o644)).with_context(action)?;
        }
        Ok(())
    }
}

/// Puts a pod's addresses in its hosts file, once it has them.
pub fn write_hosts(config: &PodConfig, addresses: &[IpAddr], dir: &Path) -> Result<()> {
    let path = dir.join(pod_file::HOSTS);
    fs::write(&path, hosts(config, addresses)?).with_context(|| format!("write {}", path.display()))
}

/// Returns a pod's hosts file. One of the command line's can find its own name in it.
fn hosts(config: &PodConfig, addresses: &[IpAddr]) -> Result<Vec<u8>> {
    if !config.by_cli {
        return read_host_file(pod_file::HOSTS);
    }

    let mut content = Vec::new();
    let mut lines = Vec::new();
    if config.has_own_network() {
        let hostname = config.effective_hostname();
        lines.push("127.0.0.1\tlocalhost".to_owned());
        lines.push("::1\tlocalhost ip6-localhost ip6-loopback".to_owned());
        if addresses.is_empty() {
            lines.push(format!("127.0.1.1\t{hostname}"));
        }
        for address in addresses {
            lines.push(format!("{address}\t{hostname}"));
        }
    } else {
        content = read_host_file(pod_file::HOSTS)?;
        if !content.is_empty() && !content.ends_with(b"\n") {
            content.push(b'\n');
        }
    }

    for line in lines.iter().chain(&config.extra_hosts) {
        content.extend(single_line("host", line)?.as_bytes());
        content.push(b'\n');
    }
    Ok(content)
}

/// Reads a file in the host's `/etc`. A missing file counts as empty.
fn read_host_file(name: &str) -> Result<Vec<u8>> {
    let content = fs::read(Path::new("/etc").join(name))
        .or_absent()
        .with_context(|| format!("read /etc/{name}"))?;
    Ok(content.unwrap_or_default())
}

fn resolv_conf(dns: &Dns) -> Result<String> {
    let mut text = resolv_conf_line("search", &dns.searches)?;
    for server in &dns.servers {
        text += &resolv_conf_line("nameserver", std::slice::from_ref(server))?;
    }
    text += &resolv_conf_line("options", &dns.options)?;
    Ok(text)
}

/// Returns a line with the keyword and its values, or an empty string if there are no values.
fn resolv_conf_line(keyword: &str, values: &[String]) -> Result<String> {
    if values.is_empty() {
        return Ok(String::new());
    }
    let values = values
        .iter()
        .map(|value| single_line("DNS setting", value))
        .collect::<Result<Vec<_>>>()?;
    Ok(format!("{keyword} {}\n", values.join(" ")))
}

/// Drops line breaks from the end of a value, and refuses any other. A break inside a value would
/// let it add a line of its own to the file.
fn single_line<'a>(what: &str, text: &'a str) -> Result<&'a str> {
    let trimmed = text.trim_end_matches(['\r', '\n']);
    if trimmed.contains(['\r', '\n']) {
        bail_with_code!(InvalidArgument, "the {what} {text:?} contains a line break");
    }
    Ok(trimmed)
}
