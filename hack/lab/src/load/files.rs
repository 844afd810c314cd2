//! Images and apps whose files are hard to unpack or to measure.

use std::sync::LazyLock;

use crate::api::{ContainerConfig, ContainerStatsRequest};
use crate::image::{Image, Layer, compile};
use crate::request::app;
use crate::{Cri, call};

/// A C program that moves `/a/N` to `/b/N+1`, that to `/a/N+2`, and so on.
const MOVER_SOURCE: &str = r#"
#include <stdio.h>
int main(void) {
    char from[32], to[32];
    for (unsigned long step = 0;; step++) {
        sprintf(from, "/%c/%lu", "ab"[step % 2], step);
        sprintf(to, "/%c/%lu", "ba"[step % 2], step + 1);
        if (rename(from, to)) return 1;
        if (step == 0) { puts("moving"); fflush(stdout); }
    }
}
"#;

/// The name under which [`mover_app`] expects [`mover_image`].
pub const MOVER_IMAGE: &str = "lab/mover:latest";

/// Returns the image of [`mover_app`].
pub fn mover_image() -> &'static Image {
    static IMAGE: LazyLock<Image> = LazyLock::new(|| {
        Image::busybox().layer(Layer::default().program("mover", compile(MOVER_SOURCE)))
    });
    &IMAGE
}

/// Returns an app that writes a file of `mib` MiB among 2,000 folders, prints `moving`, and then
/// keeps moving the folder that holds them all.
pub fn mover_app(mib: u64) -> ContainerConfig {
    let script = format!(
        "mkdir -p /a/0 /b; cd /a/0; mkdir $(seq 2000)
         dd if=/dev/zero of=1/file bs=1M count={mib}
         cd /; exec /mover"
    );
    app("mover", &script).of_image(MOVER_IMAGE)
}

/// Returns the size in bytes that the runtime reports for an app's writable layer.
pub fn writable_layer_size(cri: &Cri, id: &str) -> u64 {
    let request = ContainerStatsRequest {
        container_id: id.into(),
    };
    let response = call!(cri.runtime.container_stats(request)).unwrap();
    let layer = response.stats.unwrap().writable_layer.unwrap();
    layer.used_bytes.unwrap().value
}

/// Returns an image whose archives have no entries for their directories. Each layer has ten files:
/// five in directories that all layers have, and five in directories of its own.
pub fn image_with_implied_directories(layers: usize) -> Image {
    // Images of different heights have different contents, so that they share no layer.
    let content = layers.to_string();
    let mut image = Image::empty();
    for number in 0..layers {
        let mut layer = Layer::default();
        for dir in 0..5 {
            layer = layer.file(&format!("usr/share/{dir}/{number}"), &content);
            layer = layer.file(&format!("usr/lib/{number}-{dir}/file"), &content);
        }
        image = image.layer(layer);
    }
    image
}
