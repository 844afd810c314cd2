//! The series that cAdvisor would give for a pod, which it labels for other runtimes only.

mod catalogue;
mod subject;
mod totals;

use std::path::Path;
use std::sync::Arc;

pub use catalogue::{CATALOGUE, Series};
use linux::cgroup::SUPERVISOR;
pub use totals::Totals;

use self::subject::{Sample, Subject};
use super::{App, Pod, stats};
use crate::flavour::Feature;

/// Whose series these are.
pub enum Part {
    /// All of the pod: kubelet's cgroup for it.
    Whole,
    /// It has the network's series, as the pause container has elsewhere.
    Supervisor,
    App(Arc<App>),
}

pub struct Readings {
    pub part: Part,
    pub cgroup: String,
    pub samples: Vec<(&'static Series, Sample)>,
}

/// Reads files, so it blocks. `store` is a directory on the filesystem of the writable layers.
pub fn read(pod: &Pod, store: &Path) -> Vec<Readings> {
    let mut supervisor = Subject::new(pod.cgroup.child(SUPERVISOR), pod.created_at);
    (supervisor.interfaces, supervisor.first_process) = (pod.interfaces(), pod.supervisor_pid());
    let mut subjects = vec![
        (
            Part::Whole,
            Subject::new(pod.outer_cgroup(), pod.created_at),
        ),
        (Part::Supervisor, supervisor),
    ];
    let apps = pod.running_apps();
    for (app, usage) in apps.iter().zip(stats::usage_of(&apps)) {
        let (mut subject, status) = (
            Subject::new(app.counters(), app.record.created_at),
            app.status(),
        );
        (subject.started_at, subject.first_process) = (status.started_at, Some(status.pid));
        subject.cpu_shares = app
            .resources()
            .cpu_shares
            .try_into()
            .ok()
            .filter(|shares| *shares != 0);
        subject.is_on_host = pod.flavour.has(Feature::HostKernel);
        subject.writable_layer = Some((store, usage.writable_layer.bytes));
        subjects.push((Part::App(app.clone()), subject));
    }
    let take = |(part, subject): (Part, Subject<'_>)| {
        let samples = CATALOGUE.iter().flat_map(|series| {
            subject
                .read(series.source)
                .into_iter()
                .map(move |it| (series, it))
        });
        let readings = Readings {
            part,
            cgroup: subject.cgroup.path(),
            samples: samples.collect(),
        };
        // The zeros of a cgroup that went meanwhile would look like counters being reset.
        subject.cgroup.cpu_usage().is_ok().then_some(readings)
    };
    subjects.into_iter().filter_map(take).collect()
}
