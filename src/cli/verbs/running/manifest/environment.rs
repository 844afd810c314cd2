//! Builds a container's variables, and expands `$(NAME)` with them.

use anyhow::Result;

use super::field::Field;
use super::objects::{Kind, value_of};
use super::pod::Context;
use super::{downward, resources};

/// The longest variable that the kernel takes is shorter than this. Each may double the one before.
const MAX_LENGTH: usize = 2 << 20;

/// A container's variables, in their order.
#[derive(Default)]
pub struct Environment(Vec<(String, String)>);

impl Environment {
    /// Reads `envFrom` and then `env`.
    pub fn of(context: &Context<'_>, container: &Field<'_>) -> Result<Self> {
        let mut environment = Self::default();
        for source in container.get("envFrom")?.items()? {
            let prefix = source.get("prefix")?.text()?;
            for (key, kind) in [
                ("configMapRef", Kind::ConfigMap),
                ("secretRef", Kind::Secret),
            ] {
                let reference = source.get(key)?;
                if !reference.is_set() {
                    continue;
                }
                for (name, value) in context
                    .objects
                    .find(kind, &reference, "name")?
                    .into_iter()
                    .flatten()
                {
                    environment.set(format!("{prefix}{name}"), to_text(&reference, value)?);
                }
            }
        }

        for variable in container.get("env")?.items()? {
            let field = variable.get("name")?;
            let name = field.required_text()?;
            if name.contains('=') {
                return Err(field.error("must not have a \"=\""));
            }
            let (written, source) = (variable.get("value")?.text()?, variable.get("valueFrom")?);
            let value = match source.is_set() {
                true if !written.is_empty() => return Err(source.error("conflicts with value")),
                true => value_from(context, container, &source)?,
                false => Some(environment.expand(&written)),
            };
            if let Some(value) = value {
                if value.len() > MAX_LENGTH {
                    return Err(variable.error("is too long"));
                }
                environment.set(name, value);
            }
        }
        Ok(environment)
    }

    fn set(&mut self, name: String, value: String) {
        self.0.retain(|(other, _)| *other != name);
        self.0.push((name, value));
    }

    /// Returns whether there is a variable of this name.
    pub fn has(&self, name: &str) -> bool {
        self.0.iter().any(|(known, _)| known == name)
    }

    /// Returns the variables as `NAME=VALUE`.
    pub fn entries(&self) -> Vec<String> {
        self.0
            .iter()
            .map(|(name, value)| format!("{name}={value}"))
            .collect()
    }

    /// Replaces each `$(NAME)` that is known, and each `$$` with one `$`.
    pub fn expand(&self, text: &str) -> String {
        self.expand_and_list_missing(text).0
    }

    /// Works like [`Self::expand`], and also returns the names that are unknown or have no value.
    pub fn expand_and_list_missing<'a>(&self, text: &'a str) -> (String, Vec<&'a str>) {
        let mut missing = Vec::new();
        let mut expanded = String::new();
        let mut rest = text;
        while let Some((before, after)) = rest.split_once('$') {
            expanded += before;
            if let Some(inside) = after.strip_prefix('(')
                && let Some((name, later)) = inside.split_once(')')
            {
                let variable = self.0.iter().find(|(known, _)| known == name);
                if variable.is_none_or(|(_, value)| value.is_empty()) {
                    missing.push(name);
                }
                match variable {
                    Some((_, value)) => expanded += value,
                    None => expanded += &format!("$({name})"),
                }
                rest = later;
            } else {
                expanded.push('$');
                rest = after.strip_prefix('$').unwrap_or(after);
            }
        }
        (expanded + rest, missing)
    }
}

/// Returns `None` for an optional value that is missing, and for a source that is to be refused.
fn value_from(
    context: &Context<'_>,
    container: &Field<'_>,
    source: &Field<'_>,
) -> Result<Option<String>> {
    for (key, kind) in [
        ("configMapKeyRef", Kind::ConfigMap),
        ("secretKeyRef", Kind::Secret),
    ] {
        let reference = source.get(key)?;
        if reference.is_set() {
            let key = reference.get("key")?;
            let Some(data) = context.objects.find(kind, &reference, "name")? else {
                return Ok(None);
            };
            let value = value_of(data, &key, reference.get("optional")?.is_true()?)?;
            return value.map(|value| to_text(&reference, value)).transpose();
        }
    }

    let reference = source.get("fieldRef")?;
    if reference.is_set() {
        return downward::value(context, &reference).map(Some);
    }
    let reference = source.get("resourceFieldRef")?;
    if reference.is_set() {
        return resources::value(&context.spec, Some(container), &reference).map(Some);
    }
    Ok(None)
}

fn to_text(reference: &Field<'_>, value: &[u8]) -> Result<String> {
    String::from_utf8(value.into())
        .map_err(|_| reference.error("has a value that is not UTF-8; mount it as a file"))
}
