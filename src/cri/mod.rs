//! The Container Runtime Interface: check, translate, and map errors to codes. CRI's own words stay in here; a sandbox
//! is a pod and a container is an app everywhere else.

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
use futures_util::stream::{self, BoxStream};
use stage1::error::{Code, Failure};
use tonic::service::Routes;
use tonic::{Response, Status};

use self::api::image_service_server::ImageServiceServer;
use self::api::runtime_service_server::RuntimeServiceServer;
use crate::pod::Pods;
use crate::spec::Labels;
use crate::support::{detached, text};

/// What kubelet may send, and will accept.
const MAX_MESSAGE: usize = 16 << 20;
/// Far below that, however large the last item of a batch is.
const BATCH_BYTES: usize = 1 << 20;

type Answer<T> = Result<Response<T>, Status>;
type Stream<T> = BoxStream<'static, Result<T, Status>>;

pub fn routes(pods: Arc<Pods>, streams: Arc<crate::stream::Server>) -> Routes {
    let images = ImageServiceServer::new(images::Service(pods.images.clone())).max_decoding_message_size(MAX_MESSAGE);
    Routes::new(RuntimeServiceServer::new(runtime::Service { pods, streams }).max_decoding_message_size(MAX_MESSAGE))
        .add_service(images)
}

/// The one place where an error is printed: to the caller, and once to the log.
fn to_status(error: anyhow::Error) -> Status {
    let failure = Failure::from_error(&error);
    // kubelet asks after things that have just been removed all the time.
    if failure.code() == Code::NotFound {
        tracing::debug!("{}", text::printable(&failure.message));
    } else {
        tracing::warn!("{}", text::printable(&failure.message));
    }
    Status::new(failure.code.into(), failure.message)
}

fn answer<T>(outcome: Result<T>) -> Answer<T> {
    outcome.map(Response::new).map_err(to_status)
}

/// tonic drops a call at the caller's deadline. A change must still finish or roll back, and its error be logged.
async fn change<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Answer<T> {
    detached(async move { Ok(answer(work.await)) }).await.unwrap_or_else(|error| Err(to_status(error)))
}

/// A list as a stream of batches, none of them empty.
fn in_batches<T: prost::Message, B: Send + 'static>(
    items: Result<Vec<T>>,
    wrap: impl Fn(Vec<T>) -> B,
) -> Answer<Stream<B>> {
    let (mut batches, mut batch, mut size) = (Vec::new(), Vec::new(), 0);
    for item in items.map_err(to_status)? {
        size += item.encoded_len();
        batch.push(item);
        if size >= BATCH_BYTES {
            batches.push(Ok(wrap(std::mem::take(&mut batch))));
            size = 0;
        }
    }
    batches.extend((!batch.is_empty()).then(|| Ok(wrap(batch))));
    Ok(Response::new(Box::pin(stream::iter(batches))))
}

fn selects(selector: &Labels, labels: &Labels) -> bool {
    selector.iter().all(|(key, value)| labels.get(key) == Some(value))
}
