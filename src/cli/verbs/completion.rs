//! `nacelle completion`, and the manual pages. Both are made from the same descriptions as `--help`.

use std::path::Path;

use anyhow::{Context, Result};
use clap::CommandFactory;

use crate::cli::Arguments;
use crate::cli::support::print_bytes;

pub fn script(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "nacelle", &mut script);
    print_bytes(&script)
}

pub fn manual(dir: &Path) -> Result<()> {
    let written = std::fs::create_dir_all(dir)
        .and_then(|()| clap_mangen::generate_to(Arguments::command(), dir));
    written.with_context(|| format!("write the manual to {}", dir.display()))
}
