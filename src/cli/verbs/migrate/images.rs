//! Copies kubelet's images from a running containerd. Its own `ctr` exports each, and the daemon
//! imports that, so an image keeps its ID and its digest.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};

use crate::admin::api::{Image, Transfer};
use crate::cli::support::{Client, note};
use crate::support::disk;

/// Where an image's archive lies for a moment. Unlike `/tmp`, this is not in memory.
const ARCHIVE_DIR: &str = "/var/tmp";

/// A running containerd.
pub struct Containerd {
    pub socket: PathBuf,
}

impl Containerd {
    /// Returns the names of kubelet's images, with the tags before the digests.
    pub fn list_images(&self) -> Result<Vec<String>> {
        let listing = self
            .ctr(&["list", "--quiet"])
            .context("list containerd's images")?;
        let mut names: Vec<_> = listing.lines().map(String::from).collect();
        // containerd also names each image by its ID.
        names.retain(|name| !name.starts_with("sha256:"));
        names.sort_by_key(|name| name.contains('@'));
        Ok(names)
    }

    /// Copies the images. One that fails does not stop the others.
    pub async fn copy_images(&self, names: &[String], client: &mut Client) -> Result<()> {
        // Without this flag, ctr may exit before the archive's end has come. ctr 1.6 has no such flag,
        // and needs none.
        let mut export = vec!["export"];
        if self.ctr(&["export", "--help"])?.contains("--local") {
            export.push("--local");
        }

        let mut copied = BTreeSet::new();
        let mut failures = 0;
        for name in names {
            // An image that was copied by its tag has brought its digest.
            if copied.contains(name) {
                continue;
            }
            match self.copy_image(&export, name, client).await {
                Ok(images) => {
                    copied.extend(images.into_iter().flat_map(|image| image.digests));
                    note(&format!("copied {name}"));
                }
                Err(error) => {
                    failures += 1;
                    note(&format!("copy {name}: {error:#}"));
                }
            }
        }
        ensure!(
            failures == 0,
            "{failures} of the names could not be copied, so kubelet will have to pull those"
        );
        Ok(())
    }

    async fn copy_image(
        &self,
        export: &[&str],
        name: &str,
        client: &mut Client,
    ) -> Result<Vec<Image>> {
        let archive = tempfile::Builder::new()
            .prefix("nacelle-migrate.")
            .tempfile_in(ARCHIVE_DIR)
            .with_context(|| format!("create a file in {ARCHIVE_DIR}"))?;
        let path = disk::to_text(archive.path());
        self.ctr(&[export, &["--", &path, name]].concat())?;

        let transfer = Transfer {
            path,
            name: name.into(),
            app_id: String::new(),
        };
        match client.import(transfer).await {
            Ok(imported) => Ok(imported.into_inner().images),
            Err(status) => Err(anyhow!("{}", status.message())),
        }
    }

    /// Runs `ctr images`, and returns its output.
    fn ctr(&self, arguments: &[&str]) -> Result<String> {
        let output = Command::new("ctr")
            .arg("--address")
            .arg(&self.socket)
            .args(["--namespace", "k8s.io", "images"])
            .args(arguments)
            .stdin(Stdio::null())
            .output()
            .context("run ctr, which comes with containerd")?;
        let messages = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "{}",
            messages.lines().last().unwrap_or("ctr has failed")
        );
        Ok(String::from_utf8_lossy(&output.stdout).into())
    }
}
