//! `nacelle stage1` builds, lists and removes flavours. It works on files alone, and a running daemon sees
//! them at once.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use stage1::{Accelerator, MachineOptions};

use crate::cli::support::table::Table;
use crate::cli::support::{Cli, names, note};
use crate::daemon::Config;
use crate::flavour::kvm::{self, BuildOptions, Built};
use crate::support::disk;

/// The verbs of `nacelle stage1`.
#[derive(clap::Subcommand)]
pub enum Verb {
    /// Make a flavour that runs each pod in a virtual machine, on the given kernel
    Build(Build),
    /// Show the flavours, and whether each can run here
    List,
    /// Remove a flavour that `build` has made, and that no pod has
    Rm { flavour: String },
}

/// The arguments of `nacelle stage1 build`.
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

/// Runs one of the `stage1` verbs.
pub async fn run(cli: &Cli, verb: Verb) -> Result<()> {
    let config = cli.config()?;
    match verb {
        Verb::Build(arguments) => build(&config, arguments),
        Verb::List => list(cli, &config),
        Verb::Rm { flavour } => remove(cli, &config, &flavour).await,
    }
}

async fn remove(cli: &Cli, config: &Config, name: &str) -> Result<()> {
    let (pods, _) = cli.pods_quietly(false).await?;
    let is_built = kvm::built_names(&config.root)?
        .iter()
        .any(|built| built == name);
    if is_built && let Some(pod) = pods.iter().find(|pod| pod.flavour == name) {
        bail!(
            "the pod {} has the flavour {name}; remove the pod first",
            names::of_pod(pod)
        );
    }
    kvm::remove(&config.flavours()?, &config.root, name)
}

fn build(config: &Config, arguments: Build) -> Result<()> {
    let options = machine_options(&arguments)?;
    let flavours = config.flavours()?;
    let name = arguments.name;
    let build_options = BuildOptions {
        name: name.clone(),
        modules: arguments.modules,
        mounts: parse_mounts(&arguments.add)?,
        kaslr: arguments.kaslr,
        options,
    };
    let Built {
        release,
        has_decompressor,
    } = kvm::build(&flavours, &config.root, build_options)?;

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

fn machine_options(arguments: &Build) -> Result<MachineOptions> {
    let kernel = arguments.kernel.clone().unwrap_or_else(running_kernel);
    let accel = match arguments.accel.as_str() {
        "tcg" => Accelerator::Tcg,
        _ => Accelerator::Kvm,
    };
    let console_dir = match &arguments.console_dir {
        Some(dir) => Some(std::path::absolute(dir)?),
        None => None,
    };
    Ok(MachineOptions {
        kernel,
        accel,
        cmdline: arguments.cmdline.clone(),
        console_dir,
        ..MachineOptions::default()
    })
}

/// Returns the usual path of the image of this machine's kernel.
fn running_kernel() -> PathBuf {
    let system = rustix::system::uname();
    format!("/boot/vmlinuz-{}", system.release().to_string_lossy()).into()
}

/// Parses the values of `--add`, and returns the host's paths by their destinations.
fn parse_mounts(values: &[String]) -> Result<BTreeMap<String, String>> {
    let mut mounts = BTreeMap::new();
    for value in values {
        let (path, destination) = value.split_once(':').unwrap_or((value, value));
        let source = std::fs::canonicalize(path).with_context(|| format!("find {path}"))?;
        mounts.insert(destination.to_owned(), disk::to_text(&source));
    }
    Ok(mounts)
}

fn list(cli: &Cli, config: &Config) -> Result<()> {
    let flavours = config.flavours()?;
    let mut table = Table::titled("NAME,STATE,FEATURES,PROBLEM");
    let mut data = Vec::new();

    for name in flavours.names() {
        let (features, error) = match flavours.find(&name) {
            Ok(flavour) => (flavour.info.features.clone(), flavour.check().err()),
            Err(error) => (BTreeSet::new(), Some(error)),
        };
        let features = serde_json::json!(features);
        let problem = error.map(|error| format!("{error:#}"));

        table.row([
            name.as_str(),
            if problem.is_none() { "ready" } else { "failed" },
            &join_strings(&features),
            problem.as_deref().unwrap_or_default(),
        ]);
        data.push(serde_json::json!({"name": name, "features": features, "problem": problem}));
    }
    cli.show(&data, || table.render())
}

/// Joins the strings of a JSON array with spaces.
fn join_strings(array: &serde_json::Value) -> String {
    let values = array.as_array().into_iter().flatten();
    let strings: Vec<_> = values.filter_map(|value| value.as_str()).collect();
    strings.join(" ")
}
