//! Translates containerd's runtime handlers.

use anyhow::Result;
use serde::Deserialize;

use crate::migrate::handlers::{self, Handler};
use crate::migrate::plan::{Effect, Plan};
use crate::migrate::source::{Setting, Source};
use crate::support::go;

const RUNTIMES: [&str; 3] = ["cri", "containerd", "runtimes"];
/// containerd has this handler even if no file names it.
const BUILT_IN: &str = "runc";

/// The part of an OCI spec that carries over.
#[derive(Deserialize)]
struct BaseSpec {
    process: Process,
}

#[derive(Deserialize)]
struct Process {
    rlimits: Vec<Rlimit>,
}

#[derive(Deserialize)]
struct Rlimit {
    #[serde(rename = "type")]
    kind: String,
    soft: u64,
    hard: u64,
}

/// Takes the handlers, and the rlimits of the default one.
pub fn translate(source: &mut Source, plan: &mut Plan) -> Result<()> {
    let chosen = source.take("cri.containerd.default_runtime_name");
    let (names, default) = handlers::list(source.names_under(&RUNTIMES), BUILT_IN, chosen)?;

    let mut handlers = Vec::new();
    for name in &names {
        let handler = take_handler(source, name)?;
        if !handler.is_plain() {
            // The handler's one remark stands for all of its settings.
            source.take_under(&key(name, &[]));
        } else if *name == default
            && let Some(spec) = source.take_at(&key(name, &["base_runtime_spec"]))
        {
            translate_base_spec(&spec, plan)?;
        }
        handlers.push(handler);
    }
    handlers::translate(&handlers, &default, plan);
    Ok(())
}

fn key<'a>(handler: &'a str, rest: &[&'a str]) -> Vec<&'a str> {
    [&RUNTIMES[..], &[handler], rest].concat()
}

fn take_handler(source: &mut Source, name: &str) -> Result<Handler> {
    let table = key(name, &[]);
    let first = source.settings.iter().find(|it| it.is_under(&table));
    let setting = first.map_or(name.into(), |first| first.name_at_depth(table.len()));

    let mut take_text = |rest| -> Result<Option<String>> {
        let setting = source.take_at(&key(name, rest));
        setting.map(|setting| setting.parse()).transpose()
    };
    let kind = take_text(&["runtime_type"])?;
    let shim = take_text(&["runtime_path"])?.or(kind);
    let oci_runtime = take_text(&["options", "BinaryName"])?;
    let program = match shim {
        Some(shim) if is_runc_shim(&shim) => oci_runtime.unwrap_or(BUILT_IN.into()),
        Some(other) => other,
        None => oci_runtime.unwrap_or(name.into()),
    };
    Ok(Handler {
        name: name.into(),
        setting,
        program,
    })
}

fn is_runc_shim(shim: &str) -> bool {
    shim.starts_with("io.containerd.runc.") || shim.ends_with("/containerd-shim-runc-v2")
}

fn translate_base_spec(setting: &Setting, plan: &mut Plan) -> Result<()> {
    let file: std::path::PathBuf = setting.parse()?;
    let spec: BaseSpec = match go::json_file(&file) {
        Ok(spec) => spec,
        // The settings may have been copied from another machine.
        Err(error) => {
            let explanation = format!("Nothing of it carries over: {error:#}");
            plan.remark(setting.name(), Effect::LessStrict, &explanation);
            return Ok(());
        }
    };

    let text_of = |value| match value {
        u64::MAX => "unlimited".into(),
        number => number.to_string(),
    };
    let mut limits = Vec::new();
    for Rlimit { kind, soft, hard } in spec.process.rlimits {
        let name = kind.trim_start_matches("RLIMIT_").to_lowercase();
        limits.push(format!("{name}={}:{}", text_of(soft), text_of(hard)));
    }
    plan.remark(
        setting.name(),
        Effect::LessStrict,
        "Only its rlimits carry over. See whether it also restricts apps, or adds mounts or hooks.",
    );
    plan.set_ulimits(limits, setting)
}
