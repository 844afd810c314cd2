//! The benchmark. Each part runs in a fresh node, and prints each column of its samples as a line
//! of JSON. `report` turns those lines into a table.

mod chart;
mod cold_starts;
mod comparison;
mod critest;
mod flavours;
mod kubelet;
mod large_image;
mod many_pods;
mod memory;
mod memory_growth;
mod plugins;
pub mod report;
mod scale;
mod under_load;
mod work;

use lab::image::Image;
use lab::request::{self, BUSYBOX};
use lab::runtime::{Runtime, prepare_node};

/// A part of the benchmark, which runs in a node of its own.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Part {
    /// Measure the work that is compared with containerd.
    Comparison,
    /// Measure pods that kubelet runs for an API server.
    Kubelet,
    /// Measure calls beside a flooded log and beside pulls.
    #[value(name = "load")]
    UnderLoad,
    /// Measure the time from no image to a running app.
    ColdStarts,
    /// Compare user namespaces and virtual machines with ordinary pods.
    Flavours,
    /// Run ten times the usual number of pods.
    Scale,
    /// Watch memory over many execs and restarts in one pod, and in the pull of a huge layer.
    #[value(name = "memory")]
    MemoryGrowth,
    /// Run critest's own benchmark.
    Critest,
}

/// The name of a measurement, which includes its unit, and its samples.
type Row = (String, Vec<f64>);
type Rows = Vec<Row>;
/// The title of a column of the table, such as a runtime's name, and its rows.
type Column = (String, Rows);

/// Starts the runtime in this node, runs one part of the benchmark, and prints its samples.
pub fn measure(part: Part, runtime: Runtime) {
    let registry = prepare_node();
    registry.push("library/busybox:latest", &Image::busybox());
    lab::standins::push_pause(&registry);
    let cri = runtime.start(&lab::node::nacelle());
    cri.pull(BUSYBOX);
    work::start_slice();
    // Run one pod first, so that no sample includes the pull of the pause image, the creation of
    // the bridge, or a cold cache.
    cri.remove_pod(&work::start_pod(&cri, request::pod("warm-up")).id);

    let columns = match part {
        Part::Comparison => vec![(runtime.name(), comparison::measure(&cri, &registry))],
        Part::Kubelet => vec![(runtime.name(), kubelet::measure(&cri))],
        Part::UnderLoad => under_load::measure(&cri, &registry),
        Part::ColdStarts => vec![(
            runtime.name(),
            cold_starts::measure(&cri, &registry, runtime),
        )],
        Part::Flavours => flavours::measure(&cri, &registry),
        Part::Critest => vec![(runtime.name(), critest::measure(&registry))],
        Part::Scale => scale::measure(&cri),
        Part::MemoryGrowth => memory_growth::measure(&cri, &registry),
    };
    for (name, rows) in columns {
        println!("{}", serde_json::json!({"column": name, "rows": rows}));
    }
}
