//! Describes a pod or an app in full, for an admin.

use anyhow::Result;
use protocol::bundle;
use serde_json::{Value, json};

use super::record::AppRecord;
use super::{App, Pod};
use crate::support::text;

impl Pod {
    /// Returns the pod's ID and record.
    pub fn inspect(&self) -> Value {
        json!({"id": self.id, "record": self.record()})
    }
}

impl App {
    /// Returns the app's ID, record, status and spec. This reads the disk.
    pub fn inspect(&self) -> Result<Value> {
        let mut record = AppRecord::read(&self.bundle())?;
        // This can be megabytes of base64. `nacelle image inspect` shows it in a readable form.
        record.image_config_base64 = None;
        let spec: Value = text::read_json(&self.bundle().join(bundle::CONFIG))?;
        Ok(json!({"id": self.id, "record": record, "status": self.status(), "spec": spec}))
    }
}
