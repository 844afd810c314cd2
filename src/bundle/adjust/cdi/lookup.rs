//! Finds the spec of a CDI device. The directories are read each time an app names a device, so a
//! spec that a driver has just written is found.

use std::path::PathBuf;

use anyhow::Result;
use protocol::bail_with_code;
use protocol::error::{Code, ContextWithCode};

use super::file::{Edits, File};
use super::validation;
use crate::support::{disk, go};

/// A spec in which a device may be found.
struct Candidate {
    file: File,
    /// The reason why containerd would not use this spec, if there is one.
    flaw: Option<anyhow::Error>,
}

/// Returns the edits for devices with names such as `vendor.com/gpu=0`. The edits of a whole file
/// come once, before those of the first device that is taken from it.
pub fn edits_for(names: &[String], dirs: &[PathBuf]) -> Result<Vec<Edits>> {
    let (candidates, unreadable) = read_all(dirs)?;

    let mut edits = Vec::new();
    let mut used_files = Vec::new();
    for name in names {
        let Some((file, index)) = find(name, &candidates)? else {
            bail_with_code!(
                InvalidArgument,
                "no CDI spec has the device {name}{unreadable}"
            );
        };
        let path = file.path.display();
        // An unknown edit cannot be skipped, as the device would not work without it.
        if let Some(key) = file.unknown_edit(index) {
            bail_with_code!(
                FailedPrecondition,
                "the CDI device {name} needs the unknown edit {key} of {path}"
            );
        }

        let mut needed = Vec::new();
        if !used_files.contains(&&file.path) {
            used_files.push(&file.path);
            needed.push(&file.content.container_edits);
        }
        needed.push(&file.content.devices[index].container_edits);

        for next in needed {
            validation::check_edits(next).context_with_code(Code::FailedPrecondition, || {
                format!("read the edits for {name} in {path}")
            })?;
            edits.push(next.clone());
        }
    }
    Ok(edits)
}

/// Returns the specs, best first, and a text that says why any others could not be read.
///
/// A spec in a later directory is better. A spec that containerd would reject comes after all
/// others, so it serves only a device that containerd would not find.
fn read_all(dirs: &[PathBuf]) -> Result<(Vec<Candidate>, String)> {
    let mut candidates = Vec::new();
    let mut unreadable = String::new();
    for dir in dirs.iter().rev() {
        for path in disk::list(dir)? {
            match File::load(&path) {
                Ok(Some(file)) => candidates.push(Candidate {
                    flaw: validation::check(&file).err(),
                    file,
                }),
                Ok(None) => {}
                // One vendor's broken file must not keep other vendors' devices from working.
                Err(error) => {
                    go::warn_once(&format!("{error:#}"));
                    unreadable += &format!("; {error:#}");
                }
            }
        }
    }

    candidates.sort_by_key(|candidate| candidate.flaw.is_some());
    for Candidate { file, flaw } in &candidates {
        if let Some(flaw) = flaw {
            go::warn_once(&format!(
                "{}: {flaw:#}; it serves only devices that no valid spec has",
                file.path.display()
            ));
        }
    }
    Ok((candidates, unreadable))
}

/// Returns the best file that has a device, and the device's index in it. It is an error if two
/// equally good files have the device.
fn find<'a>(name: &str, candidates: &'a [Candidate]) -> Result<Option<(&'a File, usize)>> {
    let Some((kind, wanted)) = name.split_once('=') else {
        bail_with_code!(
            InvalidArgument,
            "the CDI device {name:?} is not VENDOR/CLASS=NAME"
        );
    };

    let mut found = candidates.iter().filter_map(|candidate| {
        let index = device_index(&candidate.file, kind, wanted)?;
        Some((candidate, index))
    });
    let Some((best, index)) = found.next() else {
        return Ok(None);
    };
    if let Some((next_best, _)) = found.next()
        && next_best.file.path.parent() == best.file.path.parent()
        && next_best.flaw.is_some() == best.flaw.is_some()
    {
        let first = best.file.path.display();
        let second = next_best.file.path.display();
        bail_with_code!(
            FailedPrecondition,
            "the CDI device {name} is in both {first} and {second}"
        );
    }
    Ok(Some((&best.file, index)))
}

fn device_index(file: &File, kind: &str, name: &str) -> Option<usize> {
    let content = &file.content;
    if content.kind != kind {
        return None;
    }
    content
        .devices
        .iter()
        .position(|device| device.name == name)
}
