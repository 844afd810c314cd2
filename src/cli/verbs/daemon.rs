//! `nacelle daemon` loads the settings, sets up the log, and starts the daemon.

use std::path::{Path, PathBuf};

use anyhow::Result;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::daemon::{self, Config, LogLevel, Settings};

/// Runs the daemon until it is told to stop.
pub fn run(mut settings: Settings, state: Option<PathBuf>, file: Option<&Path>) -> Result<()> {
    settings.state = state;
    let config = Config::load(settings, file)?;
    start_logging(config.log_level);
    daemon::run(config)
}

/// Sends nacelle's own messages to standard error, and drops those of its libraries.
fn start_logging(level: LogLevel) {
    let level = match level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    let ours_only = Targets::new().with_target("nacelle", level);
    tracing_subscriber::fmt()
        .with_max_level(level)
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .finish()
        .with(ours_only)
        .init();
}
