//! The user's subordinate IDs. In the namespace the user is root, and those follow from 1.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::unistd::{User, getegid, geteuid};

use crate::support::text;

/// Images use IDs up to nobody's, 65534.
const ENOUGH: u64 = 65534;

pub struct Ranges {
    uids: Vec<(u32, u32)>,
    gids: Vec<(u32, u32)>,
}

impl Ranges {
    pub fn of_this_user() -> Result<Self> {
        let uid = geteuid().to_string();
        let name = User::from_uid(geteuid())
            .ok()
            .flatten()
            .map_or_else(|| uid.clone(), |user| user.name);
        let read = |path: &str| {
            let ranges = parse(
                &text::read(Path::new(path)).unwrap_or_default(),
                [&name, &uid],
            );
            let count: u64 = ranges.iter().map(|(_, length)| u64::from(*length)).sum();
            let remedy = "usermod --add-subuids 100000-165535 --add-subgids 100000-165535";
            ensure!(
                count >= ENOUGH,
                "{path} gives {name} {count} subordinate IDs, too few (as root, with a free range: {remedy} {name})"
            );
            Ok(ranges)
        };
        Ok(Self {
            uids: read("/etc/subuid")?,
            gids: read("/etc/subgid")?,
        })
    }

    pub fn apply(&self, pid: u32) -> Result<()> {
        for (program, own, ranges) in [
            ("newuidmap", geteuid().as_raw(), &self.uids),
            ("newgidmap", getegid().as_raw(), &self.gids),
        ] {
            let mut numbers = vec![pid.into(), 0, own.into(), 1];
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
        }
        Ok(())
    }
}

/// Lines of `owner:first:length`, where the owner is a name or a number.
fn parse(text: &str, owners: [&str; 2]) -> Vec<(u32, u32)> {
    let range = |line: &str| match line.trim().split(':').collect::<Vec<_>>()[..] {
        [owner, first, length] if owners.contains(&owner) => {
            first.parse().ok().zip(length.parse().ok())
        }
        _ => None,
    };
    text.lines().filter_map(range).collect()
}
