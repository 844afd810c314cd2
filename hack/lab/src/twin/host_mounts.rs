//! Finds and undoes the changes that a case makes to the node's mount table.

use super::mounts::{Mount, parse};
use crate::shell::{try_sh, until};

/// A snapshot of the node's mounts, without the runtime's own.
pub struct HostMounts(Vec<Mount>);

impl HostMounts {
    /// Takes a snapshot.
    pub fn read() -> Self {
        Self(parse(
            &std::fs::read_to_string("/proc/self/mountinfo").unwrap(),
        ))
    }

    /// Lists the mount points that have been added (`+`), removed (`-`) or changed (`~`) since the
    /// snapshot, in sorted order.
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
        for mount in &self.0 {
            if now.find(mount).is_none() {
                changes.push(format!("-{} ", mount.point));
            }
        }
        changes.sort();
        changes.concat()
    }

    /// Unmounts what has been added since the snapshot, so that the next case starts from the same
    /// node.
    pub fn restore(&self) {
        until("the node has only its own mounts", || {
            let mut added: Vec<_> = Self::read()
                .0
                .into_iter()
                .filter(|mount| self.find(mount).is_none())
                .collect();
            added.sort_by_key(|mount| mount.point.len());
            let Some(outermost) = added.first() else {
                return Ok(());
            };
            // Make the mount private first, or the unmounts below it would propagate to the mounts
            // that it was copied from. The result is an error either way, so that `until` looks
            // for the next mount.
            Err(try_sh(&format!(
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
