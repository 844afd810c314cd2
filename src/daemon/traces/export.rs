//! Sends finished spans to the collector, in batches.

use std::time::Duration;

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_client::TraceServiceClient;
use opentelemetry_proto::tonic::common::v1::{AnyValue, InstrumentationScope, KeyValue, any_value};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Span};
use tokio::sync::mpsc;
use tonic::transport::{Endpoint, Uri};

use crate::support::text;

const MAX_BATCH: usize = 512;
/// The pause after a batch that is not full, in which the next one gathers.
const PAUSE: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(10);

/// The receiving end of the recorder's spans.
pub struct Exporter {
    collector: Uri,
    spans: mpsc::Receiver<Span>,
}

impl Exporter {
    pub(super) fn new(collector: Uri, spans: mpsc::Receiver<Span>) -> Self {
        Self { collector, spans }
    }

    /// Sends spans for as long as the daemon runs. A batch that fails is dropped, and only the
    /// first failure in a row is logged.
    pub async fn run(mut self) {
        let endpoint = Endpoint::from(self.collector.clone())
            .connect_timeout(TIMEOUT)
            .timeout(TIMEOUT);
        let mut client = TraceServiceClient::new(endpoint.connect_lazy());
        let mut was_failing = false;
        loop {
            let mut batch = Vec::new();
            let count = self.spans.recv_many(&mut batch, MAX_BATCH).await;
            if count == 0 {
                return;
            }

            let outcome = client.export(request(batch)).await;
            if let Err(status) = &outcome
                && !was_failing
            {
                let why = text::printable(status.message());
                tracing::warn!("send spans to {}: {why}", self.collector);
            }
            was_failing = outcome.is_err();
            if count < MAX_BATCH {
                tokio::time::sleep(PAUSE).await;
            }
        }
    }
}

fn request(spans: Vec<Span>) -> ExportTraceServiceRequest {
    let host = rustix::system::uname().nodename().to_string_lossy().into();
    let resource = Resource {
        attributes: vec![
            attribute("service.name", "nacelle".into()),
            attribute("service.version", env!("CARGO_PKG_VERSION").into()),
            attribute("host.name", host),
        ],
        ..Resource::default()
    };
    let scope = InstrumentationScope {
        name: "nacelle".into(),
        ..InstrumentationScope::default()
    };
    ExportTraceServiceRequest {
        resource_spans: vec![ResourceSpans {
            resource: Some(resource),
            scope_spans: vec![ScopeSpans {
                scope: Some(scope),
                spans,
                ..ScopeSpans::default()
            }],
            ..ResourceSpans::default()
        }],
    }
}

/// Returns an attribute whose value is text.
pub fn attribute(key: &str, value: String) -> KeyValue {
    KeyValue {
        key: key.into(),
        value: Some(AnyValue {
            value: Some(any_value::Value::StringValue(value)),
        }),
        ..KeyValue::default()
    }
}
