//! Translates a pod's volumes and its containers' mounts.

use std::collections::{BTreeMap, HashMap};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use anyhow::Result;

use super::environment::Environment;
use super::field::Field;
use super::files::{self, Files};
use super::pod::Context;
use super::resources;
use crate::admin::api::{FileList, PodVolume, Volume};
use crate::cli::verbs::app_options::host_path;
use crate::cli::verbs::running::keeper::MemoryVolume;

const KINDS: [&str; 7] = [
    "emptyDir",
    "hostPath",
    "persistentVolumeClaim",
    "configMap",
    "secret",
    "downwardAPI",
    "projected",
];
const HOST_PATH_TYPES: [&str; 7] = [
    "DirectoryOrCreate",
    "Directory",
    "FileOrCreate",
    "File",
    "Socket",
    "CharDevice",
    "BlockDevice",
];

/// A pod's volumes.
#[derive(Default)]
pub struct Volumes {
    /// By their names, as mounts that have no destination yet.
    mounts: HashMap<String, Volume>,
    /// Whether the pod runs, so that its variables have their values.
    knows_variables: bool,
    pub to_make: Vec<PodVolume>,
    pub in_memory: Vec<MemoryVolume>,
    /// What cannot change about each of the pod's own volumes.
    pub shapes: BTreeMap<String, String>,
}

impl Volumes {
    /// Reads `spec.volumes`. A kind that is not supported is left to be refused.
    pub fn read(context: &Context<'_>) -> Result<Self> {
        let mut volumes = Self {
            knows_variables: context.facts.is_running(),
            ..Self::default()
        };
        for field in context.spec.get("volumes")?.items()? {
            let name = field.get("name")?;
            let mount = volumes.add(context, &field, name.required_text()?)?;
            if volumes.mounts.insert(name.text()?, mount).is_some() {
                return Err(name.error("is that of an earlier volume"));
            }
        }
        Ok(volumes)
    }

    fn add(&mut self, context: &Context<'_>, field: &Field<'_>, name: String) -> Result<Volume> {
        let mut kind = KINDS[0];
        for candidate in KINDS {
            if field.peek(candidate)?.is_set() {
                kind = candidate;
            }
        }
        let source = field.get(kind)?;
        let group = context
            .spec
            .get("securityContext")?
            .get("fsGroup")?
            .number()?;

        let mut own = PodVolume {
            name: name.clone(),
            group,
            ..PodVolume::default()
        };
        let mut has_secrets = false;
        match kind {
            "hostPath" => {
                let host_path = checked_host_path(&source, context.facts.is_running())?;
                return Ok(Volume {
                    host_path,
                    ..Volume::default()
                });
            }
            "persistentVolumeClaim" => {
                let read_only = source.get("readOnly")?.is_true()?;
                return Ok(Volume {
                    name: source.get("claimName")?.required_text()?,
                    read_only,
                    relabel: "shared".into(),
                    // As in a cluster, `fsGroup` leaves a read-only claim's files as they are.
                    group: if read_only { None } else { group },
                    ..Volume::default()
                });
            }
            "emptyDir" => {
                own.in_memory = source.get("medium")?.choice(&["Memory"])? == "Memory";
                // Nothing here would enforce it on a disk.
                if own.in_memory {
                    own.size = resources::bytes(&source.get("sizeLimit")?)?;
                }
            }
            _ => {
                let files = Files::of(context, kind, &source)?;
                has_secrets = files.has_secrets;
                own.in_memory = has_secrets;
                own.content = Some(FileList { files: files.list });
            }
        }

        if own.in_memory {
            self.in_memory.push(MemoryVolume {
                name: name.clone(),
                size: own.size,
                group,
                has_secrets,
            });
        }
        let (in_memory, size) = (own.in_memory, own.size);
        let shape = format!("{kind} in_memory={in_memory} size={size} group={group:?}");
        self.shapes.insert(name.clone(), shape);
        let read_only = own.content.is_some();
        self.to_make.push(own);
        Ok(Volume {
            pod_volume: name,
            read_only,
            relabel: "private".into(),
            ..Volume::default()
        })
    }

    /// Translates an item of `volumeMounts`.
    pub fn mount(
        &self,
        field: &Field<'_>,
        environment: &Environment,
        is_privileged: bool,
    ) -> Result<Volume> {
        let name = field.get("name")?;
        let Some(mut volume) = self.mounts.get(&name.required_text()?).cloned() else {
            return Err(name.error("names no volume of the pod"));
        };
        volume.destination = field.get("mountPath")?.required_text()?;
        volume.read_only |= field.get("readOnly")?.is_true()?;

        let (plain, expression) = (field.get("subPath")?, field.get("subPathExpr")?);
        volume.sub_path = match (plain.is_set(), expression.is_set()) {
            (true, true) => return Err(expression.error("conflicts with subPath")),
            (false, true) => self.expand_sub_path(&expression, environment)?,
            _ => files::relative(&plain, plain.text()?)?,
        };

        let propagation = field.get("mountPropagation")?;
        volume.propagation =
            match propagation.choice(&["None", "HostToContainer", "Bidirectional"])? {
                "Bidirectional" if !is_privileged => {
                    return Err(propagation.error("needs a privileged container"));
                }
                "Bidirectional" => "bidirectional".into(),
                "HostToContainer" => "from-host".into(),
                _ => String::new(),
            };

        // Every read-only mount of the command line's is recursive, unless it propagates.
        let recursion = field.get("recursiveReadOnly")?;
        let is_recursive = volume.read_only && volume.propagation.is_empty();
        if !recursion.choice(&["Enabled", "IfPossible"])?.is_empty() && !is_recursive {
            return Err(recursion.error("needs readOnly, and no mountPropagation"));
        }
        Ok(volume)
    }

    /// Expands a `subPathExpr`. A variable without a value is an error, since the app would otherwise
    /// get more of the volume than was meant. Before the pod runs, only the names can be checked.
    fn expand_sub_path(&self, expression: &Field<'_>, environment: &Environment) -> Result<String> {
        let text = expression.text()?;
        let (path, missing) = environment.expand_and_list_missing(&text);
        for name in missing {
            if self.knows_variables || !environment.has(name) {
                return Err(expression.error(format!("uses {name}, which has no value")));
            }
        }
        if !self.knows_variables {
            return Ok(text);
        }
        files::relative(expression, path)
    }
}

/// Returns the path of a hostPath volume, after the check of its type. What is missing is created
/// only if `may_create` is set, so that a manifest that is refused leaves nothing.
fn checked_host_path(source: &Field<'_>, may_create: bool) -> Result<String> {
    let field = source.get("path")?;
    let text = field.required_text()?;
    let path = Path::new(&text);
    let kind = source.get("type")?.choice(&HOST_PATH_TYPES)?;
    if !path.is_absolute() {
        return Err(field.error("must be absolute"));
    }

    if !path.exists() && matches!(kind, "" | "DirectoryOrCreate" | "FileOrCreate") {
        if !may_create {
            return Ok(text);
        }
        let created = match kind {
            "FileOrCreate" => std::fs::File::create_new(path).map(drop),
            _ => std::fs::create_dir_all(path),
        };
        created.map_err(|cause| field.error(format!("cannot be created: {cause}")))?;
    }

    let real =
        host_path(&text).map_err(|cause| field.error(format!("cannot be mounted: {cause}")))?;
    let found = path.metadata()?.file_type();
    let is_right = match kind {
        "DirectoryOrCreate" | "Directory" => found.is_dir(),
        "FileOrCreate" | "File" => found.is_file(),
        "Socket" => found.is_socket(),
        "CharDevice" => found.is_char_device(),
        "BlockDevice" => found.is_block_device(),
        _ => true,
    };
    if !is_right {
        return Err(field.error(format!("is not of the type {kind}")));
    }
    Ok(real)
}
