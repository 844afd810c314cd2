//! Pulls images, and shows the progress of pulls.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::credentials;
use crate::admin::api::{Empty, Image, ImageName, LayerProgress, Pull};
use crate::cli::support::table::Table;
use crate::cli::support::{Cli, Client, names, note, units};
use crate::image::Reference;
use crate::support::{go, text};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

const TITLE_TEMPLATE: &str = "{wide_msg}";
const LAYER_TEMPLATE: &str =
    "  {prefix} {msg:9} [{wide_bar}] {bytes:>10} of {total_bytes:10} {bytes_per_sec:>12}";

/// The part of an image's configuration that says what it runs on.
#[derive(serde::Deserialize)]
struct Platform {
    os: String,
    architecture: String,
}

/// The arguments of `nacelle image pull`.
#[derive(clap::Args)]
pub struct Arguments {
    image: String,
    /// Log in with these. Without a password, it is read from standard input
    #[arg(long, value_name = "USER[:PASSWORD]")]
    creds: Option<String>,
    /// Pull the image for another kind of machine, such as linux/arm64, and move the name to it
    #[arg(long)]
    platform: Option<String>,
}

/// Pulls an image with the user's stored login, and shows the progress.
pub async fn with_progress(client: &mut Client, name: &str) -> Result<Image> {
    let arguments = Arguments {
        image: name.into(),
        creds: None,
        platform: None,
    };
    run(client, arguments).await
}

/// Pulls an image, and draws progress bars on standard error if that is a terminal.
pub async fn run(client: &mut Client, arguments: Arguments) -> Result<Image> {
    let reference: Reference = arguments.image.parse()?;
    let mut request = match arguments.creds {
        Some(given) => credentials::request_with(&reference, given)?,
        None => credentials::request_for(&reference)?,
    };
    request.platform = arguments.platform.clone().unwrap_or_default();

    let mut watcher = client.clone();
    let mut bars = Bars::new(ProgressDrawTarget::stderr());
    let image = tokio::select! {
        pulled = client.pull(request) => pulled?.into_inner(),
        never = watch_one(&mut watcher, &reference, &mut bars) => match never {},
    };
    drop(bars);
    if arguments.platform.is_some() {
        note_platform(client, &image, &reference).await?;
    }
    Ok(image)
}

/// Says what a name now stands for. An image that has only one platform is pulled whatever that is.
async fn note_platform(client: &mut Client, image: &Image, name: &Reference) -> Result<()> {
    let request = ImageName {
        name: image.id.clone(),
    };
    for found in client.list_images(request).await?.into_inner().images {
        let Platform { os, architecture } = go::json(&found.id, found.config.as_bytes())?;
        note(&format!(
            "{name} now names an image for {os}/{architecture}, also for kubelet's pods"
        ));
    }
    Ok(())
}

/// Keeps the bars up to date with the first pull of `reference`.
async fn watch_one(client: &mut Client, reference: &Reference, bars: &mut Bars) -> Infallible {
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        let mut pulls = list_pulls(client).await.unwrap_or_default();
        pulls.retain(|pull| pull.name == reference.to_string());
        pulls.truncate(1);
        bars.show(&pulls);
    }
}

/// Draws the progress of all pulls until none is left.
pub async fn watch_all(client: &mut Client) -> Result<()> {
    let mut bars = Bars::new(ProgressDrawTarget::stdout());
    loop {
        let pulls = list_pulls(client).await?;
        if pulls.is_empty() {
            break;
        }
        bars.show(&pulls);
        tokio::time::sleep(POLL_INTERVAL).await;
    }

    drop(bars);
    note("no pull is under way");
    Ok(())
}

/// Prints the progress of all pulls once.
pub async fn print_all(cli: &Cli, client: &mut Client) -> Result<()> {
    let pulls = list_pulls(client).await?;
    cli.show(&pulls, || render(&pulls))
}

fn render(pulls: &[Pull]) -> String {
    let mut table = Table::titled("IMAGE,SOURCE,AGE,LAYER,PHASE,FETCHED");
    for pull in pulls {
        if pull.layers.is_empty() {
            let age = units::age(pull.started_at);
            table.row([&pull.name, &pull.source, &age, "", "resolving", ""]);
        }
        for layer in &pull.layers {
            table.row([
                &pull.name,
                &pull.source,
                &units::age(pull.started_at),
                names::short_id(&layer.digest),
                &layer.phase,
                &units::bytes_of(layer.fetched, layer.size),
            ]);
        }
    }
    table.render()
}

async fn list_pulls(client: &mut Client) -> Result<Vec<Pull>> {
    Ok(client.list_pulls(Empty {}).await?.into_inner().pulls)
}

/// A title for each pull, and a bar for each of its layers. They are wiped when the pull is over.
struct Bars {
    display: MultiProgress,
    /// The key is a pull's starting time and a layer's index. The title has no index.
    bars: HashMap<(i64, Option<usize>), ProgressBar>,
}

impl Bars {
    fn new(target: ProgressDrawTarget) -> Self {
        Self {
            display: MultiProgress::with_draw_target(target),
            bars: HashMap::new(),
        }
    }

    /// Draws these pulls, and wipes all others.
    fn show(&mut self, pulls: &[Pull]) {
        self.bars
            .retain(|(started_at, _), _| pulls.iter().any(|pull| pull.started_at == *started_at));
        for pull in pulls {
            self.show_pull(pull);
        }
    }

    fn show_pull(&mut self, pull: &Pull) {
        let title = self
            .bars
            .entry((pull.started_at, None))
            .or_insert_with(|| self.display.add(title_bar()));
        let message = format!("{} from {}", pull.name, pull.source);
        title.set_message(text::printable(&message));

        let mut above = title.clone();
        for (index, layer) in pull.layers.iter().enumerate() {
            let bar = self
                .bars
                .entry((pull.started_at, Some(index)))
                .or_insert_with(|| self.display.insert_after(&above, layer_bar(layer)));
            bar.set_position(layer.fetched);
            bar.set_message(layer.phase.clone());
            above = bar.clone();
        }
    }
}

fn title_bar() -> ProgressBar {
    ProgressBar::no_length().with_style(style(TITLE_TEMPLATE))
}

fn layer_bar(layer: &LayerProgress) -> ProgressBar {
    ProgressBar::new(layer.size)
        .with_style(style(LAYER_TEMPLATE))
        .with_prefix(names::short_id(&layer.digest).to_owned())
        .with_position(layer.fetched)
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template)
        .unwrap_or_else(|_| ProgressStyle::default_bar())
        .progress_chars("=> ")
}
