//! `nacelle completion` and `nacelle man`. Both work from the same descriptions as `--help`.

use std::path::Path;

use anyhow::{Context, Result};
use clap::{Arg, Command, CommandFactory};
use clap_complete::env::Shells;
use clap_complete::{ArgValueCandidates, CompleteEnv, CompletionCandidate};

use crate::admin::api::ImageName;
use crate::cli::Arguments;
use crate::cli::support::{self, Cli, Format, names, print_bytes};

/// The completion script runs `nacelle` with this variable, to ask what the next word may be.
const VARIABLE: &str = "NACELLE_COMPLETE";
/// A shell must not hang on a daemon that does.
const TIMEOUT: std::time::Duration = std::time::Duration::from_secs(2);

/// What an argument names.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Pod,
    PodOrApp,
    Image,
}

/// Prints the completion script for a shell.
pub fn print_script(shell: clap_complete::Shell) -> Result<()> {
    let shells = Shells::builtins();
    let completer = shells
        .completer(&shell.to_string())
        .with_context(|| format!("there is no completion for {shell}"))?;
    let mut script = Vec::new();
    completer.write_registration(VARIABLE, "nacelle", "nacelle", "nacelle", &mut script)?;
    print_bytes(&script)
}

/// If the completion script has started this process, prints the candidates and exits.
pub fn answer_if_asked() {
    CompleteEnv::with_factory(|| with_names(Arguments::command()))
        .var(VARIABLE)
        .complete();
}

/// Offers names for the arguments of a verb, and of the verbs below it.
fn with_names(verb: Command) -> Command {
    verb.mut_subcommands(with_names)
        .mut_args(|argument| match kind_of(&argument) {
            Some(kind) => argument.add(ArgValueCandidates::new(move || candidates(kind))),
            None => argument,
        })
}

fn kind_of(argument: &Arg) -> Option<Kind> {
    match argument.get_id().as_str() {
        "image" | "images" => Some(Kind::Image),
        "pod" | "pods" => Some(Kind::Pod),
        "app" | "apps" => Some(Kind::PodOrApp),
        "name" | "names" if argument.is_positional() => Some(Kind::PodOrApp),
        _ => None,
    }
}

/// Returns nothing if the daemon does not answer. Some shells insert a candidate as it is, so a name
/// that would need quotes is left out.
fn candidates(kind: Kind) -> Vec<CompletionCandidate> {
    let is_plain = |name: &String| {
        let is_safe = |letter: char| letter.is_ascii_alphanumeric() || "._-/:@".contains(letter);
        name.chars().all(is_safe)
    };
    let mut names = fetch_names(kind).unwrap_or_default();
    names.retain(is_plain);
    names.sort();
    names.dedup();
    names.into_iter().map(CompletionCandidate::new).collect()
}

#[tokio::main(flavor = "current_thread")]
async fn fetch_names(kind: Kind) -> Result<Vec<String>> {
    tokio::time::timeout(TIMEOUT, ask_daemon(kind)).await?
}

async fn ask_daemon(kind: Kind) -> Result<Vec<String>> {
    let mut client = Cli::new(None, None, Format::Table).connect().await?;
    let mut found = Vec::new();
    if kind == Kind::Image {
        let images = client.list_images(ImageName::default()).await?.into_inner();
        for tag in images.images.into_iter().flat_map(|image| image.tags) {
            let short = tag
                .strip_prefix("docker.io/library/")
                .or(tag.strip_prefix("docker.io/"));
            found.push(short.unwrap_or(&tag).to_owned());
        }
        return Ok(found);
    }

    for pod in support::list_pods(&mut client, false).await? {
        found.extend([pod.name.clone(), names::of_pod(&pod)]);
        if kind == Kind::PodOrApp {
            found.extend(
                pod.apps
                    .iter()
                    .map(|app| format!("{}/{}", pod.name, app.name)),
            );
        }
    }
    Ok(found)
}

/// Writes the manual pages to `dir`, which is made if need be.
pub fn write_manual(dir: &Path) -> Result<()> {
    std::fs::create_dir_all(dir)
        .and_then(|()| clap_mangen::generate_to(Arguments::command(), dir))
        .with_context(|| format!("write the manual to {}", dir.display()))
}
