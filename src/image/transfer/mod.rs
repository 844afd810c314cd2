//! Importing and exporting images as files, for nodes that can reach no registry.

mod export;
mod flatten;
mod import;
mod source;

pub use export::Changes;

/// The annotations that name an image in an OCI layout's index, in order of preference.
const NAME_ANNOTATIONS: [&str; 2] = [
    "io.containerd.image.name",
    "org.opencontainers.image.ref.name",
];
