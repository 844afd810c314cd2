//! The Container Runtime Interface. It checks each request, translates it, and maps errors to
//! codes.
//!
//! CRI's own terms stay in this module. Everywhere else, a sandbox is a pod and a container is an
//! app.

mod containers;
mod events;
mod images;
mod inspect;
mod metrics;
mod node;
mod requests;
mod runtime;
mod sandboxes;
mod stats;
mod streams;

#[allow(clippy::all, clippy::pedantic, dead_code, reason = "generated")]
mod api {
    tonic::include_proto!("runtime.v1");
}

use std::sync::Arc;

use anyhow::Result;
use futures_util::stream;
use tonic::service::Routes;
use tonic::{Response, Status};

use self::api::image_service_server::ImageServiceServer;
use self::api::runtime_service_server::RuntimeServiceServer;
use crate::grpc::{Answer, Stream, answer, change, to_status};
use crate::request::Labels;
use crate::services::Services;

/// The size of the largest message that kubelet sends or accepts.
const MAX_MESSAGE: usize = 16 << 20;
/// The size at which a batch is sent. It is far below [`MAX_MESSAGE`], to leave room for a large
/// last item.
const BATCH_BYTES: usize = 1 << 20;
const OCI_PROFILES: &str = "security profiles from a registry";

/// Returns the routes of CRI's runtime service and image service.
pub fn routes(
    services: Arc<Services>,
    streams: Arc<crate::stream::Server>,
    exec_sync_awaits_output: bool,
) -> Routes {
    let images = ImageServiceServer::new(images::Service(services.clone()))
        .max_decoding_message_size(MAX_MESSAGE);
    let runtime = runtime::Service {
        services,
        streams,
        exec_sync_awaits_output,
    };
    Routes::new(RuntimeServiceServer::new(runtime).max_decoding_message_size(MAX_MESSAGE))
        .add_service(images)
}

/// Answers with a list as a stream of batches. No batch is empty.
fn in_batches<T: prost::Message, B: Send + 'static>(
    items: Result<Vec<T>>,
    wrap: impl Fn(Vec<T>) -> B,
) -> Answer<Stream<B>> {
    let mut batches = Vec::new();
    let mut batch = Vec::new();
    let mut size = 0;
    for item in items.map_err(to_status)? {
        size += item.encoded_len();
        batch.push(item);
        if size >= BATCH_BYTES {
            batches.push(Ok(wrap(std::mem::take(&mut batch))));
            size = 0;
        }
    }
    if !batch.is_empty() {
        batches.push(Ok(wrap(batch)));
    }

    Ok(Response::new(Box::pin(stream::iter(batches))))
}

/// Returns true if `labels` has every label in `selector`.
fn selects(selector: &Labels, labels: &Labels) -> bool {
    selector
        .iter()
        .all(|(key, value)| labels.get(key) == Some(value))
}

fn unsupported<T>(feature: &str) -> Answer<T> {
    Err(Status::unimplemented(format!(
        "nacelle does not support {feature}"
    )))
}
