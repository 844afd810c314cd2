//! Works out the files of configMap, secret, downwardAPI and projected volumes.

use std::path::{Component, Path};

use anyhow::Result;

use super::field::Field;
use super::objects::{Kind, value_of};
use super::pod::Context;
use super::{downward, resources};
use crate::admin::api::File;

const DEFAULT_MODE: u32 = 0o644;

/// The files of one volume.
pub struct Files {
    pub list: Vec<File>,
    pub has_secrets: bool,
    default_mode: u32,
}

impl Files {
    /// Reads the source of a volume, whose key there is `kind`.
    pub fn of(context: &Context<'_>, kind: &str, source: &Field<'_>) -> Result<Self> {
        let mut files = Self {
            list: Vec::new(),
            has_secrets: false,
            default_mode: mode(&source.get("defaultMode")?)?.unwrap_or(DEFAULT_MODE),
        };
        if kind != "projected" {
            files.add(context, kind, source, "secretName")?;
            return Ok(files);
        }

        for part in source.get("sources")?.items()? {
            for kind in ["configMap", "secret", "downwardAPI"] {
                let source = part.get(kind)?;
                if source.is_set() {
                    files.add(context, kind, &source, "name")?;
                }
            }
        }
        Ok(files)
    }

    fn add(
        &mut self,
        context: &Context<'_>,
        kind: &str,
        source: &Field<'_>,
        secret_key: &str,
    ) -> Result<()> {
        match kind {
            "configMap" => self.add_object(context, Kind::ConfigMap, source, "name"),
            "secret" => self.add_object(context, Kind::Secret, source, secret_key),
            _ => self.add_downward(context, source),
        }
    }

    fn add_object(
        &mut self,
        context: &Context<'_>,
        kind: Kind,
        source: &Field<'_>,
        name_key: &str,
    ) -> Result<()> {
        self.has_secrets |= kind == Kind::Secret;
        let no_data = Default::default();
        let data = context
            .objects
            .find(kind, source, name_key)?
            .unwrap_or(&no_data);
        let items = source.get("items")?.items()?;
        if items.is_empty() {
            for (key, value) in data {
                self.list.push(File {
                    path: key.clone(),
                    content: value.clone(),
                    mode: self.default_mode,
                });
            }
        }

        for item in items {
            let file = self.file_for(&item)?;
            if let Some(value) =
                value_of(data, &item.get("key")?, source.get("optional")?.is_true()?)?
            {
                self.list.push(File {
                    content: value.clone(),
                    ..file
                });
            }
        }
        Ok(())
    }

    fn add_downward(&mut self, context: &Context<'_>, source: &Field<'_>) -> Result<()> {
        for item in source.get("items")?.items()? {
            let reference = item.get("fieldRef")?;
            let value = if reference.is_set() {
                downward::value(context, &reference)?
            } else {
                resources::value(&context.spec, None, &item.get("resourceFieldRef")?)?
            };
            self.list.push(File {
                content: value.into_bytes(),
                ..self.file_for(&item)?
            });
        }
        Ok(())
    }

    /// Returns an empty file with an item's path and mode.
    fn file_for(&self, item: &Field<'_>) -> Result<File> {
        let field = item.get("path")?;
        Ok(File {
            path: relative(&field, field.required_text()?)?,
            content: Vec::new(),
            mode: mode(&item.get("mode")?)?.unwrap_or(self.default_mode),
        })
    }
}

/// Returns `path`, which is from `field`, if it stays inside its volume.
pub fn relative(field: &Field<'_>, path: String) -> Result<String> {
    let leaves = |part| matches!(part, Component::ParentDir | Component::RootDir);
    if Path::new(&path).components().any(leaves) {
        return Err(field.error("must be relative, without \"..\""));
    }
    Ok(path)
}

fn mode(field: &Field<'_>) -> Result<Option<u32>> {
    match field.number()? {
        Some(mode) if mode > 0o777 => Err(field.error("must be from 0 to 0777")),
        mode => Ok(mode),
    }
}
