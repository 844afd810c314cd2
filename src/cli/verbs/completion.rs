//! `nacelle completion` and `nacelle man`. Both work from the same descriptions as `--help`.

use std::path::Path;

use anyhow::{Context, Result};
use clap::CommandFactory;

use crate::cli::Arguments;
use crate::cli::support::print_bytes;

/// Prints the completion script for a shell.
pub fn print_script(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "nacelle", &mut script);
    print_bytes(&script)
}

/// Writes the manual pages to `dir`, which is made if need be.
pub fn write_manual(dir: &Path) -> Result<()> {
    std::fs::create_dir_all(dir)
        .and_then(|()| clap_mangen::generate_to(Arguments::command(), dir))
        .with_context(|| format!("write the manual to {}", dir.display()))
}
