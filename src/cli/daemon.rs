//! `nacelle daemon`.

use std::path::PathBuf;

use anyhow::Result;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::daemon::{self, Config, Settings};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    settings: Settings,

    /// A TOML file with the same settings; flags override it [default: /etc/nacelle/config.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let config = Config::load(arguments.settings, arguments.config.as_deref())?;
    let ours_only = Targets::new().with_target("nacelle", Level::INFO);
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    log.finish().with(ours_only).init();
    daemon::run(config)
}
