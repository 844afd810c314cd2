//! Turns the spans of sampled calls into OTLP's.
//!
//! A call's outermost span has the caller's `traceparent`. Each step that is inside it becomes a
//! child. The span for the log is neither, but lends the call the names of its pod and app.

use std::fmt::Debug;

use opentelemetry_proto::tonic::trace::v1::span::SpanKind;
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use opentelemetry_proto::tonic::trace::v1::{Span, Status};
use rustix::rand::{GetRandomFlags, getrandom};
use tokio::sync::mpsc;
use tracing::Subscriber;
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::{LookupSpan, SpanRef};

use super::export::attribute;
use super::parent::{SpanIds, sampled_parent};
use crate::support::TRACES;

/// The layer that passes finished spans to the exporter.
pub struct Recorder(pub(super) mpsc::Sender<Span>);

/// A span that is being recorded.
struct Open {
    ids: SpanIds,
    span: Span,
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Recorder {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let Some(new) = context.span(id) else {
            return;
        };
        if new.metadata().target() != TRACES {
            return;
        }

        let mut fields = Fields::default();
        attributes.record(&mut fields);
        let (parent, kind) = match &fields.traceparent {
            Some(header) => (sampled_parent(header), SpanKind::Server),
            None => (with_nearest_open(&new, |open| open.ids), SpanKind::Internal),
        };
        if let Some(open) = parent.and_then(|parent| Open::begin(parent, kind, fields)) {
            new.extensions_mut().insert(open);
        }
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
        if let Some(span) = context.span(id) {
            with_nearest_open(&span, |open| {
                let mut fields = Fields::default();
                values.record(&mut fields);
                open.add(fields);
            });
        }
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        if let Some(closed) = context.span(&id)
            && let Some(Open { mut span, .. }) = closed.extensions_mut().remove()
        {
            span.end_time_unix_nano = protocol::now().unsigned_abs();
            // A collector that is slow or absent loses spans, and never delays a call.
            let _ = self.0.try_send(span);
        }
    }
}

/// Runs `action` on the innermost span that is being recorded, from `span` outwards.
fn with_nearest_open<S: for<'a> LookupSpan<'a>, T>(
    span: &SpanRef<'_, S>,
    action: impl FnOnce(&mut Open) -> T,
) -> Option<T> {
    for enclosing in span.scope() {
        if let Some(open) = enclosing.extensions_mut().get_mut() {
            return Some(action(open));
        }
    }
    None
}

impl Open {
    fn begin(parent: SpanIds, kind: SpanKind, fields: Fields) -> Option<Self> {
        let mut ids = parent;
        getrandom(&mut ids.span, GetRandomFlags::empty()).ok()?;
        let span = Span {
            trace_id: ids.trace.into(),
            span_id: ids.span.into(),
            parent_span_id: parent.span.into(),
            kind: kind.into(),
            start_time_unix_nano: protocol::now().unsigned_abs(),
            ..Span::default()
        };
        let mut open = Self { ids, span };
        open.add(fields);
        Some(open)
    }

    fn add(&mut self, fields: Fields) {
        let span = &mut self.span;
        for (name, value) in fields.others {
            match name {
                "name" => span.name = value,
                "error" => {
                    span.status = Some(Status {
                        code: StatusCode::Error.into(),
                        message: value,
                    });
                }
                _ => {
                    let key = format!("nacelle.{name}");
                    span.attributes.retain(|earlier| earlier.key != key);
                    span.attributes.push(attribute(&key, value));
                }
            }
        }
    }
}

/// The values that were given to a span, as text.
#[derive(Default)]
struct Fields {
    traceparent: Option<String>,
    others: Vec<(&'static str, String)>,
}

impl Visit for Fields {
    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "traceparent" => self.traceparent = Some(value.into()),
            name => self.others.push((name, value.into())),
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}
