//! `nacelle migrate` carries over containerd's or CRI-O's settings, and containerd's images.

mod images;

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::Serialize;

use self::images::Containerd;
use crate::cli::support::{Cli, note};
use crate::migrate::{self, Effect, Plan};
use crate::support::text::{printable, printable_json};

/// The arguments of `nacelle migrate`.
#[derive(clap::Args)]
pub struct Arguments {
    /// containerd's config.toml, or CRI-O's crio.conf [default: the one that this machine has]
    file: Option<PathBuf>,
    /// Write the settings, and copy the images; without this, nothing is changed
    #[arg(long)]
    apply: bool,
    /// Also bring the images of the running containerd; this needs its ctr, and nacelle's daemon
    #[arg(long)]
    images: bool,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    plan: Plan,
    images: Vec<String>,
}

/// Prints what carries over and what does not. With `--apply`, it then carries that over.
pub async fn run(cli: &Cli, arguments: Arguments) -> Result<()> {
    let plan = migrate::plan(arguments.file, &cli.config_file()?)?;
    let mut containerd = None;
    let mut images = Vec::new();
    if arguments.images {
        let socket = plan.containerd_socket.clone();
        let socket = socket.context("only containerd's images can be copied, not CRI-O's")?;
        images = containerd.insert(Containerd { socket }).list_images()?;
        if images.is_empty() {
            note("this containerd has no images of kubelet's");
        }
    }
    let report = Report { plan, images };
    cli.show(&report, || render(&report))?;
    if !arguments.apply {
        note("nothing was changed; to carry this over, add --apply");
        return Ok(());
    }

    // Connect first, so that a daemon that is down leaves the settings unchanged too.
    let mut client = None;
    if containerd.is_some() {
        client = Some(cli.connect().await?);
    }
    let written = report.plan.apply()?;
    for file in &written {
        note(&format!("wrote {}", file.display()));
    }
    if written.is_empty() {
        note("the settings are there already");
    } else {
        note("for the settings to take effect, run: systemctl restart nacelle");
    }
    if let (Some(containerd), Some(mut client)) = (containerd, client) {
        containerd.copy_images(&report.images, &mut client).await?;
    }
    Ok(())
}

/// Returns the files' text, and the remarks as comments.
fn render(Report { plan, images }: &Report) -> String {
    let mut output = String::new();
    if plan.sources.is_empty() {
        comment(
            &mut output,
            "No file was found, so these are containerd's defaults.",
        );
    }
    for file in &plan.sources {
        comment(&mut output, &format!("Read {}", file.display()));
    }

    let settings = toml::to_string(&plan.settings).unwrap_or_default();
    let config = (&plan.config_file, &settings);
    for (file, content) in [config].into_iter().chain(&plan.registry_files) {
        output.push('\n');
        comment(&mut output, &format!("For {}:", file.display()));
        output += &printable_json(content);
    }

    for (effect, heading) in [
        (
            Effect::LessStrict,
            "Not carried over, so pods get MORE ACCESS:",
        ),
        (Effect::Lost, "Not carried over, or only in part:"),
        (Effect::Unneeded, "Not needed:"),
    ] {
        let remarks = plan.remarks.iter().filter(|it| it.effect == effect);
        let lines = remarks.map(|it| format!("{}: {}", it.setting, it.explanation));
        section(&mut output, heading, &Vec::from_iter(lines));
    }
    section(&mut output, "Images to copy:", images);
    output
}

fn section(output: &mut String, heading: &str, lines: &[String]) {
    if !lines.is_empty() {
        output.push('\n');
        comment(output, heading);
    }
    for line in lines {
        comment(output, &format!("  {line}"));
    }
}

fn comment(output: &mut String, text: &str) {
    let _ = writeln!(output, "# {}", printable(text));
}
