//! `nacelle image import` and `export`. The daemon opens the file itself. It cannot open this
//! process's pipes, so their bytes are passed on through a named pipe.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::sys::stat::Mode;
use tempfile::TempDir;

use crate::admin::api::{Image, Transfer};
use crate::cli::support::{self, Cli, Client, names, note, path_for_daemon};
use crate::support::blocking;

/// Imports the images in a directory, a file or a pipe, and returns them.
pub async fn import(
    cli: &Cli,
    client: &mut Client,
    path: &Path,
    name: Option<String>,
) -> Result<Vec<Image>> {
    let mut import_from = async |path: &Path| {
        let transfer = Transfer {
            path: path_for_daemon(path)?,
            name: name.clone().unwrap_or_default(),
            app_id: String::new(),
        };
        Ok(client.import(transfer).await?.into_inner().images)
    };

    let mut input: Box<dyn Read + Send> = if path == "-" {
        ensure!(
            !io::stdin().is_terminal(),
            "standard input is a terminal, and not an archive"
        );
        Box::new(io::stdin())
    } else if let Ok(real) = path.canonicalize()
        && (real.is_file() || real.is_dir())
    {
        return import_from(&real).await;
    } else {
        Box::new(File::open(path).with_context(|| format!("open {}", path.display()))?)
    };

    let (_dir, pipe) = named_pipe(cli)?;
    let to_daemon = pipe.clone();
    // The daemon notices any failure here, as an archive that ends early.
    std::thread::spawn(move || {
        io::copy(
            &mut input,
            &mut File::options().write(true).open(to_daemon)?,
        )
    });
    import_from(&pipe).await
}

/// Writes an image, or the files of the app `app_name`, to a new file or to a pipe.
pub async fn export(
    cli: &Cli,
    client: &mut Client,
    name: String,
    path: &Path,
    app_name: Option<String>,
) -> Result<()> {
    let mut app_id = String::new();
    if let Some(app_name) = app_name {
        let pods = support::list_pods(client, false).await?;
        let (_, app) = names::find_app(&pods, &app_name)?;
        app_id = app.id.clone();
    }
    let export_to = async |path: &Path| {
        let path = path_for_daemon(path)?;
        client.export(Transfer { path, name, app_id }).await?;
        Ok(())
    };

    if let Some(mut output) = open_own_output(path)? {
        let (_dir, pipe) = named_pipe(cli)?;
        let from_daemon = pipe.clone();
        let relay = blocking(move || {
            io::copy(&mut File::open(from_daemon)?, &mut output)?;
            Ok(output.flush()?)
        });
        tokio::try_join!(relay, export_to(&pipe))?;
    } else {
        export_to(path).await?;
    }
    note("the archive has all files in one new layer, so its digests differ from the original's");
    Ok(())
}

/// Opens standard output, a pipe or a device such as `/dev/null`. Returns `None` for an ordinary path.
fn open_own_output(path: &Path) -> Result<Option<Box<dyn Write + Send>>> {
    if path == "-" || path == "/dev/stdout" {
        ensure!(
            !io::stdout().is_terminal(),
            "standard output is a terminal; redirect it"
        );
        return Ok(Some(Box::new(io::stdout())));
    }
    let kind = path.metadata().map(|metadata| metadata.file_type());
    if !kind.is_ok_and(|kind| kind.is_fifo() || kind.is_char_device()) {
        return Ok(None);
    }
    let opened = File::options().write(true).open(path);
    Ok(Some(Box::new(
        opened.with_context(|| format!("open {}", path.display()))?,
    )))
}

/// Makes a named pipe where the daemon can see it. It lasts as long as the directory.
fn named_pipe(cli: &Cli) -> Result<(TempDir, PathBuf)> {
    let dir = TempDir::with_prefix_in("transfer-", cli.state_dir()?)?;
    let pipe = dir.path().join("pipe");
    nix::unistd::mkfifo(&pipe, Mode::S_IRUSR | Mode::S_IWUSR)
        .with_context(|| format!("create {}", pipe.display()))?;
    Ok((dir, pipe))
}
