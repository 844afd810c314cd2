//! The daemon's own Prometheus metrics. Those of pods go through CRI.

use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use futures_util::future::BoxFuture;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tonic::codegen::{Service, http};

use crate::pod::Pods;

type Labels = Vec<(&'static str, String)>;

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

/// A gRPC service whose calls are counted.
#[derive(Clone)]
pub struct Measured<S>(pub S, pub Calls);

impl<S: Service<http::Request<B>, Response = http::Response<R>, Future: Send + 'static>, B, R>
    Service<http::Request<B>> for Measured<S>
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<S::Response, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: http::Request<B>) -> Self::Future {
        let call = (
            "call",
            request
                .uri()
                .path()
                .rsplit('/')
                .next()
                .unwrap_or_default()
                .replace(|it: char| !it.is_ascii_alphabetic(), ""),
        );
        let (start, calls, answer) = (Instant::now(), self.1.clone(), self.0.call(request));
        Box::pin(async move {
            let response = answer.await?;
            calls
                .seconds
                .get_or_create(&vec![call.clone()])
                .observe(start.elapsed().as_secs_f64());
            if let Some(status) = tonic::Status::from_header_map(response.headers())
                .filter(|status| status.code() != tonic::Code::Ok)
            {
                calls
                    .errors
                    .get_or_create(&vec![call, ("code", format!("{:?}", status.code()))])
                    .inc();
            }
            Ok(response)
        })
    }
}

pub async fn start(address: SocketAddr, calls: Calls, pods: Arc<Pods>) -> Result<()> {
    let listener = TcpListener::bind(address)
        .await
        .with_context(|| format!("listen for metrics on {address}"))?;
    tokio::spawn(async move {
        loop {
            match listener.accept().await {
                // One at a time, so that strangers cannot make us hold many. A scraper that fails tries again.
                Ok((socket, _)) => drop(
                    tokio::time::timeout(Duration::from_secs(2), respond(socket, &calls, &pods))
                        .await,
                ),
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    });
    Ok(())
}

async fn respond(mut socket: TcpStream, calls: &Calls, pods: &Pods) -> Result<()> {
    let mut head = BufReader::new((&mut socket).take(16 << 10)).lines();
    while head.next_line().await?.is_some_and(|line| !line.is_empty()) {}
    let page = page(calls, pods)?;
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    let response = format!(
        "HTTP/1.1 200 OK\r\nContent-Type: {kind}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{page}",
        page.len()
    );
    Ok(socket.write_all(response.as_bytes()).await?)
}

fn page(calls: &Calls, pods: &Pods) -> Result<String> {
    let (by_state, apps, pulls, bytes) = (
        Family::<Labels, Gauge>::default(),
        <Gauge>::default(),
        <Gauge>::default(),
        <Counter>::default(),
    );
    for pod in pods.pods() {
        by_state
            .get_or_create(&vec![
                ("flavour", pod.flavour.name.clone()),
                ("ready", pod.is_ready().to_string()),
            ])
            .inc();
        apps.inc_by(pod.running_apps().len().try_into()?);
    }
    pulls.set(pods.images.pulls().len().try_into()?);
    bytes.inc_by(pods.images.bytes_pulled());

    let (mut registry, mut page) = (Registry::with_prefix("nacelle"), String::new());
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
    prometheus_client::encoding::text::encode(&mut page, &registry)?;
    Ok(page)
}
