//! Prints the output of the apps of a pod that runs in the foreground.

use anyhow::{Error, Result};
use tokio::task::JoinSet;

use crate::cli::support::{Client, session};
use crate::cli::verbs::running::pods;

/// One task for each attempt of each app.
#[derive(Default)]
pub struct Printers {
    /// A task ends with an error only if it could not write.
    tasks: JoinSet<Result<()>>,
    first_error: Option<Error>,
}

impl Printers {
    /// Starts an app, and prints its output. If that cannot be written, the pod is stopped.
    pub async fn start(&mut self, client: &mut Client, pod_id: &str, app_id: String) -> Result<()> {
        while let Some(ended) = self.tasks.try_join_next() {
            self.note(ended?);
        }

        let printing = session::start_printing(client, app_id).await?;
        let (mut client, pod_id) = (client.clone(), pod_id.to_owned());
        self.tasks.spawn(async move {
            match printing.await {
                Err(error) if error.is::<std::io::Error>() => {
                    // The error in writing is the one to report.
                    let _ = pods::stop_in_order(&mut client, &pod_id, None).await;
                    Err(error)
                }
                // The keeper itself notices and reports a daemon that has gone.
                _ => Ok(()),
            }
        });
        Ok(())
    }

    /// Waits until all output has been printed. Returns the first error in writing it.
    pub async fn finish(mut self) -> Result<()> {
        while let Some(ended) = self.tasks.join_next().await {
            self.note(ended?);
        }
        self.first_error.map_or(Ok(()), Err)
    }

    fn note(&mut self, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.first_error.get_or_insert(error);
        }
    }
}
