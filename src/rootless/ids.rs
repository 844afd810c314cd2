//! Maps the user's subordinate IDs into a user namespace. There the user is root, and the
//! subordinate IDs follow from 1.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::unistd::{User, getegid, geteuid};

use crate::support::text;

/// The fewest subordinate IDs that will do. Images use IDs up to that of `nobody`, 65534.
const MIN_IDS: u64 = 65534;

/// The user's subordinate user and group IDs. Each range is a first ID and a length.
pub struct Ranges {
    uids: Vec<(u32, u32)>,
    gids: Vec<(u32, u32)>,
}

impl Ranges {
    /// Reads `/etc/subuid` and `/etc/subgid`. Fails if either gives the user too few IDs.
    pub fn of_this_user() -> Result<Self> {
        let uid = geteuid().to_string();
        let name = match User::from_uid(geteuid()) {
            Ok(Some(user)) => user.name,
            _ => uid.clone(),
        };
        Ok(Self {
            uids: read_ranges("/etc/subuid", &name, &uid)?,
            gids: read_ranges("/etc/subgid", &name, &uid)?,
        })
    }

    /// Writes the ID maps of the user namespace that process `pid` is in.
    pub fn apply(&self, pid: u32) -> Result<()> {
        let uid = geteuid().as_raw();
        let gid = getegid().as_raw();
        write_map("newuidmap", pid, uid, &self.uids)?;
        write_map("newgidmap", pid, gid, &self.gids)
    }
}

/// Runs `program` to map `own_id` to 0, and `ranges` to the IDs from 1.
fn write_map(program: &str, pid: u32, own_id: u32, ranges: &[(u32, u32)]) -> Result<()> {
    // After the PID come triples of an ID inside, an ID outside and a length.
    let mut numbers = vec![pid.into(), 0, own_id.into(), 1];
    let mut next = 1_u64;
    for &(first, length) in ranges {
        numbers.extend([next, first.into(), length.into()]);
        next += u64::from(length);
    }

    let output = Command::new(program)
        .args(numbers.iter().map(u64::to_string))
        .output()
        .with_context(|| format!("run {program}"))?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}

/// Returns the ranges that the file at `path` gives the user, by name or by number.
fn read_ranges(path: &str, name: &str, uid: &str) -> Result<Vec<(u32, u32)>> {
    let content = text::read(Path::new(path)).unwrap_or_default();
    let ranges: Vec<_> = content
        .lines()
        .filter_map(|line| parse_range(line, [name, uid]))
        .collect();

    let count: u64 = ranges.iter().map(|(_, length)| u64::from(*length)).sum();
    let remedy = "usermod --add-subuids 100000-165535 --add-subgids 100000-165535";
    ensure!(
        count >= MIN_IDS,
        "{path} gives {name} {count} subordinate IDs, too few \
         (as root, with a free range: {remedy} {name})"
    );
    Ok(ranges)
}

/// Parses a line of `owner:first:length`. Returns `None` if it is malformed or has another owner.
fn parse_range(line: &str, owners: [&str; 2]) -> Option<(u32, u32)> {
    let fields: Vec<_> = line.trim().split(':').collect();
    match fields[..] {
        [owner, first, length] if owners.contains(&owner) => {
            Some((first.parse().ok()?, length.parse().ok()?))
        }
        _ => None,
    }
}
