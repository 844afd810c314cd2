//! What the verbs share: how they reach the daemon, and how they print.

pub mod log;
pub mod names;
pub mod reasons;
pub mod session;
pub mod table;
pub mod units;

use std::ffi::OsString;
use std::io::{ErrorKind, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};

use crate::admin::api::admin_client::AdminClient;
use crate::admin::{self, api, view};
use crate::daemon::{Config, Directories};
use crate::pod::offline;
use crate::support::text;

/// A connection to the daemon's admin API.
pub type Client = AdminClient<Channel>;

/// The ways in which a verb can print its result.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
}

/// The global options, which say where a verb finds the daemon and how it prints.
pub struct Cli {
    state: Option<PathBuf>,
    config_file: Option<PathBuf>,
    pub format: Format,
}

impl Cli {
    /// Takes the values of `--state`, `--config` and `--output`.
    pub fn new(state: Option<PathBuf>, config_file: Option<PathBuf>, format: Format) -> Self {
        Self {
            state,
            config_file,
            format,
        }
    }

    /// Returns the daemon's settings, whether or not it is running.
    pub fn config(&self) -> Result<Config> {
        Config::in_effect(self.state.clone(), self.config_file.as_deref())
    }

    /// Returns the path of the daemon's configuration file, whether or not that exists.
    pub fn config_file(&self) -> Result<PathBuf> {
        match &self.config_file {
            Some(file) => Ok(file.clone()),
            None => Config::default_file(),
        }
    }

    /// Returns the directory of the daemon's sockets.
    pub fn state_dir(&self) -> Result<PathBuf> {
        Config::state_dir(self.state.clone(), self.config_file.as_deref())
    }

    /// Returns the arguments that lead another `nacelle` process to the same daemon.
    pub fn as_arguments(&self) -> Vec<OsString> {
        let mut arguments = Vec::new();
        for (flag, value) in [("--state", &self.state), ("--config", &self.config_file)] {
            if let Some(path) = value {
                arguments.extend([flag.into(), path.into()]);
            }
        }
        arguments
    }

    /// Connects to the daemon's admin socket.
    pub async fn open_socket(&self) -> Result<UnixStream> {
        let path = self.state_dir()?.join(admin::SOCKET);
        let connected = match UnixStream::connect(&path).await {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::NotFound | ErrorKind::ConnectionRefused
                ) =>
            {
                Err(anyhow!(
                    "it is not running; start it, as with `systemctl start nacelle`"
                ))
            }
            connected => connected.map_err(Into::into),
        };
        connected.with_context(|| format!("reach the daemon at {}", path.display()))
    }

    /// Connects to the daemon. The client does not reconnect if the connection is lost.
    pub async fn connect(&self) -> Result<Client> {
        let mut unused_socket = Some(TokioIo::new(self.open_socket().await?));
        let connector = tower::service_fn(move |_| {
            std::future::ready(unused_socket.take().context("the daemon has gone"))
        });
        let channel = Endpoint::from_static("http://localhost")
            .connect_with_connector(connector)
            .await?;
        Ok(AdminClient::new(channel).max_decoding_message_size(usize::MAX))
    }

    /// Returns the pods, as the daemon lists them. If the daemon cannot be reached, it reads them
    /// from the records, and also returns the error from connecting.
    pub async fn pods_quietly(
        &self,
        with_usage: bool,
    ) -> Result<(Vec<api::Pod>, Option<anyhow::Error>)> {
        let connect_error = match self.connect().await {
            Ok(mut client) => return Ok((list_pods(&mut client, with_usage).await?, None)),
            Err(error) => error,
        };

        let config = self.config()?;
        if !config.root.exists() {
            return Err(connect_error);
        }

        let dirs = Directories::unclaimed(&config.root, &config.state);
        let records = offline::load(dirs.for_pods()).await?;
        let pods = records
            .iter()
            .map(|(pod, _)| view::pod(pod, with_usage))
            .collect();
        Ok((sorted(pods), Some(connect_error)))
    }

    /// Returns the pods as `pods_quietly` does, and tells the user if the daemon is down.
    pub async fn pods(&self, with_usage: bool) -> Result<Vec<api::Pod>> {
        let (pods, connect_error) = self.pods_quietly(with_usage).await?;
        if let Some(error) = connect_error {
            note(&format!(
                "the daemon is down, so this is from its records ({error:#})"
            ));
        }
        Ok(pods)
    }

    /// Returns the pods as `pods` does, with the pulls and starts that are under way or have failed. Pods that are
    /// pending are among them.
    pub async fn pods_and_setbacks(&self, with_usage: bool) -> Result<api::PodList> {
        let Ok(mut client) = self.connect().await else {
            return Ok(api::PodList {
                pods: self.pods(with_usage).await?,
                setbacks: Vec::new(),
            });
        };
        let mut list = client
            .list(api::ListRequest { with_usage })
            .await?
            .into_inner();
        let pending = reasons::pending_pods(&list);
        list.pods.extend(pending);
        list.pods = sorted(list.pods);
        Ok(list)
    }

    /// Prints `data` if the user asked for JSON, and otherwise the text from `render`.
    pub fn show(&self, data: &impl Serialize, render: impl FnOnce() -> String) -> Result<()> {
        match self.format {
            Format::Json => print_json(data),
            Format::Table => print(&render()),
        }
    }

    /// Prints one item of a stream. It is like `show`, except that the JSON takes one line.
    pub fn show_next(&self, data: &impl Serialize, render: impl FnOnce() -> String) -> Result<()> {
        let text = match self.format {
            Format::Json => text::printable_json(&serde_json::to_string(data)?) + "\n",
            Format::Table => render(),
        };
        print(&text)
    }
}

/// Asks the daemon for its pods, and sorts them by namespace, name and time of creation.
pub async fn list_pods(client: &mut Client, with_usage: bool) -> Result<Vec<api::Pod>> {
    let response = client.list(api::ListRequest { with_usage }).await?;
    Ok(sorted(response.into_inner().pods))
}

fn sorted(mut pods: Vec<api::Pod>) -> Vec<api::Pod> {
    pods.sort_by(|a, b| {
        (&a.namespace, &a.name, a.created_at).cmp(&(&b.namespace, &b.name, b.created_at))
    });
    pods
}

/// Returns a path as the admin API needs it, which is absolute and in UTF-8.
pub fn path_for_daemon(path: &Path) -> Result<String> {
    let absolute = std::path::absolute(path)?;
    let Some(text) = absolute.to_str() else {
        bail!("the path {} is not UTF-8", absolute.display());
    };
    Ok(text.into())
}

/// Writes to standard output. Unlike `print!`, it returns an error if the output is closed.
pub fn print(text: &str) -> Result<()> {
    print_bytes(text.as_bytes())
}

/// Writes to standard output, and flushes it.
pub fn print_bytes(bytes: &[u8]) -> Result<()> {
    let mut stdout = std::io::stdout().lock();
    stdout.write_all(bytes)?;
    stdout.flush()?;
    Ok(())
}

/// Prints indented JSON, followed by a newline.
pub fn print_json(data: &impl Serialize) -> Result<()> {
    let json = serde_json::to_string_pretty(data)?;
    print(&(text::printable_json(&json) + "\n"))
}

/// Writes a message to standard error. A failure is ignored, since that may be closed.
pub fn note(message: &str) {
    let lines: Vec<_> = message.lines().map(text::printable).collect();
    let _ = writeln!(std::io::stderr(), "nacelle: {}", lines.join("\n  "));
}

/// Returns whether standard output is a terminal whose user has not turned colour off.
pub fn is_colourful() -> bool {
    std::io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none()
}

/// For the verbs that stop or remove things.
#[derive(clap::Args)]
pub struct Force {
    /// Also act on kubelet's pods and apps, which it may bring back
    #[arg(short, long)]
    force: bool,
}

impl Force {
    /// Fails for a pod or an app that the CLI does not own, unless `--force` was given.
    pub fn check(&self, owner: &str, name: &str) -> Result<()> {
        ensure!(
            self.force || owner == "cli",
            "{name} belongs to kubelet; add --force to go behind its back"
        );
        Ok(())
    }
}
