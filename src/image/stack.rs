//! The layers of an image that is being pulled or imported.

use std::sync::Arc;

use super::Layer;
use super::unpack::LowerLayers;

/// The layers that are complete so far.
#[derive(Default)]
pub struct Stack {
    /// The layers, lowest first.
    pub layers: Vec<Arc<Layer>>,
    /// The same layers, as the next one's unpacking reads them.
    pub lower: LowerLayers,
}

impl Stack {
    /// Puts `layer` on top.
    pub fn push(&mut self, layer: Arc<Layer>) {
        self.lower.push(layer.files());
        self.layers.push(layer);
    }
}
