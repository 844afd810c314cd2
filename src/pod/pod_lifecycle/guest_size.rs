//! Keeps the size of a pod's guest in step with the limits of the pod and of its apps. A pod on the
//! host's kernel needs none of this, since kubelet changes its cgroup.

use std::sync::Arc;

use anyhow::{Context, Result};
use protocol::{PodSize, bail_with_code, capability, request};

use crate::flavour::Feature;
use crate::pod::client::SLOW_REQUEST_TIMEOUT;
use crate::pod::{App, Pod};
use crate::request::Resources;

/// For a pod without a memory limit, kubelet sends what the cgroup's file has, less the overhead.
/// That is negative, or else above this.
const NO_LIMIT: i64 = 1 << 62;
/// The words by which an attempt that was refused for its size is known again.
const MAKE_ROOM: &str = "make room for its new limits";

impl Pod {
    /// Gives the guest the size for the pod's new limits, or fails.
    pub(in crate::pod) async fn resize_guest(&self, limits: &Resources) -> Result<()> {
        if self.flavour.has(Feature::HostKernel) || !self.is_ready() {
            return Ok(());
        }
        let new = pod_size(limits);
        let old = pod_size(&self.limits().resources);
        // The pod's cgroup is enough to enforce a lower CPU limit.
        let keeps_memory = new.memory_limit == 0 || new.memory_limit == old.memory_limit;
        if !self.can_resize_guest() && keeps_memory && processors(new) <= processors(old) {
            return Ok(());
        }
        self.send_size(new).await
    }

    fn can_resize_guest(&self) -> bool {
        self.expect_capabilities(&[capability::RESIZE_POD]).is_ok()
    }

    async fn send_size(&self, size: PodSize) -> Result<()> {
        let action = "resize the pod's guest";
        self.expect_capabilities(&[capability::RESIZE_POD])
            .context(action)?;
        let request = request::Kind::ResizePod(size);
        self.socket
            .begin(request, SLOW_REQUEST_TIMEOUT)
            .await
            .context(action)?;
        Ok(())
    }

    /// Returns whether the cgroup around the pod limits its memory.
    fn is_capped(&self) -> bool {
        let usage = self.cgroup.parent().memory_usage();
        usage.is_ok_and(|memory| memory.limit.is_some())
    }
}

impl App {
    /// Grows the guest so that the app can use its `new` limits, or fails. kubelet resizes a pod
    /// itself only if all of its apps have a limit.
    pub(in crate::pod) async fn make_room(&self, old: &Resources, new: &Resources) -> Result<()> {
        let pod = &self.pod;
        if pod.flavour.has(Feature::HostKernel) || self.has_exited() {
            return Ok(());
        }
        let (old, new) = (pod_size(old), pod_size(new));
        let of_pod = pod_size(&pod.limits().resources);
        let mut needed = PodSize {
            only_grow: true,
            ..PodSize::default()
        };

        if new.memory_limit > old.memory_limit {
            let total = new.memory_limit.saturating_add(self.memory_of_others());
            if of_pod.memory_limit != 0 && pod.is_capped() {
                // A guest that outgrew the pod's cgroup would be killed as a whole.
                if new.memory_limit > of_pod.memory_limit {
                    bail_with_code!(
                        FailedPrecondition,
                        "its guest is sized for the pod's memory limit of {} MiB; raise that first",
                        of_pod.memory_limit >> 20
                    );
                }
            } else if total > of_pod.memory_limit {
                needed.memory_limit = total;
            }
        }
        if processors(new) > processors(old).max(processors(of_pod)) {
            needed.millicpus = new.millicpus;
        }

        if needed.memory_limit == 0 && needed.millicpus == 0 {
            return Ok(());
        }
        pod.send_size(needed).await
    }

    /// Does the same for an app that is about to start. If the guest cannot grow, that is an error
    /// only where kubelet resizes the app by restarting it. Any other app runs in what there is.
    pub(in crate::pod) async fn make_room_for_start(&self) -> Result<()> {
        let Err(error) = self
            .make_room(&Resources::default(), &self.resources())
            .await
        else {
            return Ok(());
        };
        if self.asks_for_more_than_before() {
            return Err(error.context(MAKE_ROOM));
        }
        tracing::warn!("start {self}: {error:#}");
        Ok(())
    }

    /// Returns whether the app has earlier attempts, of which none was granted limits as high.
    fn asks_for_more_than_before(&self) -> bool {
        let name = &self.config.name;
        let mut earlier = self.pod.apps();
        earlier.retain(|app| {
            app.config.name.name == name.name && app.config.name.attempt < name.attempt
        });

        let new = pod_size(&self.resources());
        let has_had_as_much = |app: &Arc<Self>| {
            let old = pod_size(&app.resources());
            !app.status().start_error.contains(MAKE_ROOM)
                && old.memory_limit >= new.memory_limit
                && processors(old) >= processors(new)
        };
        !earlier.is_empty() && !earlier.iter().any(has_had_as_much)
    }

    fn memory_of_others(&self) -> u64 {
        let mut total = 0_u64;
        for app in self.pod.apps() {
            if app.id != self.id && !app.has_exited() {
                total = total.saturating_add(pod_size(&app.resources()).memory_limit);
            }
        }
        total
    }
}

fn pod_size(limits: &Resources) -> PodSize {
    let memory_limit = match limits.memory {
        bytes @ 0..NO_LIMIT => bytes.unsigned_abs(),
        _ => 0,
    };
    PodSize {
        memory_limit,
        millicpus: limits.millicpus(),
        only_grow: false,
    }
}

/// Returns how many processors a size needs. Every guest has one.
fn processors(size: PodSize) -> u64 {
    size.millicpus.div_ceil(1000).max(1)
}
