//! Translates the settings for NRI, which containerd and CRI-O have under different names.

use anyhow::Result;

use super::plan::{Effect, Plan};
use super::source::Source;

const DEFAULT_PLUGIN_DIR: &str = "/opt/nri/plugins";
const DEFAULT_SOCKETS: [&str; 2] = ["/var/run/nri/nri.sock", "/run/nri/nri.sock"];
const DEFAULT_TIMEOUT_SECONDS: u32 = 2;

/// One runtime's names for the settings.
pub struct Keys {
    /// The table that has them all.
    pub table: [&'static str; 2],
    pub socket: &'static str,
    pub plugin_dir: &'static str,
    pub request_timeout: &'static str,
    pub disable_connections: &'static str,
    /// The switch in the table `default_validator`.
    pub enable_validator: &'static str,
}

/// Takes the settings for NRI.
pub fn translate(source: &mut Source, keys: &Keys, is_on: bool, plan: &mut Plan) -> Result<()> {
    if is_on {
        return translate_settings(source, keys, plan);
    }
    plan.set("no-nri", true);
    source.take_under(&keys.table);
    Ok(())
}

fn translate_settings(source: &mut Source, keys: &Keys, plan: &mut Plan) -> Result<()> {
    let table = keys.table.join(".");
    let mut take = |name: &str| source.take(&format!("{table}.{name}"));

    if let Some(disable) = take(keys.disable_connections) {
        plan.set("no-nri", disable.parse::<bool>()?);
    }
    if let Some(socket) = take(keys.socket) {
        let path: String = socket.parse()?;
        if !DEFAULT_SOCKETS.contains(&path.as_str()) {
            plan.set("nri-socket", path);
        }
    }
    if let Some(timeout) = take(keys.request_timeout) {
        let milliseconds = timeout.parse_duration()?.as_millis();
        let seconds = u32::try_from(milliseconds.div_ceil(1000)).unwrap_or(u32::MAX);
        if seconds != 0 && seconds != DEFAULT_TIMEOUT_SECONDS {
            plan.set("nri-timeout-seconds", seconds);
        }
    }

    if let Some(validator) = take(&format!("default_validator.{}", keys.enable_validator)) {
        plan.remark(
            validator.name_at_depth(3),
            Effect::LessStrict,
            "There is no built-in validator, and no plugin is required. Run one as a plugin.",
        );
    }
    let dir = match take(keys.plugin_dir) {
        Some(setting) => setting.parse()?,
        None => String::from(DEFAULT_PLUGIN_DIR),
    };
    if std::fs::read_dir(&dir).is_ok_and(|mut programs| programs.next().is_some()) {
        let explanation = "These NRI plugins are not started. Run each as a service or a pod.";
        plan.remark(dir, Effect::Lost, explanation);
    }
    source.take_under(&[&keys.table[..], &["default_validator"]].concat());
    Ok(())
}
