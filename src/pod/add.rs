//! Adding an app to a pod. That only writes its bundle; the supervisor hears of it when it starts.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use oci_spec::runtime::Spec;
use prost::Message;
use protocol::bundle::{CONFIG, STATUS};
use protocol::{bail_with_code, error_with_code};

use super::app::{RECORD, Record, START_MESSAGE};
use super::{App, Change, Pod, Pods};
use crate::bundle::{PreparedBundle, pod_file, selinux};
use crate::request::{AppConfig, Scope};
use crate::support::{blocking, disk, id, tree};
use crate::{bundle, network};

impl Pods {
    /// Asking again for an app that has not started returns that app.
    pub async fn add_app(
        self: &Arc<Self>,
        pod: Arc<Pod>,
        mut config: AppConfig,
    ) -> Result<Arc<App>> {
        let action = format!("create app {} in {pod}", config.name.name);
        let add = async {
            let _naming = self
                .app_names
                .lock((pod.id.clone(), config.name.clone()))
                .await;
            let _pod_stays = pod.changing.read().await;
            pod.expect_ready()?;
            if let Scope::Target(target) = &mut config.security.pid {
                *target = self.pid_target(&pod, target)?;
            }
            match pod
                .apps()
                .into_iter()
                .find(|app| app.record.config.name == config.name)
            {
                Some(app)
                    if app.record.config == config && !app.is_running() && !app.has_exited() =>
                {
                    return Ok(app);
                }
                Some(app) => bail_with_code!(AlreadyExists, "its name is reserved for {}", app.id),
                None => {}
            }
            let (pods, pod) = (self.clone(), pod.clone());
            let app = Arc::new(blocking(move || pods.prepare(pod, config)).await?);
            self.insert_app(&app);
            self.announce(Change::Created, &app.pod, Some(&app));
            Ok(app)
        };
        add.await.context(action)
    }

    fn pid_target(&self, pod: &Arc<Pod>, id: &str) -> Result<String> {
        let target = self
            .find_app(id)?
            .filter(|target| Arc::ptr_eq(&target.pod, pod) && target.is_running());
        target.map(|target| target.id.clone()).ok_or_else(|| {
            error_with_code!(
                InvalidArgument,
                "its target {id:?} is no running app of the pod"
            )
        })
    }

    fn prepare(&self, pod: Arc<Pod>, config: AppConfig) -> Result<App> {
        let listed = self.images.get(&config.image.reference)?;
        let mut volume_images = BTreeMap::new();
        for name in config
            .volumes
            .iter()
            .filter_map(|volume| volume.image.as_ref())
        {
            volume_images.insert(
                name.reference.clone(),
                self.images
                    .get(&name.reference)
                    .context("mount an image volume")?
                    .image,
            );
        }
        let id = id::random()?;
        let bundle = pod.apps_dir().join(&id);
        let blueprint = self.specs.build(&bundle::Request {
            id: &id,
            app: &config,
            pod: &pod.config,
            flavour: &pod.flavour,
            image: &listed.image,
            volume_images: &volume_images,
            pod_id: &pod.id,
            pod_selinux_level: pod.selinux_level.as_deref(),
            pod_dir: &pod.dir,
            pod_cgroup: &pod.cgroup_path,
            has_unified_cgroups: pod.cgroup.is_unified(),
            bundle: &bundle,
            layer_store: self.images.layer_dir(),
        })?;

        if let Some(label) = &blueprint.files_label {
            let asked = config
                .volumes
                .iter()
                .filter(|volume| volume.relabel && volume.image.is_none())
                .map(|volume| volume.host_path.clone().into());
            let ours = pod_file::ALL.map(|name| pod.dir.join(name));
            asked
                .chain(ours)
                .try_for_each(|path| selinux::relabel(&path, label))?;
        }
        self.move_net_devices(&pod, &blueprint.spec)?;
        let layers: Vec<_> = volume_images
            .values()
            .chain([&listed.image])
            .flat_map(|image| image.layers.clone())
            .collect();
        let name = &config.image;
        let (tag, digest) = listed.best_names(if name.as_written.is_empty() {
            &name.reference
        } else {
            &name.as_written
        });
        let record = Record {
            created_at: protocol::now(),
            image_id: listed.image.id.clone(),
            image_tag: tag.cloned(),
            image_digest: digest.cloned(),
            layers: layers.iter().map(|layer| layer.chain_id.clone()).collect(),
            volume_images: volume_images
                .iter()
                .map(|(name, image)| (name.clone(), image.id.clone()))
                .collect(),
            identity: blueprint.identity.clone(),
            stop_signal: blueprint.start.stop_signal,
            resized: None,
            config,
        };
        if let Err(error) = write_bundle(&bundle, &blueprint, &record) {
            tree::remove(&bundle).unwrap_or_else(|error| tracing::warn!("{error:#}"));
            return Err(error);
        }
        Ok(App::new(id, pod, record, layers))
    }

    /// The host's network interfaces that the app's CDI devices bring. They are the pod's from now on.
    fn move_net_devices(&self, pod: &Pod, spec: &Spec) -> Result<()> {
        for (host_name, device) in spec
            .linux()
            .iter()
            .flat_map(|linux| linux.net_devices().iter().flatten())
        {
            let pin = pod
                .network()
                .context("the pod has no network of its own")?
                .namespace();
            let name = device.name().as_ref().unwrap_or(host_name);
            let moved = self
                .cni
                .among_the_pods(|| network::devices::move_into(&pin, host_name, name));
            moved
                .with_context(|| format!("move the network interface {host_name} into the pod"))?;
        }
        Ok(())
    }
}

/// Only the record must survive a power cut: nothing is started from a bundle of an earlier boot.
fn write_bundle(
    dir: &Path,
    PreparedBundle { spec, start, .. }: &PreparedBundle,
    record: &Record,
) -> Result<()> {
    let write = || -> std::io::Result<()> {
        fs::create_dir(dir)?;
        fs::write(dir.join(CONFIG), serde_json::to_vec(spec)?)?;
        // It takes its block now, so that the app's start and exit can be recorded on a full disk.
        fs::write(dir.join(STATUS), "\n")?;
        fs::write(dir.join(START_MESSAGE), start.encode_to_vec())
    };
    write().with_context(|| format!("write the bundle {}", dir.display()))?;
    disk::save(&dir.join(RECORD), record)?;
    disk::sync_parent(dir).with_context(|| format!("sync the parent of {}", dir.display()))
}
