//! The operations on pods and apps that only the admin API offers.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use protocol::{bail_with_code, bundle};
use serde_json::{Value, json};

use super::{App, Pod, Pods};
use crate::image::Changes;
use crate::network::{Shape, namespace};
use crate::support::{blocking, text};

impl Pods {
    /// Describes the app or the pod with this ID. This reads the disk.
    pub fn inspect(&self, id: &str) -> Result<Value> {
        let Some(app) = self.find_app(id)? else {
            let pod = self.pod(id)?;
            return Ok(json!({"id": pod.id, "record": pod.record()}));
        };
        let spec: Value = text::read_json(&app.bundle().join(bundle::CONFIG))?;
        Ok(json!({"id": app.id, "record": app.record, "status": app.status(), "spec": spec}))
    }

    /// Stops the pod even if CNI DEL fails. Returns warnings about what may have been left behind.
    pub async fn stop_pod_regardless(&self, pod: &Arc<Pod>) -> Result<Vec<String>> {
        let Err(error) = self.stop_pod(pod).await else {
            return Ok(Vec::new());
        };

        // Only the network may be abandoned, and only after DEL has been tried. DEL is tried once
        // the processes are gone, so make sure that they are.
        self.clean_up_processes(pod).await?;
        let addresses = pod.addresses();
        let Some(attachment) = pod.progress.lock().network.take() else {
            return Err(error);
        };
        let pin = attachment.namespace();
        blocking(move || namespace::remove(&pin)).await?;
        self.stop_pod(pod).await?;

        let mut warnings = vec![format!("{error:#}")];
        for address in addresses {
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
        self.cni
            .in_bridge_namespace(|| shape.apply(&attachment.namespace()))
    }

    /// Writes an exited app's image, with the app's changes, to `path` as an image called `name`.
    /// This reads and writes whole filesystems, so it blocks.
    pub fn export_app(&self, app: &App, name: &str, path: &Path) -> Result<()> {
        let _changing = app.changing.blocking_lock();
        if !app.has_exited() || app.status().started_at == 0 {
            bail_with_code!(
                FailedPrecondition,
                "export {app}: it must have run, and exited"
            );
        }

        let image = self.images.get(app.record.image_id.hex())?.image;
        let first_ids = match app.pod.config.namespaces.users {
            Some(map) => (map.uids.host, map.gids.host),
            None => (0, 0),
        };
        let changes = Changes {
            dir: app.bundle().join(bundle::UPPER),
            first_ids,
        };
        self.images.export(&image, Some(changes), name, path)
    }
}
