//! The runtime's side of the Container Network Interface.

mod arguments;
mod config;
mod leases;
mod plugin;
mod result;

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
pub use arguments::{PodFacts, Port};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use stage1::error::{Blame, Code};
use stage1::refuse;

use self::config::NetworkList;
use self::plugin::Invocation;
use super::namespace;
use super::slirp::Slirp;
use crate::rootless::{self, Rootless};
use crate::support::{blocking, disk, text};

pub(super) const ROOTS_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
pub(super) const INTERFACE: &str = "eth0";
/// Less than kubelet's deadline for the call, so that it hears which plugin hung.
const TIMEOUT: Duration = Duration::from_secs(100);
const STATUS_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Cni {
    conf_dir: PathBuf,
    bin_dirs: Vec<PathBuf>,
    /// Holds each running plugin's standard input.
    scratch_dir: PathBuf,
    pod_cidr_file: PathBuf,
    pod_cidrs: RwLock<Vec<String>>,
    rootless: Option<(Arc<Rootless>, Arc<Slirp>)>,
}

/// All that a DEL needs. It is recorded before the ADD, so DEL depends on neither today's configuration nor our memory.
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
    /// IPv4 first.
    pub fn addresses(&self) -> Vec<IpAddr> {
        self.result.as_ref().map(|result| result::addresses(result, INTERFACE)).unwrap_or_default()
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
        let rootless = rootless.map(|it| (it.clone(), Arc::new(Slirp::new(it.slirp_socket.clone()))));
        let pod_cidrs = RwLock::new(text::read_json(&pod_cidr_file).unwrap_or_default());
        Self { conf_dir, bin_dirs, scratch_dir, pod_cidr_file, pod_cidrs, rootless }
    }

    /// Where the host's own would lead nowhere.
    pub fn resolv_conf(&self) -> Option<&str> {
        self.rootless.as_ref().map(|_| rootless::RESOLV_CONF)
    }

    /// Gives each of these pods exactly these ports on the real host. With root, the plugins have done that.
    pub async fn open_host_ports(&self, pods: Vec<(String, Vec<Port>)>) -> Result<()> {
        let Some((_, slirp)) = self.rootless.clone() else { return Ok(()) };
        blocking(move || slirp.set(pods.iter().map(|(id, ports)| (id.as_str(), ports.as_slice())))).await
    }

    /// kubelet says this once, so it is kept on disk. Plugins with the `ipRanges` capability get it.
    pub fn set_pod_cidrs(&self, comma_separated: &str) -> Result<()> {
        let cidrs: Vec<_> = comma_separated.split(',').map(|cidr| cidr.trim().to_owned()).collect();
        if let Some(bad) = cidrs.iter().find(|cidr| !cidr.contains('/') || result::address_of(cidr).is_none()) {
            refuse!(InvalidArgument, "the pod CIDR {bad:?} is not an address range");
        }
        let mut current = self.pod_cidrs.write();
        disk::save(&self.pod_cidr_file, &cidrs)?;
        *current = cidrs;
        Ok(())
    }

    /// The configuration is read each time, so a new one takes effect at once.
    fn network(&self, for_cli: bool) -> Result<NetworkList> {
        let network = if for_cli {
            serde_json::from_str(include_str!("../../../dist/cli-network.conflist"))?
        } else {
            NetworkList::load(&self.conf_dir)?
        };
        network.plugins.iter().try_for_each(|plugin| plugin::find(&self.bin_dirs, plugin).map(drop))?;
        Ok(network)
    }

    /// Why pods cannot get a network now, if they cannot.
    pub async fn check(&self) -> Result<()> {
        let network = self.network(false)?;
        for plugin in network.plugins.iter().filter(|_| network.is_at_least((1, 1))) {
            let input = network.input_for(plugin, &Map::new(), None);
            self.invocation("STATUS", Vec::new(), STATUS_TIMEOUT).run(&input, None).await?;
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
        let network = self.network(for_cli).blame(Code::FailedPrecondition, || "the network is not ready".into())?;
        // The real host's addresses are slirp4netns's concern.
        let ports: Vec<_> =
            pod.ports
                .iter()
                .map(|port| {
                    if self.rootless.is_some() { Port { host_ip: String::new(), ..port.clone() } } else { port.clone() }
                })
                .collect();
        let mut capability_args =
            arguments::capabilities(&PodFacts { ports: &ports, dns: pod.dns.clone(), ..*pod }, &self.pod_cidrs.read())?;
        capability_args.retain(|name, _| network.plugins.iter().any(|plugin| config::has_capability(plugin, name)));
        Ok(Attachment { pod_id: pod.id.into(), network, args: arguments::args(pod)?, capability_args, result: None })
    }

    /// After an error, some plugins may have done their part: call `detach`.
    pub async fn attach(&self, mut attachment: Attachment) -> Result<Attachment> {
        let invocation = self.for_pod("ADD", &attachment, &attachment.namespace());
        let mut result = None;
        for plugin in &attachment.network.plugins {
            let input = attachment.network.input_for(plugin, &attachment.capability_args, result.as_ref());
            result = invocation.run(&input, Some(&self.input_file(&attachment))).await?.or(result);
        }
        attachment.result = result;
        if attachment.addresses().is_empty() {
            refuse!(Unknown, "the network {} gave {INTERFACE} no address", attachment.network.name);
        }
        Ok(attachment)
    }

    /// Every plugin gets its turn, even after one has failed. If ADD never succeeded, failures are only logged: a
    /// plugin that cannot add often cannot delete either, and the pod could then never be removed.
    pub async fn detach(&self, attachment: &Attachment) -> Result<()> {
        let pin = Some(attachment.namespace()).filter(|pin| namespace::exists(pin));
        let has_namespace = pin.is_some();
        let invocation = self.for_pod("DEL", attachment, &pin.unwrap_or_default());
        let (network, input_file) = (&attachment.network, self.input_file(attachment));
        let previous = attachment.result.as_ref().filter(|_| network.is_at_least((0, 4)));
        if attachment.result.is_none() || !has_namespace {
            let network = network.clone();
            blocking(move || leases::release_unowned(&network))
                .await
                .unwrap_or_else(|error| tracing::warn!("{error:#}"));
        }
        let mut outcome = Ok(());
        for plugin in network.plugins.iter().rev() {
            let input = network.input_for(plugin, &attachment.capability_args, previous);
            outcome = outcome.and(invocation.run(&input, Some(&input_file)).await.map(drop));
        }
        match outcome {
            Err(error) if attachment.result.is_none() => tracing::warn!("undo a failed ADD: {error:#}"),
            outcome => outcome.with_context(|| format!("leave the network {}", network.name))?,
        }
        Ok(())
    }

    fn for_pod(&self, command: &'static str, attachment: &Attachment, pin: &Path) -> Invocation<'_> {
        let environment = vec![
            ("CNI_CONTAINERID", attachment.pod_id.clone()),
            ("CNI_NETNS", disk::to_text(pin)),
            ("CNI_IFNAME", INTERFACE.into()),
            ("CNI_ARGS", attachment.args.clone()),
        ];
        self.invocation(command, environment, TIMEOUT)
    }

    fn invocation(
        &self,
        command: &'static str,
        environment: Vec<(&'static str, String)>,
        timeout: Duration,
    ) -> Invocation<'_> {
        Invocation {
            bin_dirs: &self.bin_dirs,
            rootless: self.rootless.as_ref().map(|(rootless, _)| &**rootless),
            command,
            environment,
            timeout,
        }
    }

    fn input_file(&self, attachment: &Attachment) -> PathBuf {
        self.scratch_dir.join(format!("{}.cni", attachment.pod_id))
    }
}
