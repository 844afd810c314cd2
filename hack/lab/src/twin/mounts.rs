//! Turns a mount table into notes that can be compared between two nodes.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::Regex;

/// Matches the paths where the runtimes keep their own files and mounts. An app that mounts the
/// host's `/` or `/run` sees those too.
static RUNTIME_PATHS: LazyLock<Regex> =
    LazyLock::new(|| Regex::new("/(run|var/lib)/(containerd|nacelle|netns)($|/)").unwrap());
/// Matches the ID of a pod or an app, or the short one in the name of a unit.
static ID: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"[0-9a-f]{64}|\b[0-9a-f]{12}\b").unwrap());

/// A line of `mountinfo`.
#[derive(Clone)]
pub(super) struct Mount {
    pub(super) id: u64,
    parent: u64,
    root: String,
    pub(super) point: String,
    flags: String,
    propagation: Vec<String>,
    filesystem: String,
    options: String,
}

impl Mount {
    fn parse(line: &str) -> Option<Self> {
        let (before, after) = line.split_once(" - ")?;
        let fields: Vec<_> = before.split(' ').collect();
        let [
            id,
            parent,
            _device,
            root,
            point,
            flags,
            ref propagation @ ..,
        ] = fields[..]
        else {
            return None;
        };
        let [filesystem, _source, options] = after.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        Some(Self {
            id: id.parse().ok()?,
            parent: parent.parse().ok()?,
            root: root.into(),
            point: point.into(),
            flags: flags.into(),
            // Leave out the numbers of peer groups, which differ between nodes.
            propagation: propagation
                .iter()
                .filter_map(|tag| tag.split(':').next())
                .map(String::from)
                .collect(),
            filesystem: filesystem.into(),
            options: options.into(),
        })
    }

    /// Describes the mount, without the details that always differ between the runtimes.
    pub(super) fn describe(&self) -> String {
        let names_overlay_directory = |option: &&str| {
            ["lowerdir", "upperdir", "workdir"]
                .iter()
                .any(|name| option.starts_with(name))
        };
        let options: Vec<_> = self
            .options
            .split(',')
            .filter(|option| !names_overlay_directory(option))
            .collect();
        let root = if RUNTIME_PATHS.is_match(&self.root) {
            "(the runtime's)".into()
        } else {
            without_ids(&self.root)
        };
        let Self {
            filesystem,
            flags,
            propagation,
            ..
        } = self;
        format!(
            "{filesystem} from={root} flags={flags} [{}] options={}",
            propagation.join(" "),
            options.join(",")
        )
    }
}

/// Parses a mount table, and leaves out the runtime's own mounts.
pub(super) fn parse(mountinfo: &str) -> Vec<Mount> {
    mountinfo
        .lines()
        .filter_map(Mount::parse)
        .filter(|mount| !RUNTIME_PATHS.is_match(&mount.point))
        .collect()
}

/// Replaces the ID of each pod or app in `path` with the letters `ID`.
pub fn without_ids(path: &str) -> String {
    ID.replace_all(path, "ID").into()
}

/// Returns a note for each mount. Its key names the mounts that it sits on, as in `/sys >
/// /sys/fs/cgroup`, which shows what covers what.
///
/// The order of the lines is noted too, because programs take the last line that matches a path to
/// be that path's mount.
pub fn describe(mountinfo: &str) -> Vec<(String, String)> {
    let mounts = parse(mountinfo);
    // The position of each mount in the table, by its ID.
    let mut positions = BTreeMap::new();
    for (position, mount) in mounts.iter().enumerate() {
        positions.insert(mount.id, position);
    }

    let mut notes = Vec::new();
    let mut before_their_parents = String::new();
    for (position, mount) in mounts.iter().enumerate() {
        let key = key_of(mount, &mounts, &positions);
        let children = list_children(mount, &mounts);
        if !children.is_empty() {
            notes.push((format!("order of the mounts on {key}"), children));
        }
        if let Some(&parent_position) = positions.get(&mount.parent)
            && parent_position > position
        {
            before_their_parents += &format!("{} ", mount.point);
        }
        notes.push((format!("mount {key}"), mount.describe()));
    }
    notes.push((
        "mounts listed before their parents".into(),
        before_their_parents,
    ));
    notes
}

/// Returns the mount's point, after those of its ancestors other than the root.
fn key_of(mount: &Mount, mounts: &[Mount], positions: &BTreeMap<u64, usize>) -> String {
    let mut key = mount.point.clone();
    let mut parent_id = mount.parent;
    while let Some(&position) = positions.get(&parent_id) {
        let parent = &mounts[position];
        if parent.point == "/" {
            break;
        }
        key = format!("{} > {key}", parent.point);
        parent_id = parent.parent;
    }
    key
}

/// Returns the points of the mounts that are directly on `parent`, each followed by a space.
fn list_children(parent: &Mount, mounts: &[Mount]) -> String {
    let mut children = String::new();
    for mount in mounts {
        if mount.parent == parent.id {
            children += &format!("{} ", mount.point);
        }
    }
    children
}
