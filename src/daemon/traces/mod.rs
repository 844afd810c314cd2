//! Adds the daemon's work to kubelet's traces, which a collector receives by OTLP.
//!
//! A call is traced only if its caller has sampled it. `recorder` turns the call's spans into
//! OTLP's, and `export` sends those. Without a collector, neither exists, and the spans are
//! disabled where they would be made.

mod export;
mod parent;
mod recorder;

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tonic::transport::Uri;

pub use self::export::Exporter;
pub use self::recorder::Recorder;

/// How many spans may wait for the collector. Further ones are dropped.
const BACKLOG: usize = 2048;

/// The address of a collector, which is written as in kubelet's `tracing.endpoint`.
#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Collector(Uri);

impl Collector {
    /// Returns the layer that records spans, and the exporter that sends them here.
    pub fn pipeline(&self) -> (Recorder, Exporter) {
        let (sender, receiver) = mpsc::channel(BACKLOG);
        (Recorder(sender), Exporter::new(self.0.clone(), receiver))
    }
}

impl FromStr for Collector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let address = text
            .trim()
            .trim_start_matches("http://")
            .trim_end_matches('/');
        match format!("http://{address}").parse::<Uri>() {
            Ok(uri) if uri.port().is_some() && uri.path() == "/" => Ok(Self(uri)),
            _ => Err(
                "it must be the HOST:PORT of a collector that takes gRPC without TLS, such as \
                 localhost:4317"
                    .into(),
            ),
        }
    }
}

impl TryFrom<String> for Collector {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Collector> for String {
    fn from(collector: Collector) -> Self {
        let authority = collector.0.authority();
        authority.map(ToString::to_string).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_collector_is_a_host_and_a_port() {
        for text in [
            "localhost:4317",
            "http://localhost:4317/",
            " localhost:4317",
        ] {
            let collector: Collector = text.parse().unwrap();
            assert_eq!(String::from(collector), "localhost:4317");
        }
        for bad in ["", "localhost", "https://host:4317", "host:4318/v1/traces"] {
            assert!(bad.parse::<Collector>().is_err(), "{bad}");
        }
    }
}
