//! `nacelle image` manages the daemon's images.

mod credentials;
pub mod pull;
mod transfer;

use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::gc;
use crate::admin::api::{Empty, Image, ImageName, Pinning, Tagging};
use crate::cli::support::table::Table;
use crate::cli::support::{self, Cli, Client, Format, names, units};
use crate::support::text;

/// The verbs of `nacelle image`.
#[derive(clap::Subcommand)]
pub enum Verb {
    /// Pull an image, with the logins in $REGISTRY_AUTH_FILE or Docker's config.json
    Pull(pull::Arguments),
    /// Show the pulls that are under way, kubelet's too
    Pulls,
    /// Show the images
    #[command(visible_alias = "ls")]
    List,
    /// Print an image's names and configuration
    Inspect { image: String },
    /// Remove images, with all of their names; apps that have one keep their files
    Rm {
        #[arg(required = true)]
        images: Vec<String>,
    },
    /// Give an image another name
    Tag { image: String, new_name: String },
    /// Remove one of an image's names, and keep the image
    Untag { image: String },
    /// Remove the images that are not pinned, and that no app has
    Gc(gc::Arguments),
    /// Read every layer, and set aside those that have changed, so that the next pull repairs them
    Verify,
    /// Read an OCI layout or a `docker save` archive, keeping its digests
    Import {
        /// A directory, or a tar archive, which may be compressed; - is standard input
        path: PathBuf,
        /// In place of the name that the file gives
        #[arg(long)]
        name: Option<String>,
    },
    /// Write an image, or an exited app's filesystem, as an OCI archive
    Export {
        /// An image, or with --app the name to give the new one
        image: String,
        /// It must not exist; - is standard output
        path: PathBuf,
        /// Export this app's files
        #[arg(long)]
        app: Option<String>,
    },
    /// Keep an image from garbage collection, kubelet's too
    Pin {
        image: String,
        /// Let it go again
        #[arg(long)]
        undo: bool,
    },
}

/// Runs one of the `image` verbs, all of which need the daemon.
pub async fn run(cli: &Cli, verb: Verb) -> Result<()> {
    let client = &mut cli.connect().await?;
    match verb {
        Verb::Pull(arguments) => show(cli, &[pull::run(client, arguments).await?]),
        Verb::Pulls => {
            if std::io::stdout().is_terminal() && cli.format == Format::Table {
                pull::watch_all(client).await
            } else {
                pull::print_all(cli, client).await
            }
        }
        Verb::List => show_all(cli, client).await,
        Verb::Inspect { image } => inspect(client, image).await,
        Verb::Rm { images } => {
            for name in images {
                for name in remove(client, name).await? {
                    let line = || format!("removed {}\n", text::printable(&name));
                    cli.show_next(&serde_json::json!({"removed": name}), line)?;
                }
            }
            Ok(())
        }
        Verb::Tag { image, new_name } => {
            client
                .tag_image(Tagging {
                    image,
                    tag: new_name,
                })
                .await?;
            Ok(())
        }
        Verb::Untag { image } => {
            client.untag_image(ImageName { name: image }).await?;
            Ok(())
        }
        Verb::Gc(arguments) => remove_unused(cli, client, &arguments).await,
        Verb::Verify => verify(cli, client).await,
        Verb::Import { path, name } => {
            show(cli, &transfer::import(cli, client, &path, name).await?)
        }
        Verb::Export { image, path, app } => transfer::export(cli, client, image, &path, app).await,
        Verb::Pin { image, undo } => {
            let pinning = Pinning {
                name: image,
                pinned: !undo,
            };
            client.pin(pinning).await?;
            Ok(())
        }
    }
}

async fn inspect(client: &mut Client, name: String) -> Result<()> {
    let image = list(client, name).await?.pop();
    let mut data = serde_json::json!(image);

    // The configuration comes as a string of JSON. Parse it, so that it is printed as an object.
    data["config"] = data["config"].as_str().unwrap_or_default().parse()?;
    support::print_json(&data)
}

async fn remove_unused(cli: &Cli, client: &mut Client, arguments: &gc::Arguments) -> Result<()> {
    let mut images = list(client, String::new()).await?;
    images.retain(|image| !image.pinned && image.apps == 0);

    if !arguments.dry_run {
        for image in &images {
            let name = image.id.clone();
            client.remove_image(ImageName { name }).await?;
        }
    }

    let names = images.iter().map(|image| name_of(image).to_owned());
    cli.show(&images, || arguments.report(names))
}

async fn verify(cli: &Cli, client: &mut Client) -> Result<()> {
    let damaged = client.verify(Empty {}).await?.into_inner().lines;
    cli.show(&damaged, || {
        damaged
            .iter()
            .map(|name| text::printable(name) + "\n")
            .collect()
    })?;
    ensure!(
        damaged.is_empty(),
        "those images had damaged layers, and are gone; pull them again"
    );
    Ok(())
}

/// Removes an image, and returns the names that it had.
async fn remove(client: &mut Client, name: String) -> Result<Vec<String>> {
    let mut removed = Vec::new();
    for image in list(client, name.clone()).await? {
        if image.tags.is_empty() {
            removed.push(name_of(&image).to_owned());
        }
        removed.extend(image.tags);
    }
    client.remove_image(ImageName { name }).await?;
    Ok(removed)
}

async fn show_all(cli: &Cli, client: &mut Client) -> Result<()> {
    let mut all = client.list_images(ImageName::default()).await?.into_inner();
    all.images.sort_by(|a, b| name_of(a).cmp(name_of(b)));
    show(cli, &all.images)?;
    if cli.format == Format::Table && std::io::stdout().is_terminal() {
        let total = units::bytes(all.total_size);
        support::print(&format!(
            "\n{total} on disk, with shared layers counted once\n"
        ))?;
    }
    Ok(())
}

/// Returns the named image, or all images in order if `name` is empty.
async fn list(client: &mut Client, name: String) -> Result<Vec<Image>> {
    let response = client.list_images(ImageName { name }).await?;
    let mut images = response.into_inner().images;
    images.sort_by(|a, b| name_of(a).cmp(name_of(b)));
    Ok(images)
}

/// Returns an image's first tag, or else its first digest, or else its ID.
pub fn name_of(image: &Image) -> &str {
    image
        .tags
        .first()
        .or(image.digests.first())
        .unwrap_or(&image.id)
}

fn show(cli: &Cli, images: &[Image]) -> Result<()> {
    cli.show(&images, || render(images))
}

/// Returns a table with a row for each tag, and one for each image that has none.
fn render(images: &[Image]) -> String {
    let mut table = Table::titled("NAME,ID,SIZE,APPS,PINNED");
    for image in images {
        add_row(&mut table, name_of(image), image);
        for tag in image.tags.iter().skip(1) {
            add_row(&mut table, tag, image);
        }
    }
    table.render()
}

fn add_row(table: &mut Table, name: &str, image: &Image) {
    table.row([
        name,
        names::short_id(&image.id),
        &units::bytes(image.size),
        &image.apps.to_string(),
        if image.pinned { "yes" } else { "" },
    ]);
}
