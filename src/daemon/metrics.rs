//! Serves the daemon's own Prometheus metrics. Those of pods go through CRI.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use futures_util::future::BoxFuture;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tonic::codegen::{Service, http};

use crate::grpc::call_name;
use crate::services::Services;

/// How long a connection may last. Prometheus gives up after the same time by default.
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_SIZE: usize = 16 << 10;
const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labels = Vec<(&'static str, String)>;

/// The durations and errors of CRI calls. Clones share the same figures.
#[derive(Clone)]
pub struct Calls {
    seconds: Family<Labels, Histogram>,
    errors: Family<Labels, Counter>,
}

impl Default for Calls {
    fn default() -> Self {
        Self {
            seconds: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(0.0005, 4.0, 10))
            }),
            errors: Family::default(),
        }
    }
}

impl Calls {
    fn record(&self, call: String, start: Instant, headers: &http::HeaderMap) {
        let mut labels = vec![("call", call)];
        self.seconds
            .get_or_create(&labels)
            .observe(start.elapsed().as_secs_f64());

        if let Some(status) = tonic::Status::from_header_map(headers)
            && status.code() != tonic::Code::Ok
        {
            labels.push(("code", format!("{:?}", status.code())));
            self.errors.get_or_create(&labels).inc();
        }
    }
}

/// A gRPC service whose calls are counted.
#[derive(Clone)]
pub struct Measured<S>(pub S, pub Calls);

impl<S, B, R> Service<http::Request<B>> for Measured<S>
where
    S: Service<http::Request<B>, Response = http::Response<R>>,
    S::Future: Send + 'static,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<S::Response, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: http::Request<B>) -> Self::Future {
        let call = call_name(request.uri().path());
        let start = Instant::now();
        let calls = self.1.clone();
        let answer = self.0.call(request);
        Box::pin(async move {
            let response = answer.await?;
            calls.record(call, start, response.headers());
            Ok(response)
        })
    }
}

/// Listens on `address`, and answers scrapes in the background.
pub async fn start(address: SocketAddr, calls: Calls, services: Arc<Services>) -> Result<()> {
    let listener = TcpListener::bind(address)
        .await
        .with_context(|| format!("listen for metrics on {address}"))?;
    tokio::spawn(serve(listener, calls, services));
    Ok(())
}

/// Answers connections side by side. At the limit, the oldest is closed to make room, so that idle
/// ones can neither delay a scrape nor use up the daemon's descriptors.
async fn serve(listener: TcpListener, calls: Calls, services: Arc<Services>) {
    let mut connections = VecDeque::<JoinHandle<()>>::new();
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };

        connections.retain(|connection| !connection.is_finished());
        if connections.len() == MAX_CONNECTIONS
            && let Some(oldest) = connections.pop_front()
        {
            oldest.abort();
            let _ = oldest.await;
        }
        connections.push_back(tokio::spawn(respond(
            socket,
            calls.clone(),
            services.clone(),
        )));
    }
}

/// Answers one request. Every request gets the same page.
async fn respond(socket: TcpStream, calls: Calls, services: Arc<Services>) {
    let service = service_fn(|_| std::future::ready(page_response(&calls, &services)));
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_REQUEST_SIZE)
        .serve_connection(TokioIo::new(socket), service);
    // A failure is ignored, since the scraper tries again.
    let _ = tokio::time::timeout(SCRAPE_TIMEOUT, connection).await;
}

fn page_response(calls: &Calls, services: &Services) -> Result<http::Response<String>> {
    let response = http::Response::builder().header(http::header::CONTENT_TYPE, CONTENT_TYPE);
    Ok(response.body(render_page(calls, services)?)?)
}

fn render_page(calls: &Calls, services: &Services) -> Result<String> {
    let by_state = Family::<Labels, Gauge>::default();
    let apps: Gauge = Gauge::default();
    for pod in services.index.pods() {
        let labels = vec![
            ("flavour", pod.flavour.name.clone()),
            ("ready", pod.is_ready().to_string()),
        ];
        by_state.get_or_create(&labels).inc();
        apps.inc_by(pod.running_apps().len().try_into()?);
    }

    let pulls: Gauge = Gauge::default();
    pulls.set(services.images.pulls().len().try_into()?);
    let bytes: Counter = Counter::default();
    bytes.inc_by(services.images.bytes_pulled());

    let mut registry = Registry::with_prefix("nacelle");
    registry.register(
        "call_duration_seconds",
        "How long CRI calls took, pulls among them",
        calls.seconds.clone(),
    );
    registry.register("call_errors", "CRI calls that failed", calls.errors.clone());
    registry.register("pods", "Pods", by_state);
    registry.register("running_apps", "Apps that are running", apps);
    registry.register("pulls_under_way", "Pulls that have not finished", pulls);
    registry.register("pulled_bytes", "Bytes of layers fetched", bytes);

    let mut page = String::new();
    prometheus_client::encoding::text::encode(&mut page, &registry)?;
    Ok(page)
}
