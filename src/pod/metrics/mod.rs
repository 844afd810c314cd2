//! Reads the series that cAdvisor would report for a pod. kubelet asks for them if its gate
//! `PodAndContainerStatsFromCRI` is on.

mod catalogue;
mod target;
mod totals;

use std::path::Path;
use std::sync::Arc;

pub use catalogue::{CATALOGUE, Series};
pub use totals::Totals;

use self::target::{MetricsTarget, Sample};
use super::{App, Pod, stats};
use crate::flavour::Feature;

/// The `image` label of the supervisor's series. Dashboards select the series that have an image,
/// so as not to count a pod twice.
pub const SUPERVISORS_IMAGE: &str = "nacelle-stage1";

/// The part of a pod that some readings are about.
pub enum Part {
    /// The whole pod, which is kubelet's cgroup for it.
    Whole,
    /// The supervisor. It has the network's series, as the pause container does in other runtimes.
    Supervisor,
    App(Arc<App>),
}

/// The values of all series for one part of a pod.
pub struct Readings {
    pub part: Part,
    /// The path of the cgroup that was read.
    pub cgroup: String,
    pub samples: Vec<(&'static Series, Sample)>,
}

/// Reads the series of the whole pod, its supervisor and its running apps. `store` is a directory
/// on the filesystem of the writable layers. This reads files, so it blocks.
pub fn read(pod: &Pod, store: &Path) -> Vec<Readings> {
    let whole = MetricsTarget::new(pod.outer_cgroup(), pod.created_at);
    let mut targets = vec![
        (Part::Whole, whole),
        (Part::Supervisor, supervisor_target(pod)),
    ];

    let apps = pod.running_apps();
    for (app, usage) in apps.iter().zip(stats::usage_of(&apps)) {
        let target = app_target(app, store, usage.writable_layer.bytes);
        targets.push((Part::App(app.clone()), target));
    }

    targets
        .into_iter()
        .filter_map(|(part, target)| read_target(part, &target))
        .collect()
}

fn supervisor_target(pod: &Pod) -> MetricsTarget<'static> {
    let mut target = MetricsTarget::new(pod.supervisor_cgroup(), pod.created_at);
    target.interfaces = pod.interfaces();
    target.first_process = pod.supervisor_pid();
    target
}

fn app_target<'a>(app: &App, store: &'a Path, layer_bytes: u64) -> MetricsTarget<'a> {
    let mut target = MetricsTarget::new(app.counters(), app.created_at);
    let status = app.status();
    target.started_at = status.started_at;
    target.first_process = Some(status.pid);
    target.cpu_shares = match u64::try_from(app.resources().cpu_shares) {
        Ok(0) | Err(_) => None,
        Ok(shares) => Some(shares),
    };
    target.is_on_host = app.pod.flavour.has(Feature::HostKernel);
    target.writable_layer = Some((store, layer_bytes));
    target
}

/// Reads every series of one part. Returns `None` if its cgroup has gone meanwhile, because the
/// zeros would look as if its counters had been reset.
fn read_target(part: Part, target: &MetricsTarget<'_>) -> Option<Readings> {
    let cgroup = target.cgroup.path();
    let mut samples = Vec::new();
    for series in CATALOGUE {
        for sample in target.read(series.source) {
            samples.push((series, sample));
        }
    }

    if target.cgroup.cpu_usage().is_err() {
        return None;
    }
    Some(Readings {
        part,
        cgroup,
        samples,
    })
}
