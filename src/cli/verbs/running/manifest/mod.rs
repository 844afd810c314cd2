//! Translates a Kubernetes Pod, with its ConfigMaps and Secrets, into the admin API's requests.
//!
//! Each field is noted as it is read. Any that is left at the end is refused, so none can be dropped
//! by mistake.

mod container;
mod documents;
mod downward;
mod environment;
mod field;
mod files;
mod objects;
mod pod;
mod resources;
mod security;
#[cfg(test)]
mod tests;
mod volumes;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, bail};

use self::documents::Document;
use self::field::Notes;
use super::keeper::Plan;
use crate::admin::api::{NewApp, NewPod, Pod, PodVolume};
use crate::cli::verbs::app_options::Pull;

/// The flags that name a manifest.
#[derive(clap::Args)]
pub struct Options {
    /// A Kubernetes Pod, ConfigMaps or Secrets, or - for standard input; may be repeated
    #[arg(short = 'f', long = "file", value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Run the manifest without fields of this name that would be refused, such as affinity
    #[arg(long, value_name = "FIELD", value_delimiter = ',', requires = "files")]
    ignore: Vec<String>,
}

/// The documents that describe one pod.
pub struct Manifest {
    documents: Vec<Document>,
    ignored: Vec<String>,
}

/// What is known of a pod only once it runs.
#[derive(Default)]
pub struct Facts {
    name: String,
    id: String,
    addresses: Vec<String>,
    labels: BTreeMap<String, String>,
}

/// The requests that make a manifest's pod. They lack the pod's ID.
pub struct Translation {
    pub pod: NewPod,
    pub volumes: Vec<PodVolume>,
    pub containers: Vec<Container>,
    pub plan: Plan,
}

/// The request for an app, and what can be settled only with its image.
pub struct Container {
    pub request: NewApp,
    pub pull: Pull,
    pub group: Option<u32>,
    pub must_not_be_root: bool,
}

impl Options {
    /// Returns whether any file is named.
    pub fn is_given(&self) -> bool {
        !self.files.is_empty()
    }

    /// Reads and parses the files.
    pub fn read(&self) -> Result<Manifest> {
        let mut documents = Vec::new();
        for file in &self.files {
            documents.extend(documents::read(file)?);
        }
        Ok(Manifest {
            documents,
            ignored: self.ignore.clone(),
        })
    }
}

impl Facts {
    fn is_running(&self) -> bool {
        !self.id.is_empty()
    }

    /// Returns the facts of a running pod.
    pub fn of(pod: &Pod) -> Self {
        Self {
            name: pod.name.clone(),
            id: pod.id.clone(),
            addresses: pod.addresses.clone(),
            labels: pod.labels.clone(),
        }
    }
}

impl Manifest {
    /// Returns the requests for the pod. It fails with every field that is not honoured.
    pub fn translate(&self, facts: &Facts) -> Result<Translation> {
        let notes = Notes::default();
        let roots: Vec<_> = self
            .documents
            .iter()
            .map(|document| document.root(&notes))
            .collect();
        let (pod, objects) = objects::sort(&roots)?;
        let translation = pod::translate(&pod, &objects, facts)?;

        let mut refused = Vec::new();
        for root in &roots {
            root.list_unread(&self.ignored, &mut refused);
        }
        if !refused.is_empty() {
            bail!(
                "these fields are not supported; remove them, or name them with --ignore:\n{}",
                refused.join("\n")
            );
        }
        Ok(translation)
    }
}
