//! The facts about a pod that its containers may ask for with `fieldRef`.

use std::collections::BTreeMap;

use anyhow::Result;

use super::field::Field;
use super::pod::{Context, node_name};

/// Returns the value that a `fieldRef` names.
pub fn value(context: &Context<'_>, reference: &Field<'_>) -> Result<String> {
    let Context {
        metadata,
        spec,
        facts,
        ..
    } = context;
    reference.get("apiVersion")?.choice(&["v1"])?;
    let field = reference.get("fieldPath")?;
    let path = field.required_text()?;

    let annotations = metadata.get("annotations")?.text_map()?;
    for (name, map) in [
        ("metadata.labels", &facts.labels),
        ("metadata.annotations", &annotations),
    ] {
        let Some(rest) = path.strip_prefix(name) else {
            continue;
        };
        if rest.is_empty() {
            return Ok(lines_of(map));
        }
        if let Some(key) = rest
            .strip_prefix("['")
            .and_then(|rest| rest.strip_suffix("']"))
        {
            return Ok(map.get(key).cloned().unwrap_or_default());
        }
    }

    match path.as_str() {
        "metadata.name" => Ok(facts.name.clone()),
        "metadata.uid" => Ok(facts.id.clone()),
        "metadata.namespace" => match metadata.get("namespace")?.text()?.as_str() {
            "" => Ok("default".into()),
            name => Ok(name.into()),
        },
        "spec.nodeName" => Ok(node_name()),
        "status.podIP" | "status.podIPs" if !spec.get("hostNetwork")?.is_true()? => {
            context.uses_address.set(true);
            if path == "status.podIPs" {
                return Ok(facts.addresses.join(","));
            }
            Ok(facts.addresses.first().cloned().unwrap_or_default())
        }
        _ => Err(field.error(format!("is {path:?}, which has no value without a cluster"))),
    }
}

/// Formats labels as kubelet does.
fn lines_of(map: &BTreeMap<String, String>) -> String {
    let lines: Vec<_> = map
        .iter()
        .map(|(key, value)| format!("{key}={value:?}"))
        .collect();
    lines.join("\n")
}
