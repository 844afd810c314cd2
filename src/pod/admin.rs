//! What only an admin does to a pod.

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
    /// Of the app or the pod with this ID. Reads the disk.
    pub fn inspect(&self, id: &str) -> Result<Value> {
        let Some(app) = self.find_app(id)? else {
            return self
                .pod(id)
                .map(|pod| json!({"id": pod.id, "record": pod.record()}));
        };
        let spec: Value = text::read_json(&app.bundle().join(bundle::CONFIG))?;
        Ok(json!({"id": app.id, "record": app.record, "status": app.status(), "spec": spec}))
    }

    /// Stops the pod even if CNI DEL fails, and says what may be left then.
    pub async fn stop_pod_regardless(&self, pod: &Arc<Pod>) -> Result<Vec<String>> {
        let Err(error) = self.stop_pod(pod).await else {
            return Ok(Vec::new());
        };
        // Only the network may be abandoned, and only after DEL has been tried, which is once the processes are gone.
        self.bury(pod).await?;
        let (addresses, Some(attachment)) = (pod.addresses(), pod.progress.lock().network.take())
        else {
            return Err(error);
        };
        let pin = attachment.namespace();
        blocking(move || namespace::remove(&pin)).await?;
        self.stop_pod(pod).await?;
        let mut left = vec![format!("{error:#}")];
        left.extend(
            addresses
                .iter()
                .map(|address| format!("the address {address} may still be leased to {}", pod.id)),
        );
        left.extend(pod.config.ports.iter().map(|port| {
            format!(
                "the rules for the host port {} may still be there",
                port.host_port
            )
        }));
        Ok(left)
    }

    /// Runs a program, so it blocks.
    pub fn shape(&self, pod: &Pod, shape: &Shape) -> Result<()> {
        let apply = || {
            pod.expect_ready()?;
            let Some(attachment) = pod.network() else {
                bail_with_code!(FailedPrecondition, "it is on the host's network")
            };
            self.cni
                .among_the_pods(|| shape.apply(&attachment.namespace()))
        };
        apply().with_context(|| format!("shape the network of {pod}"))
    }

    /// Reads and writes whole filesystems, so it blocks.
    pub fn export_app(&self, app: &App, name: &str, path: &Path) -> Result<()> {
        let _stays = app.changing.blocking_lock();
        if !app.has_exited() || app.status().started_at == 0 {
            bail_with_code!(
                FailedPrecondition,
                "export {app}: it must have run, and exited"
            );
        }
        let image = self.images.get(app.record.image_id.hex())?.image;
        let first_ids = app
            .pod
            .config
            .namespaces
            .users
            .map_or((0, 0), |map| (map.uids.host, map.gids.host));
        self.images.export(
            &image,
            Some(Changes {
                dir: app.bundle().join(bundle::UPPER),
                first_ids,
            }),
            name,
            path,
        )
    }
}
