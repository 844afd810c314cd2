//! What the verbs share: the way to the daemon, and the habits of their output.

pub mod log;
pub mod names;
pub mod session;
pub mod table;
pub mod units;

use std::io::{IsTerminal, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};

use crate::admin::api::admin_client::AdminClient;
use crate::admin::{self, api, view};
use crate::daemon::{Config, Directories};
use crate::pod::offline;
use crate::support::text;

pub type Client = AdminClient<Channel>;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
}

pub struct Shell {
    state: Option<PathBuf>,
    file: Option<PathBuf>,
    pub format: Format,
}

impl Shell {
    pub fn new(state: Option<PathBuf>, file: Option<PathBuf>, format: Format) -> Self {
        Self {
            state,
            file,
            format,
        }
    }

    pub fn config(&self) -> Result<Config> {
        Config::in_effect(self.state.clone(), self.file.as_deref())
    }

    pub async fn connect(&self) -> Result<Client> {
        let path = Config::state_dir(self.state.clone(), self.file.as_deref())?.join(admin::SOCKET);
        let mut socket = Some(
            UnixStream::connect(&path)
                .await
                .with_context(|| format!("reach the daemon at {}", path.display()))?,
        );
        let once = tower::service_fn(move |_| {
            std::future::ready(
                socket
                    .take()
                    .map(TokioIo::new)
                    .context("the daemon has gone"),
            )
        });
        let channel = Endpoint::from_static("http://localhost")
            .connect_with_connector(once)
            .await?;
        Ok(AdminClient::new(channel).max_decoding_message_size(usize::MAX))
    }

    /// From the daemon, or else from the records, and then with the reason.
    pub async fn look(&self, with_usage: bool) -> Result<(Vec<api::Pod>, Option<anyhow::Error>)> {
        let absence = match self.connect().await {
            Ok(mut client) => return Ok((list(&mut client, with_usage).await?, None)),
            Err(absence) => absence,
        };
        let config = self.config()?;
        if !config.root.exists() {
            return Err(absence);
        }
        let found =
            offline::load(Directories::unclaimed(&config.root, &config.state).for_pods()).await?;
        Ok((
            in_order(
                found
                    .iter()
                    .map(|(pod, _)| view::pod(pod, with_usage))
                    .collect(),
            ),
            Some(absence),
        ))
    }

    /// As `look`, saying so if the daemon is down.
    pub async fn pods(&self, with_usage: bool) -> Result<Vec<api::Pod>> {
        let (pods, absence) = self.look(with_usage).await?;
        if let Some(absence) = absence {
            note(&format!(
                "the daemon is down, so this is from its records ({absence:#})"
            ));
        }
        Ok(pods)
    }

    /// `data` as JSON, or else the text for people.
    pub fn show(&self, data: &impl Serialize, for_people: impl FnOnce() -> String) -> Result<()> {
        if self.format == Format::Json {
            print_json(data)
        } else {
            print(&for_people())
        }
    }

    /// For output that goes on: JSON is one object a line.
    pub fn show_next(
        &self,
        data: &impl Serialize,
        for_people: impl FnOnce() -> String,
    ) -> Result<()> {
        print(&if self.format == Format::Json {
            serde_json::to_string(data)? + "\n"
        } else {
            for_people()
        })
    }
}

pub async fn list(client: &mut Client, with_usage: bool) -> Result<Vec<api::Pod>> {
    Ok(in_order(
        client
            .list(api::ListRequest { with_usage })
            .await?
            .into_inner()
            .pods,
    ))
}

fn in_order(mut pods: Vec<api::Pod>) -> Vec<api::Pod> {
    pods.sort_by(|a, b| {
        (&a.namespace, &a.name, a.created_at).cmp(&(&b.namespace, &b.name, b.created_at))
    });
    pods
}

pub fn print(text: &str) -> Result<()> {
    print_bytes(text.as_bytes())
}

pub fn print_bytes(bytes: &[u8]) -> Result<()> {
    let mut stdout = std::io::stdout().lock();
    Ok(stdout.write_all(bytes).and_then(|()| stdout.flush())?)
}

pub fn print_json(data: &impl Serialize) -> Result<()> {
    print(&(serde_json::to_string_pretty(data)? + "\n"))
}

/// On standard error, which may be closed.
pub fn note(message: &str) {
    let lines: Vec<_> = message.lines().map(text::printable).collect();
    let _ = writeln!(std::io::stderr(), "nacelle: {}", lines.join("\n  "));
}

pub fn is_colourful() -> bool {
    std::io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none()
}

/// For the verbs that stop or remove things.
#[derive(clap::Args)]
pub struct Force {
    /// Do it although kubelet owns it, and may bring it back
    #[arg(short, long)]
    force: bool,
}

impl Force {
    pub fn allows(&self, owner: &str, name: &str) -> Result<()> {
        ensure!(
            self.force || owner == "cli",
            "{name} belongs to kubelet; add --force to go behind its back"
        );
        Ok(())
    }
}
