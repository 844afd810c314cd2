//! The runtime's side of the Container Network Interface.

mod arguments;
mod config;
mod detach;
mod leases;
mod plugin;
mod quantity;
mod result;
mod version;

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
pub use arguments::PodFacts;
use parking_lot::RwLock;
use protocol::bail_with_code;
use protocol::error::{Code, ContextWithCode};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use self::config::NetworkList;
use self::plugin::Invocation;
use self::result::AddResult;
use self::version::Version;
use super::namespace;
use super::slirp::Slirp;
use crate::request::Port;
use crate::rootless::{self, Rootless};
use crate::support::{blocking, disk, text};

pub(super) const ROOTS_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
pub(super) const INTERFACE: &str = "eth0";
/// A little less than kubelet's two minutes for a call, so that it hears which plugin hung.
const TIMEOUT: Duration = Duration::from_secs(110);
/// kubelet gives a pod's start twice as long.
const ADD_TIMEOUT: Duration = Duration::from_secs(230);

pub struct Cni {
    conf_dir: PathBuf,
    bin_dirs: Vec<PathBuf>,
    /// Whether plugins get the daemon's proxy variables.
    uses_proxy: bool,
    /// Holds each running plugin's standard input.
    scratch_dir: PathBuf,
    pod_cidr_file: PathBuf,
    pod_cidrs: RwLock<Vec<String>>,
    rootless: Option<(Arc<Rootless>, Arc<Slirp>)>,
}

/// All that a DEL needs. It is recorded before the ADD, so DEL needs neither today's configuration nor our memory.
#[derive(Clone, Serialize, Deserialize)]
pub struct Attachment {
    pod_id: String,
    network: NetworkList,
    args: String,
    capability_args: Map<String, Value>,
    /// What ADD returned, if it succeeded.
    result: Option<Value>,
}

impl Attachment {
    /// The first is the primary one, and is IPv4 if any is.
    pub fn addresses(&self) -> Vec<IpAddr> {
        self.result
            .as_ref()
            .map(|result| result::addresses(result, INTERFACE))
            .unwrap_or_default()
    }

    pub fn result(&self) -> Option<&Value> {
        self.result.as_ref()
    }

    pub fn namespace(&self) -> PathBuf {
        namespace::pin_path(&self.pod_id)
    }
}

impl Cni {
    pub fn new(
        conf_dir: PathBuf,
        bin_dirs: Vec<PathBuf>,
        scratch_dir: PathBuf,
        pod_cidr_file: PathBuf,
        rootless: Option<Arc<Rootless>>,
    ) -> Self {
        let rootless =
            rootless.map(|it| (it.clone(), Arc::new(Slirp::new(it.slirp_socket.clone()))));
        let pod_cidrs = RwLock::new(text::read_json(&pod_cidr_file).unwrap_or_default());
        Self {
            conf_dir,
            bin_dirs,
            uses_proxy: false,
            scratch_dir,
            pod_cidr_file,
            pod_cidrs,
            rootless,
        }
    }

    /// Lets the plugins have the daemon's proxy variables, or not.
    pub fn with_proxy(self, uses_proxy: bool) -> Self {
        Self { uses_proxy, ..self }
    }

    /// Where the host's own would lead nowhere.
    pub fn resolv_conf(&self) -> Option<&str> {
        self.rootless.as_ref().map(|_| rootless::RESOLV_CONF)
    }

    /// Gives each of these pods exactly these ports on the real host. With root, the plugins have done that.
    pub async fn open_host_ports(&self, pods: Vec<(String, Vec<Port>)>) -> Result<()> {
        let Some((_, slirp)) = self.rootless.clone() else {
            return Ok(());
        };
        blocking(move || {
            slirp.set(
                pods.iter()
                    .map(|(id, ports)| (id.as_str(), ports.as_slice())),
            )
        })
        .await
    }

    /// kubelet says this once, so it is kept on disk. Plugins with the `ipRanges` capability get it.
    pub fn set_pod_cidrs(&self, comma_separated: &str) -> Result<()> {
        let cidrs: Vec<_> = comma_separated
            .split(',')
            .map(|cidr| cidr.trim().to_owned())
            .collect();
        if let Some(bad) = cidrs.iter().find(|cidr| !is_address_range(cidr)) {
            bail_with_code!(
                InvalidArgument,
                "the pod CIDR {bad:?} is not an address range"
            );
        }
        let mut current = self.pod_cidrs.write();
        disk::save(&self.pod_cidr_file, &cidrs)?;
        *current = cidrs;
        Ok(())
    }

    /// The configuration is read each time, so a new one takes effect at once.
    fn network(&self, for_cli: bool) -> Result<NetworkList> {
        let network = if for_cli {
            cli_network()?
        } else {
            NetworkList::load(&self.conf_dir)?
        };
        network
            .plugins
            .iter()
            .try_for_each(|plugin| plugin::find(&self.bin_dirs, plugin).map(drop))?;
        Ok(network)
    }

    /// The list that a pod on `recorded` would get today.
    fn list_in_place_of(&self, recorded: &NetworkList) -> Result<NetworkList> {
        let for_cli = cli_network()?;
        if for_cli.name == recorded.name {
            Ok(for_cli)
        } else {
            NetworkList::load(&self.conf_dir)
        }
    }

    /// Why pods cannot get a network now, if they cannot.
    pub async fn check(&self) -> Result<()> {
        let network = self.network(false)?;
        for plugin in network
            .plugins
            .iter()
            .filter(|_| network.is_at_least(Version::STATUS))
        {
            let input = network.input_for(plugin, &Map::new(), None);
            self.invocation("STATUS", TIMEOUT).run(&input, None).await?;
        }
        Ok(())
    }

    /// Whether the plugins are there for the CLI's own network.
    pub fn check_for_cli(&self) -> Result<()> {
        self.network(true).map(drop)
    }

    /// Runs `work` in the network namespace that has the far ends of the pods' links.
    pub fn among_the_pods(&self, work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
        match &self.rootless {
            Some((rootless, _)) => rootless.in_network(work),
            None => work(),
        }
    }

    pub fn plan(&self, for_cli: bool, pod: &PodFacts<'_>) -> Result<Attachment> {
        let network = self
            .network(for_cli)
            .context_with_code(Code::FailedPrecondition, || {
                "the network is not ready".into()
            })?;
        // The real host's addresses are slirp4netns's concern.
        let ports: Vec<_> = pod
            .ports
            .iter()
            .map(|port| {
                if self.rootless.is_some() {
                    Port {
                        host_ip: String::new(),
                        ..port.clone()
                    }
                } else {
                    port.clone()
                }
            })
            .collect();
        let mut capability_args = arguments::capabilities(
            &PodFacts {
                ports: &ports,
                dns: pod.dns.clone(),
                ..*pod
            },
            &self.pod_cidrs.read(),
        )?;
        capability_args.retain(|name, _| {
            network
                .plugins
                .iter()
                .any(|plugin| plugin.has_capability(name))
        });
        Ok(Attachment {
            pod_id: pod.id.into(),
            network,
            args: arguments::args(pod)?,
            capability_args,
            result: None,
        })
    }

    /// After an error, some plugins may have done their part: call `detach`.
    pub async fn attach(&self, mut attachment: Attachment) -> Result<Attachment> {
        let invocation = self.for_pod("ADD", &attachment, &attachment.namespace(), ADD_TIMEOUT);
        let (network, mut result) = (&attachment.network, None);
        for plugin in &network.plugins {
            let input = network.input_for(plugin, &attachment.capability_args, result.as_ref());
            let output = invocation
                .run(&input, Some(&self.input_file(&attachment)))
                .await?;
            // A plugin that prints nothing has changed nothing.
            if !output.trim_ascii().is_empty() {
                let read = AddResult::read(&output, &network.cni_version);
                result = Some(
                    read.with_context(|| format!("CNI plugin {} ADD", plugin.program()))?
                        .to_json(),
                );
            }
        }
        attachment.result = result;
        if attachment.addresses().is_empty() {
            bail_with_code!(
                Unknown,
                "the network {} gave {INTERFACE} no address",
                attachment.network.name
            );
        }
        Ok(attachment)
    }

    fn for_pod(
        &self,
        command: &'static str,
        attachment: &Attachment,
        pin: &Path,
        timeout: Duration,
    ) -> Invocation<'_> {
        Invocation {
            pod_id: attachment.pod_id.clone(),
            namespace: disk::to_text(pin),
            interface: INTERFACE,
            args: attachment.args.clone(),
            ..self.invocation(command, timeout)
        }
    }

    /// One that is about no pod.
    fn invocation(&self, command: &'static str, timeout: Duration) -> Invocation<'_> {
        Invocation {
            bin_dirs: &self.bin_dirs,
            rootless: self.rootless.as_ref().map(|(rootless, _)| &**rootless),
            uses_proxy: self.uses_proxy,
            command,
            pod_id: String::new(),
            namespace: String::new(),
            interface: "",
            args: String::new(),
            timeout,
        }
    }

    fn input_file(&self, attachment: &Attachment) -> PathBuf {
        self.scratch_dir.join(format!("{}.cni", attachment.pod_id))
    }
}

fn cli_network() -> Result<NetworkList> {
    Ok(serde_json::from_str(include_str!(
        "../../../dist/cli-network.conflist"
    ))?)
}

fn is_address_range(cidr: &str) -> bool {
    let Some((address, prefix)) = cidr.split_once('/') else {
        return false;
    };
    match (address.parse::<IpAddr>(), prefix.parse::<u8>()) {
        (Ok(IpAddr::V4(_)), Ok(bits)) => bits <= 32,
        (Ok(IpAddr::V6(_)), Ok(bits)) => bits <= 128,
        _ => false,
    }
}
