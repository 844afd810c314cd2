//! Finding a device's spec. The directories are read when an app names a device, so a spec that a driver has just
//! written is found.

use std::path::PathBuf;

use anyhow::Result;
use protocol::bail_with_code;
use protocol::error::{Code, ContextWithCode};

use super::file::{Edits, File};
use super::validation;
use crate::support::{disk, go};

struct Candidate {
    file: File,
    /// Why containerd would not use it.
    flaw: Option<anyhow::Error>,
}

/// For each of `names`, such as `vendor.com/gpu=0`: the edits of its file, once, and then its own.
pub fn edits_for(names: &[String], dirs: &[PathBuf]) -> Result<Vec<Edits>> {
    let (candidates, unreadable) = read_all(dirs)?;
    let (mut edits, mut used) = (Vec::new(), Vec::new());
    for name in names {
        let Some((file, index)) = find(name, &candidates)? else {
            bail_with_code!(
                InvalidArgument,
                "no CDI spec has the device {name}{unreadable}"
            );
        };
        let path = file.path.display();
        // The device would not work without it.
        if let Some(key) = file.unknown_edit(index) {
            bail_with_code!(
                FailedPrecondition,
                "the CDI device {name} needs the unknown edit {key} of {path}"
            );
        }
        let of_file = (!used.contains(&&file.path)).then_some(&file.content.container_edits);
        for own in of_file
            .into_iter()
            .chain([&file.content.devices[index].container_edits])
        {
            validation::check_edits(own).context_with_code(Code::FailedPrecondition, || {
                format!("read the edits for {name} in {path}")
            })?;
            edits.push(own.clone());
        }
        used.push(&file.path);
    }
    Ok(edits)
}

/// The specs, best first, and a text that says why any others could not be read. A later directory's are better. One
/// that containerd would set aside comes after all others, so it serves only a device that containerd would not find.
fn read_all(dirs: &[PathBuf]) -> Result<(Vec<Candidate>, String)> {
    let (mut candidates, mut unreadable) = (Vec::new(), String::new());
    for dir in dirs.iter().rev() {
        for path in disk::list(dir)? {
            match File::load(&path) {
                Ok(Some(file)) => candidates.push(Candidate {
                    flaw: validation::check(&file).err(),
                    file,
                }),
                Ok(None) => {}
                // One vendor's broken file costs the others nothing.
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

/// The device's file, and its place among that file's devices.
fn find<'a>(name: &str, candidates: &'a [Candidate]) -> Result<Option<(&'a File, usize)>> {
    let Some((kind, wanted)) = name.split_once('=') else {
        bail_with_code!(
            InvalidArgument,
            "the CDI device {name:?} is not VENDOR/CLASS=NAME"
        );
    };
    let mut found = candidates
        .iter()
        .filter(|it| it.file.content.kind == kind)
        .filter_map(|candidate| {
            let index = candidate
                .file
                .content
                .devices
                .iter()
                .position(|device| device.name == wanted)?;
            Some((candidate, index))
        });
    let Some((best, index)) = found.next() else {
        return Ok(None);
    };
    if let Some((rival, _)) = found.next()
        && rival.file.path.parent() == best.file.path.parent()
        && rival.flaw.is_some() == best.flaw.is_some()
    {
        let (first, second) = (best.file.path.display(), rival.file.path.display());
        bail_with_code!(
            FailedPrecondition,
            "the CDI device {name} is in both {first} and {second}"
        );
    }
    Ok(Some((&best.file, index)))
}
