//! Turns the output of the probe into notes that can be compared between two nodes. The probe is a
//! program that prints what an app or an exec sees from inside.

use std::collections::BTreeMap;

use rustix::thread::CapabilitySet;

use super::{Side, mounts};

/// The lines of `/proc/self/status` that describe a process's confinement.
const STATUS_FIELDS: [&str; 16] = [
    "Umask",
    "Uid",
    "Gid",
    "Groups",
    "SigBlk",
    "SigIgn",
    "CapInh",
    "CapPrm",
    "CapEff",
    "CapBnd",
    "CapAmb",
    "NoNewPrivs",
    "Seccomp",
    "Speculation_Store_Bypass",
    "Cpus_allowed_list",
    "Mems_allowed_list",
];

/// The probe's last line when it runs as an app.
pub const WAITING: &str = "waiting\n";

/// The probe, which this crate's build script has compiled from `probe.c`.
pub const PROBE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/probe"));

/// Notes all of the probe's `output`, under keys that begin with `who`. `app_id` is the ID of the
/// app that the probe ran in.
pub fn note_all(side: &Side, who: &str, app_id: &str, output: &str) {
    // The node's name and the app's ID differ between the nodes. They appear in host names and
    // paths.
    let output = output
        .replace(&std::env::var("NACELLE_NODE").unwrap(), "NODE")
        .replace(app_id, "APP_ID");
    let mut notes = BTreeMap::new();
    let mut arguments = Vec::new();
    let mut variables = Vec::new();
    for (key, escaped) in output.lines().filter_map(|line| line.split_once('\t')) {
        let value = unescape(escaped);
        match key {
            "argument" => arguments.push(value),
            "variable" => variables.push(value),
            "text /proc/self/mountinfo" => notes.extend(mounts::describe(&value)),
            "text /proc/self/status" => notes.extend(describe_status(&value)),
            "text /proc/self/limits" => notes.extend(describe_limits(&value)),
            "text /proc/self/cgroup" => notes.extend(describe_cgroups(&value)),
            _ if key.starts_with("namespace ") => {
                notes.insert(key.into(), whose_namespace(key, &value).into());
            }
            _ => {
                notes.insert(key.into(), value);
            }
        }
    }
    notes.insert("arguments".into(), format!("{arguments:?}"));
    notes.insert("environment".into(), format!("{variables:?}"));
    for (key, value) in notes {
        side.note(format!("{who}: {key}"), value);
    }
}

/// Undoes the probe's escaping, which writes each unusual byte as a backslash and two hex digits.
fn unescape(text: &str) -> String {
    let mut parts = text.split('\\');
    let mut bytes = parts.next().unwrap_or_default().as_bytes().to_vec();
    for part in parts {
        bytes.push(u8::from_str_radix(&part[..2], 16).unwrap());
        bytes.extend_from_slice(&part.as_bytes()[2..]);
    }
    String::from_utf8_lossy(&bytes).into()
}

fn describe_status(text: &str) -> Vec<(String, String)> {
    let mut notes = Vec::new();
    for (name, value) in text.lines().filter_map(|line| line.split_once(':')) {
        if !STATUS_FIELDS.contains(&name) {
            continue;
        }
        let readable = if name.starts_with("Cap") {
            capability_names(value)
        } else {
            collapse_whitespace(value)
        };
        notes.push((format!("status {name}"), readable));
    }
    notes
}

fn capability_names(mask: &str) -> String {
    let set = CapabilitySet::from_bits_retain(u64::from_str_radix(mask.trim(), 16).unwrap());
    set.iter_names()
        .map(|(name, _)| format!("{name} "))
        .collect()
}

fn describe_limits(text: &str) -> Vec<(String, String)> {
    /// The width of the column of names.
    const NAME_WIDTH: usize = 26;
    let mut notes = Vec::new();
    for row in text.lines().skip(1) {
        if let Some((name, values)) = row.split_at_checked(NAME_WIDTH) {
            notes.push((
                format!("limit {}", name.trim()),
                collapse_whitespace(values),
            ));
        }
    }
    notes
}

fn describe_cgroups(text: &str) -> Vec<(String, String)> {
    let mut notes = Vec::new();
    for line in text.lines() {
        if let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] {
            let hierarchy = if controllers.is_empty() {
                "v2"
            } else {
                controllers
            };
            notes.push((format!("cgroup in {hierarchy}"), mounts::without_ids(path)));
        }
    }
    notes
}

/// Returns whether a namespace is the node's, in words. Its number would differ between the nodes.
fn whose_namespace(key: &str, link: &str) -> &'static str {
    let own = std::fs::read_link(key.replace("namespace ", "/proc/self/ns/")).unwrap();
    if own.to_str() == Some(link) {
        "the node's"
    } else {
        "another"
    }
}

fn collapse_whitespace(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}
