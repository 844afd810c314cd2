//! `nacelle stage1`. It works on files alone, and a running daemon sees them at once.

use std::path::PathBuf;

use anyhow::{Context, Result};
use stage1::{Accelerator, MachineOptions};

use crate::cli::support::table::Table;
use crate::cli::support::{Shell, note};
use crate::daemon::Config;
use crate::flavour::kvm::{self, Built, Recipe};
use crate::support::disk;

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Make a flavour that runs each pod in a virtual machine, on the given kernel
    Build(Build),
    /// Show the flavours, and whether each can run here
    List,
}

#[derive(clap::Args)]
pub struct Build {
    /// The handler that a RuntimeClass names
    #[arg(long)]
    name: String,
    /// [default: this machine's]
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// The kernel's directory with modules.dep in it [default: /lib/modules/RELEASE]
    #[arg(long, value_name = "DIR")]
    modules: Option<PathBuf>,
    /// tcg emulates, for testing, and is no security boundary
    #[arg(long, default_value = "kvm", value_parser = ["kvm", "tcg"])]
    accel: String,
    /// More words for the kernel's command line
    #[arg(long, default_value = "", allow_hyphen_values = true)]
    cmdline: String,
    /// Boot the image as it is, so that the kernel's addresses are random. Pods start later, and take more memory
    #[arg(long)]
    kaslr: bool,
    /// Show every app a path of this machine, read-only; may be repeated
    #[arg(long, value_name = "PATH[:WHERE]")]
    add: Vec<String>,
    /// Save each pod's whole console there, as ID.log
    #[arg(long, value_name = "DIR")]
    console_dir: Option<PathBuf>,
}

fn build(
    config: &Config,
    Build {
        name,
        kernel,
        modules,
        accel,
        cmdline,
        kaslr,
        add,
        console_dir,
    }: Build,
) -> Result<()> {
    let own_kernel = || {
        format!(
            "/boot/vmlinuz-{}",
            rustix::system::uname().release().to_string_lossy()
        )
        .into()
    };
    let mount = |text: &String| {
        let (path, destination) = text.split_once(':').unwrap_or((text, text));
        Ok((
            destination.to_owned(),
            disk::to_text(&std::fs::canonicalize(path).with_context(|| format!("find {path}"))?),
        ))
    };
    let options = MachineOptions {
        kernel: kernel.unwrap_or_else(own_kernel),
        accel: if accel == "tcg" {
            Accelerator::Tcg
        } else {
            Accelerator::Kvm
        },
        cmdline,
        console_dir: console_dir.map(std::path::absolute).transpose()?,
        ..MachineOptions::default()
    };
    let (flavours, mounts) = (
        config.flavours()?,
        add.iter().map(mount).collect::<Result<_>>()?,
    );
    let Built {
        release,
        has_decompressor,
    } = kvm::build(
        &flavours,
        &config.root,
        Recipe {
            name: name.clone(),
            modules,
            mounts,
            kaslr,
            options,
        },
    )?;
    let how = if has_decompressor {
        "through its decompressor"
    } else {
        "directly, at a fixed address"
    };
    note(&format!(
        "wrote {}, for Linux {release}, which boots {how}",
        flavours.manifest_path(&name).display()
    ));
    if let Err(error) = flavours.find(&name)?.check() {
        note(&format!("it cannot run here yet: {error:#}"));
    }
    Ok(())
}

pub fn run(shell: &Shell, verb: Verb) -> Result<()> {
    let config = shell.config()?;
    let Verb::Build(arguments) = verb else {
        return list(shell, &config);
    };
    build(&config, arguments)
}

fn list(shell: &Shell, config: &Config) -> Result<()> {
    let (flavours, mut table, mut data) = (
        config.flavours()?,
        Table::titled("NAME,STATE,FEATURES,PROBLEM"),
        Vec::new(),
    );
    for name in flavours.names() {
        let flavour = flavours.find(&name);
        let features = serde_json::json!(
            flavour
                .as_ref()
                .map(|it| it.traits.features.clone())
                .unwrap_or_default()
        );
        let problem = flavour
            .and_then(|it| it.check())
            .err()
            .map(|error| format!("{error:#}"));
        let listed: Vec<_> = features
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|it| it.as_str())
            .collect();
        table.row([
            name.as_str(),
            if problem.is_none() { "ready" } else { "failed" },
            &listed.join(" "),
            problem.as_deref().unwrap_or_default(),
        ]);
        data.push(serde_json::json!({"name": name, "features": features, "problem": problem}));
    }
    shell.show(&data, || table.render())
}
