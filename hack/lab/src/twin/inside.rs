//! What an app or an exec sees from inside: the probe's output, as notes that two nodes can agree on.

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

/// A static program that prints what it sees, which the lab's build has compiled from `probe.c`.
pub const PROBE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/probe"));

/// Notes all of the probe's `output`, each key beginning with `who`. `app_id` is the ID of the app that it ran in.
pub fn note_all(side: &Side, who: &str, app_id: &str, output: &str) {
    // The node's name is its host name, and is in the paths of its files.
    let output = output
        .replace(&std::env::var("NACELLE_NODE").unwrap(), "NODE")
        .replace(app_id, "APP_ID");
    let mut notes = BTreeMap::new();
    let (mut arguments, mut variables) = (Vec::new(), Vec::new());
    for (key, escaped) in output.lines().filter_map(|line| line.split_once('\t')) {
        let value = unescape(escaped);
        match key {
            "argument" => arguments.push(value),
            "variable" => variables.push(value),
            "text /proc/self/mountinfo" => notes.extend(mounts::describe(&value)),
            "text /proc/self/status" => notes.extend(status(&value)),
            "text /proc/self/limits" => notes.extend(limits(&value)),
            "text /proc/self/cgroup" => notes.extend(cgroups(&value)),
            _ if key.starts_with("namespace ") => {
                drop(notes.insert(key.into(), whose_namespace(key, &value).into()))
            }
            _ => drop(notes.insert(key.into(), value)),
        }
    }
    notes.insert("arguments".into(), format!("{arguments:?}"));
    notes.insert("environment".into(), format!("{variables:?}"));
    for (key, value) in notes {
        side.note(format!("{who}: {key}"), value);
    }
}

/// The probe writes each unusual byte as a backslash and two hex digits.
fn unescape(text: &str) -> String {
    let mut parts = text.split('\\');
    let mut bytes = parts.next().unwrap_or_default().as_bytes().to_vec();
    for part in parts {
        bytes.push(u8::from_str_radix(&part[..2], 16).unwrap());
        bytes.extend_from_slice(&part.as_bytes()[2..]);
    }
    String::from_utf8_lossy(&bytes).into()
}

fn status(text: &str) -> Vec<(String, String)> {
    let fields = text.lines().filter_map(|line| line.split_once(':'));
    let wanted = fields.filter(|(name, _)| STATUS_FIELDS.contains(name));
    let readable = |name: &str, value| {
        if name.starts_with("Cap") {
            capability_names(value)
        } else {
            words(value)
        }
    };
    wanted
        .map(|(name, value)| (format!("status {name}"), readable(name, value)))
        .collect()
}

fn capability_names(mask: &str) -> String {
    let set = CapabilitySet::from_bits_retain(u64::from_str_radix(mask.trim(), 16).unwrap());
    set.iter_names()
        .map(|(name, _)| format!("{name} "))
        .collect()
}

fn limits(text: &str) -> Vec<(String, String)> {
    /// The width of the column of names.
    const NAME_WIDTH: usize = 26;
    let rows = text
        .lines()
        .skip(1)
        .filter_map(|line| line.split_at_checked(NAME_WIDTH));
    rows.map(|(name, values)| (format!("limit {}", name.trim()), words(values)))
        .collect()
}

fn cgroups(text: &str) -> Vec<(String, String)> {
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

fn whose_namespace(key: &str, link: &str) -> &'static str {
    let own = std::fs::read_link(key.replace("namespace ", "/proc/self/ns/")).unwrap();
    if own.to_str() == Some(link) {
        "the node's"
    } else {
        "another"
    }
}

fn words(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}
