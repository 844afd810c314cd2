//! `nacelle daemon` loads the settings, sets up the log, and starts the daemon.

use std::path::{Path, PathBuf};

use anyhow::Result;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::daemon::{self, Collector, Config, LogLevel, Recorder, Settings};
use crate::support::TRACES;
use crate::support::text::PrintableLines;

/// Runs the daemon until it is told to stop.
pub fn run(mut settings: Settings, state: Option<PathBuf>, file: Option<&Path>) -> Result<()> {
    settings.state = state;
    let config = Config::load(settings, file)?;
    let pipeline = config.tracing_endpoint.as_ref().map(Collector::pipeline);
    let (recorder, exporter) = pipeline.unzip();
    start_logging(config.log_level, recorder);
    daemon::run(config, exporter)
}

/// Sends nacelle's own messages to standard error, and drops those of its libraries. If there is a
/// `recorder`, it gets the spans.
fn start_logging(level: LogLevel, recorder: Option<Recorder>) {
    let level = match level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    let ours_only = Targets::new().with_target("nacelle", level);
    let log = tracing_subscriber::fmt::layer()
        .with_writer(|| PrintableLines(std::io::stderr()))
        .with_target(false)
        .log_internal_errors(false);

    let registry = tracing_subscriber::registry();
    match recorder {
        Some(recorder) => {
            let traced = ours_only.clone().with_target(TRACES, Level::TRACE);
            let recorder = recorder.with_filter(traced);
            registry
                .with(log.with_filter(ours_only))
                .with(recorder)
                .init();
        }
        None => registry.with(log).with(ours_only).init(),
    }
}
