//! Splits the list of all pods and apps into messages that are within ttrpc's limit.

use prost::Message;

use super::api;
use super::wire::MAX_MESSAGE;

/// The most that one `Synchronize` call carries. The rest of a message is for its envelope.
const MAX_SYNCHRONIZED: usize = MAX_MESSAGE - 1024;

/// Returns as few `Synchronize` calls as carry all of these.
pub fn split(
    pods: Vec<api::PodSandbox>,
    containers: Vec<api::Container>,
) -> Vec<api::SynchronizeRequest> {
    let mut parts = Parts::default();
    for pod in pods {
        if let Some(part) = parts.with_room_for(&pod, &pod.id) {
            part.pods.push(pod);
        }
    }
    for container in containers {
        if let Some(part) = parts.with_room_for(&container, &container.id) {
            part.containers.push(container);
        }
    }
    parts.full.push(parts.last);
    parts.full
}

/// The `Synchronize` calls that are being filled.
#[derive(Default)]
struct Parts {
    full: Vec<api::SynchronizeRequest>,
    last: api::SynchronizeRequest,
    size_of_last: usize,
}

impl Parts {
    /// Returns the call to put `item` in. There is none for an item that fits in no message, since
    /// one such pod must not keep every plugin from connecting.
    fn with_room_for(
        &mut self,
        item: &impl Message,
        id: &str,
    ) -> Option<&mut api::SynchronizeRequest> {
        const TAG_AND_LENGTH: usize = 6;
        let size = item.encoded_len() + TAG_AND_LENGTH;
        if size > MAX_SYNCHRONIZED {
            tracing::warn!("{id} is too large to tell an NRI plugin of it");
            return None;
        }
        if self.size_of_last + size > MAX_SYNCHRONIZED {
            self.last.more = true;
            self.full.push(std::mem::take(&mut self.last));
            self.size_of_last = 0;
        }
        self.size_of_last += size;
        Some(&mut self.last)
    }
}
