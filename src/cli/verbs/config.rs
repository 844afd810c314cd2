//! `nacelle config` prints the settings in effect.

use anyhow::Result;

use crate::cli::support::Cli;
use crate::support::text;

/// Prints the settings as TOML, or as JSON if `--output` asks for it.
pub fn run(cli: &Cli) -> Result<()> {
    let config = cli.config()?;
    cli.show(&config, || {
        // TOML's strings have the same escapes as JSON's.
        text::printable_json(&toml::to_string(&config).unwrap_or_default())
    })
}
