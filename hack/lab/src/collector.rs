//! An OpenTelemetry collector that keeps the spans that it is sent.

use std::sync::{Arc, Mutex};

use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{
    TraceService, TraceServiceServer,
};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use opentelemetry_proto::tonic::common::v1::{KeyValue, any_value};
pub use opentelemetry_proto::tonic::trace::v1::Span;
use tonic::transport::Server;
use tonic::{Request, Response, Status};

/// Where the collector listens, which is where kubelet sends its spans by default.
pub const ADDRESS: &str = "127.0.0.1:4317";

/// A collector, which runs until the test ends.
#[derive(Clone, Default)]
pub struct Collector {
    /// Each span, with the name of the service that has sent it.
    spans: Arc<Mutex<Vec<(String, Span)>>>,
}

impl Collector {
    /// Starts to listen on [`ADDRESS`], in the caller's node.
    pub fn start() -> Self {
        let collector = Self::default();
        let service = TraceServiceServer::new(collector.clone());
        std::thread::spawn(move || {
            let served = Server::builder().serve(ADDRESS.parse().unwrap(), service);
            tokio::runtime::Runtime::new()
                .unwrap()
                .block_on(served)
                .unwrap();
        });
        collector
    }

    /// Returns the spans that `service` has sent so far.
    pub fn spans_of(&self, service: &str) -> Vec<Span> {
        let spans = self.spans.lock().unwrap();
        let its_own = spans.iter().filter(|(sender, _)| sender == service);
        its_own.map(|(_, span)| span.clone()).collect()
    }
}

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        let mut spans = self.spans.lock().unwrap();
        for group in request.into_inner().resource_spans {
            let service = attribute(&group.resource.unwrap().attributes, "service.name");
            for span in group.scope_spans.into_iter().flat_map(|scope| scope.spans) {
                spans.push((service.clone(), span));
            }
        }
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

/// Returns the text of the attribute `key`, which is empty if there is none.
pub fn attribute(attributes: &[KeyValue], key: &str) -> String {
    let found = attributes.iter().find(|attribute| attribute.key == key);
    match found.and_then(|attribute| attribute.value.clone()?.value) {
        Some(any_value::Value::StringValue(text)) => text,
        _ => String::new(),
    }
}
