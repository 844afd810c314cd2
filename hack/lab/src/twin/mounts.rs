//! Mount tables, an app's and the node's, as notes that two nodes can agree on.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::Regex;

/// Where each runtime keeps its own files and mounts. An app that has the host's `/` or `/run` sees those too.
static RUNTIMES_OWN: LazyLock<Regex> =
    LazyLock::new(|| Regex::new("/(run|var/lib)/(containerd|nacelle|netns)($|/)").unwrap());
static ID: LazyLock<Regex> = LazyLock::new(|| Regex::new("[0-9a-f]{64}").unwrap());

/// A line of `mountinfo`.
#[derive(Clone)]
struct Mount {
    id: u64,
    parent: u64,
    root: String,
    point: String,
    flags: String,
    propagation: Vec<String>,
    filesystem: String,
    options: String,
}

impl Mount {
    fn parse(line: &str) -> Option<Self> {
        let (before, after) = line.split_once(" - ")?;
        let [
            id,
            parent,
            _device,
            root,
            point,
            flags,
            ref propagation @ ..,
        ] = before.split(' ').collect::<Vec<_>>()[..]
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
            // The numbers of peer groups differ between nodes.
            propagation: propagation
                .iter()
                .filter_map(|tag| tag.split(':').next())
                .map(String::from)
                .collect(),
            filesystem: filesystem.into(),
            options: options.into(),
        })
    }

    fn describe(&self) -> String {
        let is_directory = |option: &&str| {
            ["lowerdir", "upperdir", "workdir"]
                .iter()
                .any(|it| option.starts_with(it))
        };
        let options: Vec<_> = self
            .options
            .split(',')
            .filter(|option| !is_directory(option))
            .collect();
        let root = if RUNTIMES_OWN.is_match(&self.root) {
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

fn parse(mountinfo: &str) -> Vec<Mount> {
    mountinfo
        .lines()
        .filter_map(Mount::parse)
        .filter(|mount| !RUNTIMES_OWN.is_match(&mount.point))
        .collect()
}

/// With each pod's or app's ID replaced by the letters ID.
pub fn without_ids(path: &str) -> String {
    ID.replace_all(path, "ID").into()
}

/// A note for each mount. Its key names the mounts that it sits on, as in `/sys > /sys/fs/cgroup`, which says what
/// covers what. Programs take the last line that fits a path for its mount, so the order of the lines is noted too.
pub fn describe(mountinfo: &str) -> Vec<(String, String)> {
    let mounts = parse(mountinfo);
    let places: BTreeMap<_, _> = mounts
        .iter()
        .enumerate()
        .map(|(place, mount)| (mount.id, place))
        .collect();
    let parent_of = |mount: &Mount| places.get(&mount.parent).map(|place| &mounts[*place]);
    let (mut notes, mut too_early) = (Vec::new(), String::new());
    for (place, mount) in mounts.iter().enumerate() {
        let (mut key, mut below) = (mount.point.clone(), parent_of(mount));
        while let Some(parent) = below.filter(|parent| parent.point != "/") {
            key = format!("{} > {key}", parent.point);
            below = parent_of(parent);
        }
        let children: Vec<_> = mounts
            .iter()
            .filter(|it| it.parent == mount.id)
            .map(|it| it.point.as_str())
            .collect();
        if !children.is_empty() {
            notes.push((
                format!("order of the mounts on {key}"),
                format!("{} ", children.join(" ")),
            ));
        }
        if places
            .get(&mount.parent)
            .is_some_and(|parent| *parent > place)
        {
            too_early += &format!("{} ", mount.point);
        }
        notes.push((format!("mount {key}"), mount.describe()));
    }
    notes.push(("mounts listed before their parents".into(), too_early));
    notes
}

/// The node's mounts at one moment, but for the runtime's own.
pub struct HostMounts(Vec<Mount>);

impl HostMounts {
    pub fn read() -> Self {
        Self(parse(
            &std::fs::read_to_string("/proc/self/mountinfo").unwrap(),
        ))
    }

    /// The mount points that have come (`+`), gone (`-`) or changed (`~`) since, in sorted order.
    pub fn changes(&self) -> String {
        let now = Self::read();
        let mut changes = Vec::new();
        for mount in &now.0 {
            match self.find(mount) {
                None => changes.push(format!("+{} ", mount.point)),
                Some(old) if old.describe() != mount.describe() => {
                    changes.push(format!("~{} ", mount.point))
                }
                Some(_) => {}
            }
        }
        let gone = self.0.iter().filter(|mount| now.find(mount).is_none());
        changes.extend(gone.map(|mount| format!("-{} ", mount.point)));
        changes.sort();
        changes.concat()
    }

    /// Unmounts what has come since, so that the next case starts from the same node.
    pub fn restore(&self) {
        crate::shell::until("the node has only its own mounts", || {
            let mut added: Vec<_> = Self::read()
                .0
                .into_iter()
                .filter(|mount| self.find(mount).is_none())
                .collect();
            added.sort_by_key(|mount| mount.point.len());
            let Some(outermost) = added.first() else {
                return Ok(());
            };
            // Private first, or the unmounts below it would reach the mounts that it was copied from.
            Err(crate::shell::try_sh(&format!(
                "mount --make-rprivate '{0}'; umount --lazy '{0}'",
                outermost.point
            )))
        });
    }

    fn find(&self, wanted: &Mount) -> Option<&Mount> {
        self.0
            .iter()
            .find(|mount| mount.id == wanted.id && mount.point == wanted.point)
    }
}
