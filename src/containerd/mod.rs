//! Answers the three calls with which kubelet's cAdvisor asks containerd which container has a cgroup. They
//! change nothing. The rest of containerd's API is not served.

mod answers;

#[allow(clippy::all, clippy::pedantic, reason = "generated")]
mod api {
    tonic::include_proto!("nacelle.containerd");
}

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

use anyhow::Result;
use futures_util::future::BoxFuture;
use tonic::body::Body;
use tonic::codegen::{Service, http};
use tonic::server::Grpc;
use tonic::service::Routes;
use tonic::{Request, Status};
use tonic_prost::ProstCodec;

use crate::grpc::answer;
use crate::pod::Index;
use crate::support::blocking;

/// The only path at which cAdvisor looks for containerd.
pub const SOCKET: &str = "/run/containerd/containerd.sock";

/// How the path of every call of containerd's begins.
const PREFIX: &str = "/containerd.services.";

/// A gRPC service that answers containerd's calls, and passes all others on to CRI. containerd has
/// both on one socket, and agents expect that.
#[derive(Clone)]
pub struct WithCri {
    pub index: Arc<Index>,
    pub cri: Routes,
}

impl Service<http::Request<Body>> for WithCri {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Service::<http::Request<Body>>::poll_ready(&mut self.cri, context)
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        if !request.uri().path().starts_with(PREFIX) {
            return Box::pin(self.cri.call(request));
        }
        let index = self.index.clone();
        Box::pin(async move { Ok(route(index, request).await) })
    }
}

async fn route(index: Arc<Index>, request: http::Request<Body>) -> http::Response<Body> {
    match request.uri().path().trim_start_matches(PREFIX) {
        "version.v1.Version/Version" => unary(index, request, answers::version).await,
        "containers.v1.Containers/Get" => unary(index, request, answers::container).await,
        "tasks.v1.Tasks/Get" => unary(index, request, answers::task).await,
        _ => Status::unimplemented(
            "this socket is nacelle's, which has only the part of containerd's API that kubelet \
             uses",
        )
        .into_http(),
    }
}

/// Decodes a request, and answers it with what `method` returns. That may block.
async fn unary<Asked, Answered>(
    index: Arc<Index>,
    request: http::Request<Body>,
    method: fn(&Index, Asked) -> Result<Answered>,
) -> http::Response<Body>
where
    Asked: prost::Message + Default + 'static,
    Answered: prost::Message + 'static,
{
    let service = tower::service_fn(move |request: Request<Asked>| {
        let index = index.clone();
        async move { answer(blocking(move || method(&index, request.into_inner())).await) }
    });
    Grpc::new(ProstCodec::default())
        .unary(service, request)
        .await
}
