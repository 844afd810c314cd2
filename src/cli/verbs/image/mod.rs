//! `nacelle image` manages the daemon's images.

mod credentials;
pub mod pull;

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::gc;
use crate::admin::api::{Empty, Image, ImageName, Pinning, Transfer};
use crate::cli::support::table::Table;
use crate::cli::support::{self, Cli, Client, Format, names, note, units};

/// The verbs of `nacelle image`.
#[derive(clap::Subcommand)]
pub enum Verb {
    /// Pull an image, with the logins in Docker's config.json
    Pull { image: String },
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
    /// Remove the images that are not pinned, and that no app has
    Gc(gc::Arguments),
    /// Read every layer, and set aside those that have changed, so that the next pull repairs them
    Verify,
    /// Read an OCI layout or a `docker save` archive, keeping its digests
    Import {
        /// A directory, or a tar archive, which may be compressed
        path: PathBuf,
        /// In place of the name that the file gives
        #[arg(long)]
        name: Option<String>,
    },
    /// Write an image, or an exited app's filesystem, as an OCI archive
    Export {
        /// An image, or with --app the name to give the new one
        image: String,
        /// It must not exist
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
        Verb::Pull { image } => {
            let pulled = pull::with_progress(client, &image).await?;
            show(cli, &[pulled])
        }
        Verb::Pulls => {
            if std::io::stdout().is_terminal() && cli.format == Format::Table {
                pull::watch_all(client).await
            } else {
                pull::print_all(cli, client).await
            }
        }
        Verb::List => show(cli, &list(client, String::new()).await?),
        Verb::Inspect { image } => inspect(client, image).await,
        Verb::Rm { images } => {
            for name in images {
                client.remove_image(ImageName { name }).await?;
            }
            Ok(())
        }
        Verb::Gc(arguments) => remove_unused(cli, client, &arguments).await,
        Verb::Verify => verify(cli, client).await,
        Verb::Import { path, name } => import(cli, client, &path, name).await,
        Verb::Export { image, path, app } => export(client, image, &path, app).await,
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
            .map(|name| crate::support::text::printable(name) + "\n")
            .collect()
    })?;
    ensure!(
        damaged.is_empty(),
        "those images had damaged layers, and are gone; pull them again"
    );
    Ok(())
}

async fn import(cli: &Cli, client: &mut Client, path: &Path, name: Option<String>) -> Result<()> {
    let transfer = Transfer {
        path: absolute(path)?,
        name: name.unwrap_or_default(),
        app_id: String::new(),
    };
    let imported = client.import(transfer).await?.into_inner();
    show(cli, &imported.images)
}

async fn export(
    client: &mut Client,
    name: String,
    path: &Path,
    app_name: Option<String>,
) -> Result<()> {
    let pods = support::list_pods(client, false).await?;
    let mut app_id = String::new();
    if let Some(app_name) = app_name {
        let (_, app) = names::find_app(&pods, &app_name)?;
        app_id = app.id.clone();
    }

    let path = absolute(path)?;
    client.export(Transfer { path, name, app_id }).await?;
    note("the archive has all files in one new layer, so its digests differ from the original's");
    Ok(())
}

/// Returns a path as the admin API needs it, which is absolute and in UTF-8.
fn absolute(path: &Path) -> Result<String> {
    let path = std::path::absolute(path)?;
    let text = path.to_str().context("the path is not UTF-8")?;
    Ok(text.into())
}

/// Returns the named image, or all images in order if `name` is empty.
async fn list(client: &mut Client, name: String) -> Result<Vec<Image>> {
    let response = client.list_images(ImageName { name }).await?;
    let mut images = response.into_inner().images;
    images.sort_by(|a, b| name_of(a).cmp(name_of(b)));
    Ok(images)
}

/// Returns an image's first tag, or else its first digest, or else its ID.
fn name_of(image: &Image) -> &str {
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
