//! `nacelle config` prints the settings in effect.

use anyhow::Result;

use crate::cli::support::Cli;

/// Prints the settings as TOML, or as JSON if `--output` asks for it.
pub fn run(cli: &Cli) -> Result<()> {
    let config = cli.config()?;
    cli.show(&config, || toml::to_string(&config).unwrap_or_default())
}
