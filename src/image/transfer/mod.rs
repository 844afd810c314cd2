//! Images as files, for nodes that no registry reaches.

mod export;
mod import;
mod source;

pub use export::Changes;

const NAME_ANNOTATIONS: [&str; 2] = [
    "io.containerd.image.name",
    "org.opencontainers.image.ref.name",
];
