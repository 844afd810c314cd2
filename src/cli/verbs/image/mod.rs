//! `nacelle image`.

mod credentials;
pub mod pull;

use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::gc;
use crate::admin::api::{Empty, Image, ImageName, Pinning, Transfer};
use crate::cli::support::table::Table;
use crate::cli::support::{self, Client, Shell, names, note, units};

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

pub async fn run(shell: &Shell, verb: Verb) -> Result<()> {
    let client = &mut shell.connect().await?;
    let absolute = |path: PathBuf| {
        std::path::absolute(&path)?
            .into_os_string()
            .into_string()
            .ok()
            .context("the path is not UTF-8")
    };
    match verb {
        Verb::Pull { image } => show(shell, &[pull::with_progress(client, &image).await?])?,
        Verb::Pulls
            if std::io::stdout().is_terminal() && shell.format == support::Format::Table =>
        {
            pull::watch_all(client).await?
        }
        Verb::Pulls => pull::print_all(shell, client).await?,
        Verb::List => show(shell, &list(client, String::new()).await?)?,
        Verb::Inspect { image } => {
            let mut data = serde_json::json!(list(client, image).await?.pop());
            data["config"] = data["config"].as_str().unwrap_or_default().parse()?;
            support::print_json(&data)?;
        }
        Verb::Rm { images } => {
            for name in images {
                client.remove_image(ImageName { name }).await?;
            }
        }
        Verb::Gc(arguments) => {
            let mut images = list(client, String::new()).await?;
            images.retain(|image| !image.pinned && image.apps == 0);
            for image in images.iter().filter(|_| !arguments.dry_run) {
                client
                    .remove_image(ImageName {
                        name: image.id.clone(),
                    })
                    .await?;
            }
            shell.show(&images, || {
                arguments.report(images.iter().map(|image| name_of(image).to_owned()))
            })?;
        }
        Verb::Verify => {
            let dropped = client.verify(Empty {}).await?.into_inner().lines;
            shell.show(&dropped, || {
                dropped.iter().map(|name| format!("{name}\n")).collect()
            })?;
            ensure!(
                dropped.is_empty(),
                "those images had damaged layers, and are gone; pull them again"
            );
        }
        Verb::Import { path, name } => {
            let transfer = Transfer {
                path: absolute(path)?,
                name: name.unwrap_or_default(),
                app_id: String::new(),
            };
            show(shell, &client.import(transfer).await?.into_inner().images)?;
        }
        Verb::Export { image, path, app } => {
            let pods = support::list(client, false).await?;
            let app_id = app
                .map(|name| names::app(&pods, &name).map(|(_, app)| app.id.clone()))
                .transpose()?
                .unwrap_or_default();
            client
                .export(Transfer {
                    path: absolute(path)?,
                    name: image,
                    app_id,
                })
                .await?;
            note(
                "the archive has all files in one new layer, so its digests differ from the original's",
            );
        }
        Verb::Pin { image, undo } => drop(
            client
                .pin(Pinning {
                    name: image,
                    pinned: !undo,
                })
                .await?,
        ),
    }
    Ok(())
}

async fn list(client: &mut Client, name: String) -> Result<Vec<Image>> {
    let mut images = client
        .list_images(ImageName { name })
        .await?
        .into_inner()
        .images;
    images.sort_by(|a, b| name_of(a).cmp(name_of(b)));
    Ok(images)
}

fn name_of(image: &Image) -> &str {
    image
        .tags
        .first()
        .or(image.digests.first())
        .unwrap_or(&image.id)
}

fn show(shell: &Shell, images: &[Image]) -> Result<()> {
    shell.show(&images, || {
        let mut table = Table::titled("NAME,ID,SIZE,APPS,PINNED");
        for image in images {
            for name in [name_of(image)]
                .into_iter()
                .chain(image.tags.iter().skip(1).map(String::as_str))
            {
                table.row([
                    name,
                    names::short(&image.id),
                    &units::bytes(image.size),
                    &image.apps.to_string(),
                    if image.pinned { "yes" } else { "" },
                ]);
            }
        }
        table.render()
    })
}
