//! The files that a pod's apps find in `/etc`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use protocol::bail_with_code;
use protocol::error::OrAbsent;

use crate::bundle::pod_file;
use crate::request::{Dns, PodConfig};

pub struct Files([(&'static str, Vec<u8>); 3]);

impl Files {
    /// `default_resolv_conf` stands in for the host's.
    pub fn for_pod(config: &PodConfig, default_resolv_conf: Option<&str>) -> Result<Self> {
        let resolv_conf = match &config.dns {
            Some(dns) => resolv_conf(dns)?.into(),
            None => default_resolv_conf
                .map_or_else(|| hosts_own(pod_file::RESOLV_CONF), |text| Ok(text.into()))?,
        };
        let hostname = format!(
            "{}\n",
            within_line("hostname", &config.effective_hostname())?
        );
        // kubelet mounts its own over this one.
        let hosts = hosts_own(pod_file::HOSTS)?;
        Ok(Self([
            (pod_file::HOSTNAME, hostname.into()),
            (pod_file::HOSTS, hosts),
            (pod_file::RESOLV_CONF, resolv_conf),
        ]))
    }

    pub fn write(&self, dir: &Path) -> Result<()> {
        self.0.iter().try_for_each(|(name, content)| {
            let path = dir.join(name);
            let written = fs::write(&path, content)
                .and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o644)));
            written.with_context(|| format!("write {}", path.display()))
        })
    }
}

fn hosts_own(name: &str) -> Result<Vec<u8>> {
    Ok(fs::read(Path::new("/etc").join(name))
        .or_absent()
        .with_context(|| format!("read /etc/{name}"))?
        .unwrap_or_default())
}

fn resolv_conf(dns: &Dns) -> Result<String> {
    let line = |keyword: &str, words: &[String]| -> Result<String> {
        let words = words
            .iter()
            .map(|text| within_line("DNS setting", text))
            .collect::<Result<Vec<_>>>()?;
        Ok(if words.is_empty() {
            String::new()
        } else {
            format!("{keyword} {}\n", words.join(" "))
        })
    };
    let servers = dns
        .servers
        .chunks(1)
        .map(|server| line("nameserver", server));
    [line("search", &dns.searches)]
        .into_iter()
        .chain(servers)
        .chain([line("options", &dns.options)])
        .collect()
}

/// A line break inside a value would start a line of the value's own choosing. One at its end is dropped.
fn within_line<'a>(what: &str, text: &'a str) -> Result<&'a str> {
    let trimmed = text.trim_end_matches(['\r', '\n']);
    if trimmed.contains(['\r', '\n']) {
        bail_with_code!(InvalidArgument, "the {what} {text:?} contains a line break");
    }
    Ok(trimmed)
}
