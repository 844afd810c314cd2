//! `nacelle daemon`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::daemon::{self, Config, Settings};

pub fn run(mut settings: Settings, state: Option<PathBuf>, file: Option<&Path>) -> Result<()> {
    settings.state = state;
    let config = Config::load(settings, file)?;
    let ours_only = Targets::new().with_target("nacelle", Level::INFO);
    let log = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    log.finish().with(ours_only).init();
    daemon::run(config)
}
