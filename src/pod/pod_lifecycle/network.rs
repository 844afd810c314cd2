//! Puts a pod on its network, and takes it off again.

use std::sync::Arc;

use anyhow::{Context, Result};
use protocol::bail_with_code;
use tracing::Instrument;

use super::{PodLifecycle, files, users};
use crate::network::{Attachment, PodFacts, Shape, namespace};
use crate::pod::Pod;
use crate::request::PodConfig;
use crate::support::{blocking, step};

impl PodLifecycle {
    /// Works out what the CNI plugins will be told about a pod, without running them. This reads
    /// their configuration, so it blocks.
    pub(in crate::pod) fn plan_network(&self, id: &str, config: &PodConfig) -> Result<Attachment> {
        if config.is_isolated {
            return Ok(Attachment::isolated(id));
        }
        let dns = match &config.dns {
            Some(dns) => Some(serde_json::to_value(dns)?),
            None => None,
        };
        let facts = PodFacts {
            id,
            namespace: &config.name.namespace,
            name: &config.name.name,
            uid: &config.name.uid,
            cgroup_parent: &config.cgroup_parent,
            annotations: &config.annotations,
            ports: &config.ports,
            dns,
        };
        self.deps.cni.plan(config.on_cli_network, &facts)
    }

    /// Creates the pod's network namespace, if it has its own.
    pub(super) async fn create_network_namespace(&self, pod: &Pod) -> Result<()> {
        let Some(planned) = pod.network() else {
            return Ok(());
        };
        let pin = planned.namespace();
        let id_maps = pod.config.namespaces.users.map(users::id_maps);
        blocking(move || namespace::create(&pin, id_maps)).await
    }

    /// Runs CNI ADD for that namespace, and opens the pod's host ports.
    pub(super) async fn connect_network(&self, pod: &Pod) -> Result<()> {
        let Some(planned) = pod.network() else {
            return Ok(());
        };
        if pod.config.is_isolated {
            return Ok(());
        }

        let cni = &self.deps.cni;
        let attached = cni.attach(planned).await.context("set up the network")?;
        pod.set_network(Some(attached));
        if pod.config.by_cli {
            let (config, addresses, dir) = (pod.config.clone(), pod.addresses(), pod.dir.clone());
            blocking(move || files::write_hosts(&config, &addresses, &dir)).await?;
        }

        if pod.config.ports.is_empty() {
            return Ok(());
        }
        cni.open_host_ports(vec![(pod.id.clone(), pod.config.ports.clone())])
            .await
    }

    /// Closes the pod's host ports, runs CNI DEL, and removes the pod's network namespace.
    pub(super) async fn disconnect_network(&self, pod: &Pod) -> Result<()> {
        let Some(attachment) = pod.network() else {
            return Ok(());
        };
        let cni = &self.deps.cni;

        if !pod.config.ports.is_empty() {
            let no_ports = vec![(pod.id.clone(), Vec::new())];
            // An error is only logged, because a forwarder that has died has closed the ports.
            if let Err(error) = cni.open_host_ports(no_ports).await {
                tracing::warn!("stop {pod}: {error:#}");
            }
        }

        cni.detach(&attachment)
            .instrument(step("leave the network"))
            .await?;
        blocking(move || namespace::remove(&attachment.namespace())).await
    }

    /// Stops the pod even if CNI DEL fails. Returns warnings about what may have been left behind.
    pub async fn stop_abandoning_network(&self, pod: &Arc<Pod>) -> Result<Vec<String>> {
        let Err(error) = self.stop(pod).await else {
            return Ok(Vec::new());
        };

        // Only the network may be abandoned, and only after DEL has been tried. DEL is tried once
        // the processes are gone, so make sure that they are.
        self.clean_up_processes(pod).await?;
        let Some(attachment) = pod.network() else {
            return Err(error);
        };
        pod.set_network(None);
        let pin = attachment.namespace();
        blocking(move || namespace::remove(&pin)).await?;
        self.stop(pod).await?;

        let mut warnings = vec![format!("{error:#}")];
        for address in attachment.addresses() {
            warnings.push(format!(
                "the address {address} may still be leased to {}",
                pod.id
            ));
        }
        for port in &pod.config.ports {
            warnings.push(format!(
                "the rules for the host port {} may still be there",
                port.host_port
            ));
        }
        Ok(warnings)
    }

    /// Limits, delays or drops the pod's traffic. This runs a program, so it blocks.
    pub fn shape(&self, pod: &Pod, shape: &Shape) -> Result<()> {
        self.apply_shape(pod, shape)
            .with_context(|| format!("shape the network of {pod}"))
    }

    fn apply_shape(&self, pod: &Pod, shape: &Shape) -> Result<()> {
        pod.expect_ready()?;
        let Some(attachment) = pod.network() else {
            bail_with_code!(FailedPrecondition, "it is on the host's network")
        };
        let cni = &self.deps.cni;
        cni.in_bridge_namespace(|| shape.apply(&attachment.namespace()))
    }
}
