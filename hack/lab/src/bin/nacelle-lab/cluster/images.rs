//! The registry in a cluster's gateway.

use lab::image::Image;
use lab::registry::Registry;
use lab::{kubeadm, standins};

/// The address of the registry.
pub const ADDRESS: &str = "192.0.2.1:5000";
/// The image that is pushed last. Once it is served, so are all others.
pub const LAST_IMAGE: &str = "library/busybox/manifests/stable";

/// Which images the registry has.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
#[value(rename_all = "verbatim")]
pub enum Images {
    /// It has those of Kubernetes itself, and busybox.
    Basic,
    /// It also has those of the conformance suite.
    Conformance,
}

/// Builds the images, and serves them until the process is killed.
pub fn serve(images: Images) -> ! {
    let registry = Registry::start_on(ADDRESS);
    kubeadm::push_control_plane(&registry);
    kubeadm::push_add_ons(&registry);
    if images == Images::Conformance {
        let base = standins::push_basic(&registry);
        let agnhost = standins::push_for_e2e(&registry, &base);
        standins::push_for_cluster(&registry, &agnhost);
    } else {
        registry.push("library/busybox:latest", &Image::busybox());
    }
    registry.push("library/busybox:stable", &Image::busybox());
    loop {
        std::thread::park();
    }
}
