//! Sorts a manifest's documents into the Pod and the objects that it refers to.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::field::Field;

/// The keys and values of a ConfigMap or a Secret.
pub type Data = BTreeMap<String, Vec<u8>>;

/// The kinds of objects that have data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    ConfigMap,
    Secret,
}

/// The ConfigMaps and Secrets of a manifest.
#[derive(Default)]
pub struct Objects(HashMap<(Kind, String), Data>);

/// Returns the one Pod among the documents, and the others.
pub fn sort<'a>(roots: &[Field<'a>]) -> Result<(Field<'a>, Objects)> {
    let mut pod = None;
    let mut objects = Objects::default();
    let mut namespace = String::new();
    for root in roots {
        let kind_field = root.get("kind")?;
        let kind = match kind_field.required_text()?.as_str() {
            "Pod" if pod.is_some() => return Err(root.error("is a second Pod; run one at a time")),
            "Pod" => None,
            "ConfigMap" => Some(Kind::ConfigMap),
            "Secret" => Some(Kind::Secret),
            other => {
                return Err(kind_field.error(format!(
                    "is {other:?}; only Pod, ConfigMap and Secret are supported"
                )));
            }
        };
        root.get("apiVersion")?.required_text()?;
        root.get("apiVersion")?.choice(&["v1"])?;

        let metadata = root.get("metadata")?;
        metadata.get("labels")?.text_map()?;
        metadata.get("annotations")?.text_map()?;
        let field = metadata.get("namespace")?;
        if field.is_set() && !namespace.is_empty() && field.text()? != namespace {
            return Err(field.error("is not that of the other documents"));
        } else if field.is_set() {
            namespace = field.text()?;
        }

        let Some(kind) = kind else {
            pod = Some(root.clone());
            continue;
        };
        let name = metadata.get("name")?;
        if objects
            .0
            .insert((kind, name.required_text()?), data_of(root, kind)?)
            .is_some()
        {
            return Err(name.error(format!("is that of an earlier {kind:?}")));
        }
    }
    Ok((pod.context("the manifest has no Pod")?, objects))
}

fn data_of(root: &Field<'_>, kind: Kind) -> Result<Data> {
    // Nothing changes an object while its pod runs, and a Secret's type only names its keys.
    root.get("immutable")?.boolean()?;
    let (encoded, plain) = match kind {
        Kind::ConfigMap => ("binaryData", "data"),
        Kind::Secret => {
            root.get("type")?.text()?;
            ("data", "stringData")
        }
    };

    let mut data = Data::new();
    for (key, field) in root.get(encoded)?.entries()? {
        let bytes = BASE64_STANDARD.decode(field.text()?.replace(['\r', '\n'], ""));
        data.insert(key, bytes.map_err(|_| field.error("is not base64"))?);
    }
    for (key, field) in root.get(plain)?.entries()? {
        data.insert(key, field.text()?.into_bytes());
    }

    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    for key in data.keys() {
        if !key.chars().all(is_plain) || key.is_empty() || key == "." || key.starts_with("..") {
            return Err(root.error(format!(
                "has the key {key:?}; keys are letters, digits, dots, dashes and underscores"
            )));
        }
    }
    Ok(data)
}

impl Objects {
    /// Returns the data that `reference` names with its key `name_key`. It is `None` only if the
    /// reference is optional.
    pub fn find(&self, kind: Kind, reference: &Field<'_>, name_key: &str) -> Result<Option<&Data>> {
        let field = reference.get(name_key)?;
        let name = field.required_text()?;
        let data = self.0.get(&(kind, name.clone()));
        if !reference.get("optional")?.is_true()? && data.is_none() {
            return Err(field.error(format!(
                "names the {kind:?} {name:?}, which is in none of the files"
            )));
        }
        Ok(data)
    }
}

/// Returns the value that the field `key` names, as `Objects::find` does for an object.
pub fn value_of<'a>(
    data: &'a Data,
    key: &Field<'_>,
    is_optional: bool,
) -> Result<Option<&'a Vec<u8>>> {
    let name = key.required_text()?;
    let value = data.get(&name);
    if value.is_none() && !is_optional {
        return Err(key.error(format!(
            "names the key {name:?}, which its object does not have"
        )));
    }
    Ok(value)
}
