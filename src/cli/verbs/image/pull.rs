//! Pulls, and their progress.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Result;
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::credentials;
use crate::admin::api::{Empty, Image, Pull};
use crate::cli::support::table::Table;
use crate::cli::support::{Client, Shell, names, note, units};
use crate::image::Reference;
use crate::support::text;

const EVERY: Duration = Duration::from_millis(100);

/// The bars go to standard error, if that is a terminal.
pub async fn with_progress(client: &mut Client, name: &str) -> Result<Image> {
    let (reference, mut watcher) = (name.parse::<Reference>()?, client.clone());
    let mut bars = Bars::new(ProgressDrawTarget::stderr());
    let watch = async {
        loop {
            tokio::time::sleep(EVERY).await;
            let mut pulls = under_way(&mut watcher).await.unwrap_or_default();
            pulls.retain(|pull| pull.name == reference.to_string());
            bars.show(&pulls[..pulls.len().min(1)]);
        }
    };
    tokio::select! {
        pulled = client.pull(credentials::request_for(&reference)?) => Ok(pulled?.into_inner()),
        never = watch => never,
    }
}

/// Until none is left.
pub async fn watch_all(client: &mut Client) -> Result<()> {
    let mut bars = Bars::new(ProgressDrawTarget::stdout());
    while let pulls @ [_, ..] = &under_way(client).await?[..] {
        bars.show(pulls);
        tokio::time::sleep(EVERY).await;
    }
    drop(bars);
    note("no pull is under way");
    Ok(())
}

pub async fn print_all(shell: &Shell, client: &mut Client) -> Result<()> {
    let pulls = under_way(client).await?;
    shell.show(&pulls, || {
        let mut table = Table::titled("IMAGE,SOURCE,AGE,LAYER,PHASE,FETCHED");
        for pull in &pulls {
            let layers = pull.layers.iter().map(|it| {
                [
                    names::short(&it.digest).into(),
                    it.phase.clone(),
                    units::bytes_of(it.fetched, it.size),
                ]
            });
            for layer in layers.chain(
                pull.layers
                    .is_empty()
                    .then(|| [String::new(), "resolving".into(), String::new()]),
            ) {
                table.row(
                    [
                        pull.name.clone(),
                        pull.source.clone(),
                        units::age(pull.started_at),
                    ]
                    .into_iter()
                    .chain(layer),
                );
            }
        }
        table.render()
    })
}

async fn under_way(client: &mut Client) -> Result<Vec<Pull>> {
    Ok(client.list_pulls(Empty {}).await?.into_inner().pulls)
}

/// A line for each pull, and a bar for each of its layers. They are wiped when they are over.
struct Bars {
    all: MultiProgress,
    by_place: HashMap<(i64, Option<usize>), ProgressBar>,
}

impl Bars {
    fn new(target: ProgressDrawTarget) -> Self {
        Self {
            all: MultiProgress::with_draw_target(target),
            by_place: HashMap::new(),
        }
    }

    fn show(&mut self, pulls: &[Pull]) {
        let style = |template| {
            ProgressStyle::with_template(template)
                .unwrap_or_else(|_| ProgressStyle::default_bar())
                .progress_chars("=> ")
        };
        self.by_place
            .retain(|(started_at, _), _| pulls.iter().any(|pull| pull.started_at == *started_at));
        for pull in pulls {
            let title = self
                .by_place
                .entry((pull.started_at, None))
                .or_insert_with(|| {
                    self.all
                        .add(ProgressBar::no_length().with_style(style("{wide_msg}")))
                });
            title.set_message(text::printable(&format!(
                "{} from {}",
                pull.name, pull.source
            )));
            let mut above = title.clone();
            for (place, layer) in pull.layers.iter().enumerate() {
                let template = "  {prefix} {msg:9} [{wide_bar}] {bytes:>10} of {total_bytes:10} {bytes_per_sec:>12}";
                let new = || {
                    ProgressBar::new(layer.size)
                        .with_style(style(template))
                        .with_prefix(names::short(&layer.digest).to_owned())
                };
                let bar = self
                    .by_place
                    .entry((pull.started_at, Some(place)))
                    .or_insert_with(|| {
                        self.all
                            .insert_after(&above, new().with_position(layer.fetched))
                    });
                bar.set_position(layer.fetched);
                bar.set_message(layer.phase.clone());
                above = bar.clone();
            }
        }
    }
}
