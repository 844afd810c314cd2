//! An image for the unit tests of other modules.

use serde_json::{Value, json};

use super::Image;
use super::document::Config;

impl Image {
    /// Returns an image with no layers. `run` is the `config` section of its configuration.
    pub fn sample(run: &Value) -> Self {
        let document = json!({"config": run, "rootfs": {"type": "layers", "diff_ids": []}});
        let config_json = document.to_string().into_bytes();
        let config = Config::parse(&config_json).unwrap();
        Self::new(config_json, config, Vec::new())
    }
}
