//! Turns an app that has exited into an image.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use protocol::{bail_with_code, bundle};

use super::AppLifecycle;
use crate::image::{Changes, Image};
use crate::pod::App;
use crate::pod::record::AppRecord;

impl AppLifecycle {
    /// Writes an exited app's image, with the app's changes, to `path` as an image called `name`.
    /// This reads and writes whole filesystems, so it blocks.
    pub fn export(&self, app: &App, name: &str, path: &Path) -> Result<()> {
        let lock = app.change_lock.blocking_lock();
        if !app.has_exited() || app.status().started_at == 0 {
            bail_with_code!(
                FailedPrecondition,
                "export {app}: it must have run, and exited"
            );
        }

        let image = self
            .image_of(app)
            .with_context(|| format!("export {app}"))?;
        let first_ids = match app.pod.config.namespaces.users {
            Some(map) => (map.uids.host, map.gids.host),
            None => (0, 0),
        };
        let changes = Changes {
            dir: app.bundle().join(bundle::UPPER),
            first_ids,
        };
        let export = self.images.prepare_export(&image, Some(changes), name)?;

        // The destination may hang, and must not hold up the app's removal.
        drop(lock);
        export.write_to(path)
    }

    /// Returns the app's image. If that has been removed, the app still holds its layers, and its
    /// record has its configuration.
    pub(in crate::pod) fn image_of(&self, app: &App) -> Result<Arc<Image>> {
        if let Some(entry) = self.images.find(app.image_id.hex())? {
            return Ok(entry.image);
        }

        let record = AppRecord::read(&app.bundle())?;
        let Some(encoded) = record.image_config_base64 else {
            bail_with_code!(
                NotFound,
                "its image {} is gone; pull it again",
                app.image_id
            );
        };
        let action = "read its image's configuration from its record";
        let config = BASE64_STANDARD.decode(encoded).context(action)?;
        app.image_id.verify(&config).context(action)?;
        Ok(Arc::new(self.images.image_from(config)?))
    }
}
