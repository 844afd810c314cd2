//! The runtime's side of the Container Network Interface.
//!
//! [`Cni::plan`] works out a pod's [`Attachment`], which the caller records. [`Cni::attach`] then
//! runs ADD with it, and [`Cni::detach`] runs DEL.

mod arguments;
mod config;
mod detach;
mod leases;
mod plugin;
mod quantity;
mod result;
mod trial;
mod version;

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
pub use arguments::PodFacts;
use parking_lot::Mutex;
use protocol::bail_with_code;
use protocol::error::{Code, ContextWithCode, OrAbsent};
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
use crate::support::{blocking, disk};

/// The `PATH` that root usually has. A user's lacks the directories of `iptables` and `tc`.
pub const ROOT_SEARCH_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The name of a pod's network interface.
pub(super) const INTERFACE: &str = "eth0";
/// The time that a plugin gets. It is a little less than kubelet's two minutes for a call, so that
/// kubelet hears which plugin hung.
const TIMEOUT: Duration = Duration::from_secs(110);
/// The time that a plugin gets for ADD. kubelet allows twice as long for a pod's start.
const ADD_TIMEOUT: Duration = Duration::from_secs(230);

/// Runs the node's CNI plugins.
pub struct Cni {
    conf_dir: PathBuf,
    bin_dirs: Vec<PathBuf>,
    /// Whether plugins get the daemon's proxy variables.
    uses_proxy: bool,
    /// Holds each running plugin's standard input.
    scratch_dir: PathBuf,
    pod_cidr_file: PathBuf,
    /// This is held while that file is written.
    saving_pod_cidrs: Mutex<()>,
    rootless: Option<Arc<Rootless>>,
    /// This is set if, and only if, `rootless` is.
    slirp: Option<Arc<Slirp>>,
}

/// A pod's place on a network, with all that DEL needs. It is recorded before ADD, so DEL depends
/// neither on the current configuration nor on the daemon's memory.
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
    /// Returns the attachment of a pod that has a network namespace and no network. It has no
    /// plugins, so ADD and DEL run nothing.
    pub fn isolated(pod_id: &str) -> Self {
        Self {
            pod_id: pod_id.into(),
            network: NetworkList {
                cni_version: String::new(),
                name: "isolated".into(),
                plugins: Vec::new(),
            },
            args: String::new(),
            capability_args: Map::new(),
            result: None,
        }
    }

    /// Returns the pod's addresses. The first is the primary one, and is IPv4 if any is.
    pub fn addresses(&self) -> Vec<IpAddr> {
        match &self.result {
            Some(result) => result::addresses(result, INTERFACE),
            None => Vec::new(),
        }
    }

    /// Returns what ADD returned, if it has succeeded.
    pub fn result(&self) -> Option<&Value> {
        self.result.as_ref()
    }

    /// Returns the path at which the pod's network namespace is pinned.
    pub fn namespace(&self) -> PathBuf {
        namespace::pin_path(&self.pod_id)
    }
}

impl Cni {
    /// Returns a runner for the plugins in `bin_dirs`. Nothing is read yet.
    pub fn new(
        conf_dir: PathBuf,
        bin_dirs: Vec<PathBuf>,
        scratch_dir: PathBuf,
        pod_cidr_file: PathBuf,
        rootless: Option<Arc<Rootless>>,
    ) -> Self {
        let slirp = rootless
            .as_ref()
            .map(|rootless| Arc::new(Slirp::new(rootless.slirp_socket.clone())));
        Self {
            conf_dir,
            bin_dirs,
            uses_proxy: false,
            scratch_dir,
            pod_cidr_file,
            saving_pod_cidrs: Mutex::default(),
            rootless,
            slirp,
        }
    }

    /// Sets whether the plugins get the daemon's proxy variables.
    pub fn with_proxy(self, uses_proxy: bool) -> Self {
        Self { uses_proxy, ..self }
    }

    /// Returns the `resolv.conf` for pods to use when the host's would not work, as without root.
    pub fn resolv_conf(&self) -> Option<&str> {
        if self.rootless.is_some() {
            Some(rootless::RESOLV_CONF)
        } else {
            None
        }
    }

    /// Gives each of these pods exactly these ports on the real host. With root this does nothing,
    /// because the plugins open the ports.
    pub async fn open_host_ports(&self, pods: Vec<(String, Vec<Port>)>) -> Result<()> {
        let Some(slirp) = self.slirp.clone() else {
            return Ok(());
        };
        blocking(move || {
            let pods = pods
                .iter()
                .map(|(id, ports)| (id.as_str(), ports.as_slice()));
            slirp.set(pods)
        })
        .await
    }

    /// Sets whether a host port stays open although no known pod has it. It must while some pod's
    /// record has not been read.
    pub fn keep_unknown_host_ports(&self, keep: bool) {
        if let Some(slirp) = &self.slirp {
            slirp.keep_unknown(keep);
        }
    }

    /// Sets the address ranges for plugins with the `ipRanges` capability. kubelet sends them only
    /// once, so they are kept on disk.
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

        let _saving = self.saving_pod_cidrs.lock();
        disk::save(&self.pod_cidr_file, &cidrs)
    }

    /// Reads the address ranges that kubelet has sent. There are none before it has.
    fn pod_cidrs(&self) -> Result<Vec<String>> {
        let action = || format!("read {}", self.pod_cidr_file.display());
        let content = std::fs::read(&self.pod_cidr_file)
            .or_absent()
            .context_with_code(Code::Unavailable, action)?;
        let Some(content) = content else {
            return Ok(Vec::new());
        };
        serde_json::from_slice(&content).context_with_code(Code::FailedPrecondition, || {
            format!("{} (restarting kubelet writes it again)", action())
        })
    }

    /// Loads a network's configuration, and checks that its plugins are installed. It is read each
    /// time, so a new one takes effect at once.
    fn load_network(&self, for_cli: bool) -> Result<NetworkList> {
        let network = if for_cli {
            cli_network()?
        } else {
            NetworkList::load(&self.conf_dir)?
        };
        for plugin in &network.plugins {
            plugin::find(&self.bin_dirs, plugin)?;
        }
        Ok(network)
    }

    /// Returns the configuration that a pod on the `recorded` network would get now.
    async fn current_network_for(&self, recorded: &NetworkList) -> Result<NetworkList> {
        let for_cli = cli_network()?;
        if for_cli.name == recorded.name {
            return Ok(for_cli);
        }
        let conf_dir = self.conf_dir.clone();
        blocking(move || NetworkList::load(&conf_dir)).await
    }

    /// Returns an error that says why, if pods cannot get a network now.
    pub async fn check(self: &Arc<Self>) -> Result<()> {
        let cni = self.clone();
        let network = blocking(move || cni.load_network(false)).await?;
        if !network.is_at_least(Version::STATUS) {
            return Ok(());
        }
        for plugin in &network.plugins {
            let input = network.input_for(plugin, &Map::new(), None);
            self.invocation("STATUS", TIMEOUT).run(&input, None).await?;
        }
        Ok(())
    }

    /// Runs `work` in the network namespace that has the far ends of the pods' links. With root,
    /// that is the daemon's own.
    pub fn in_bridge_namespace(&self, work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
        match &self.rootless {
            Some(rootless) => rootless.in_network(work),
            None => work(),
        }
    }

    /// Works out a pod's attachment to the node's network, or to the CLI's. No plugin is run.
    pub fn plan(&self, for_cli: bool, pod: &PodFacts<'_>) -> Result<Attachment> {
        let network = self
            .load_network(for_cli)
            .context_with_code(Code::FailedPrecondition, || {
                "the network is not ready".into()
            })?;

        let mut ports = pod.ports.to_vec();
        if self.rootless.is_some() {
            // Only slirp4netns deals with the real host's addresses.
            for port in &mut ports {
                port.host_ip.clear();
            }
        }
        let facts = PodFacts {
            ports: &ports,
            dns: pod.dns.clone(),
            ..*pod
        };

        let is_wanted = |capability: &str| {
            let mut plugins = network.plugins.iter();
            plugins.any(|plugin| plugin.has_capability(capability))
        };
        let pod_cidrs = if is_wanted("ipRanges") {
            self.pod_cidrs()?
        } else {
            Vec::new()
        };
        let mut capability_args = arguments::capabilities(&facts, &pod_cidrs)?;
        capability_args.retain(|name, _| is_wanted(name));

        Ok(Attachment {
            pod_id: pod.id.into(),
            network,
            args: arguments::args(pod)?,
            capability_args,
            result: None,
        })
    }

    /// Runs ADD for each plugin in turn, and returns the attachment with its result. After an
    /// error, call [`Self::detach`], because some plugins may have done their part.
    pub async fn attach(&self, mut attachment: Attachment) -> Result<Attachment> {
        let pin = attachment.namespace();
        let invocation = self.invocation_for_pod("ADD", &attachment, &pin, ADD_TIMEOUT);
        let input_file = self.input_file(&attachment);
        let network = &attachment.network;

        let mut result = None;
        for plugin in &network.plugins {
            let input = network.input_for(plugin, &attachment.capability_args, result.as_ref());
            let output = invocation.run(&input, Some(&input_file)).await?;
            // A plugin that prints nothing has changed nothing.
            if output.trim_ascii().is_empty() {
                continue;
            }
            let added = AddResult::read(&output, &network.cni_version)
                .with_context(|| format!("CNI plugin {} ADD", plugin.program()))?;
            result = Some(added.to_json());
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

    fn invocation_for_pod(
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

    /// Returns an invocation that is not about any pod.
    fn invocation(&self, command: &'static str, timeout: Duration) -> Invocation<'_> {
        Invocation {
            bin_dirs: &self.bin_dirs,
            rootless: self.rootless.as_ref(),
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
