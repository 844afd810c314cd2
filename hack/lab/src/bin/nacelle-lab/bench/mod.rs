//! The benchmark. Each part runs in a fresh node and prints its samples as a line of JSON, for `report`.

mod chart;
mod critest;
mod flavours;
mod growth;
mod large_image;
mod memory;
mod plugins;
pub mod report;
mod rivals;
mod work;

use lab::image::Image;
use lab::request::{self, BUSYBOX};
use lab::runtime::{Runtime, prepare_node};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Part {
    /// What is compared with containerd
    Rivals,
    /// User namespaces and virtual machines, beside ordinary pods
    Flavours,
    /// Ten times the usual number of pods
    Scale,
    /// Many execs and restarts in one pod, and a huge layer
    Creep,
    /// critest's own
    Critest,
}

/// Each with its unit in its name.
type Rows = Vec<(String, Vec<f64>)>;

pub fn measure(part: Part, runtime: Runtime) {
    let registry = prepare_node();
    registry.push("library/busybox:latest", &Image::busybox());
    lab::standins::push_pause(&registry);
    let cri = runtime.start(&lab::node::nacelle());
    cri.pull(BUSYBOX);
    // So that no sample pays for a first pull, a first bridge or a cold cache.
    cri.remove_pod(&work::start_pod(&cri, request::pod("warm-up")).id);

    let columns = match part {
        Part::Rivals => vec![(runtime.name(), rivals::measure(&cri, &registry))],
        Part::Flavours => flavours::measure(&cri, &registry),
        Part::Critest => vec![(runtime.name(), critest::measure(&registry))],
        Part::Scale => growth::scale(&cri),
        Part::Creep => growth::creep(&cri, &registry),
    };
    columns
        .iter()
        .for_each(|(name, rows)| println!("{}", serde_json::json!({"column": name, "rows": rows})));
}
