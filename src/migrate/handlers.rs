//! Decides which runtime handlers become aliases of the default flavour.

use std::path::Path;

use anyhow::Result;

use super::plan::{Effect, Plan};
use super::source::Setting;
use crate::flavour::{self, Flavours};

/// A runtime handler of the other runtime.
pub struct Handler {
    pub name: String,
    /// Its table, as the file spells it.
    pub setting: String,
    /// The OCI runtime or the shim that it runs.
    pub program: String,
}

impl Handler {
    /// Returns whether its pods are plain containers, as those of the default flavour are. Any
    /// other handler may isolate them more, so its pods are better refused than run without that.
    pub fn is_plain(&self) -> bool {
        matches!(self.program_name(), "runc" | "crun" | "youki") || self.is_nvidia()
    }

    fn is_nvidia(&self) -> bool {
        self.program_name().starts_with("nvidia-container-runtime")
    }

    fn program_name(&self) -> &str {
        let name = self.program.rsplit('/').next().unwrap_or_default();
        name.strip_prefix("crio-").unwrap_or(name)
    }
}

/// Returns the names of all handlers, and that of the default one. The runtime has `built_in` even
/// if no file names it, and it is the default unless another is `chosen`.
pub fn list(
    mut names: Vec<String>,
    built_in: &str,
    chosen: Option<Setting>,
) -> Result<(Vec<String>, String)> {
    if !names.iter().any(|name| name == built_in) {
        names.insert(0, built_in.into());
    }
    let Some(chosen) = chosen else {
        return Ok((names, built_in.into()));
    };
    let default: String = chosen.parse()?;
    if !names.contains(&default) {
        return Err(chosen.error(&format!("no file defines the handler {default:?}")));
    }
    Ok((names, default))
}

/// Sets the aliases, and remarks on the handlers that get none. `default` names the handler of the
/// pods that ask for none.
pub fn translate(handlers: &[Handler], default: &str, plan: &mut Plan) {
    let mut aliases = Vec::new();
    for handler in handlers {
        let alias = format!("{}={}", handler.name, flavour::DEFAULT);
        let mut remark = |effect, text| plan.remark(handler.setting.clone(), effect, text);
        if handler.is_nvidia() {
            remark(
                Effect::Lost,
                "GPUs need CDI. Run NVIDIA's device plugin with DEVICE_LIST_STRATEGY=cdi-cri.",
            );
        }

        if !handler.is_plain() {
            remark(
                Effect::Lost,
                "Pods that ask for this handler are refused. To run them in virtual machines, \
                 make a flavour of this name with `nacelle stage1 build`.",
            );
            if handler.name == default {
                remark(
                    Effect::LessStrict,
                    "This is the default handler. Under nacelle, pods that name no handler will be plain containers.",
                );
            }
        } else if Flavours::new(Path::new("").into(), std::slice::from_ref(&alias)).is_ok() {
            aliases.push(alias);
        } else if handler.name != flavour::DEFAULT {
            remark(Effect::Lost, "A RuntimeClass cannot have this name.");
        }
    }
    if !aliases.is_empty() {
        plan.set("handler-alias", aliases);
    }
}
