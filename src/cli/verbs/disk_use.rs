//! `nacelle df` shows who fills the disk.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use super::image;
use crate::admin::api::{Id, Image, ImageName, Pod, PodDisk};
use crate::cli::support::table::Table;
use crate::cli::support::{self, Cli, Client, names, note, units};
use crate::support::{blocking, disk, tree};

const PODS_AT_ONCE: usize = 4;
const UID_LABEL: &str = "io.kubernetes.pod.uid";

#[derive(Default, Serialize)]
struct Report {
    total: u64,
    kinds: Kinds,
    /// These and the others are sorted, with the largest first.
    pods: Vec<PodUse>,
    volumes: Vec<VolumeUse>,
    images: Vec<Image>,
}

#[derive(Default, Serialize)]
struct Kinds {
    images: u64,
    named_volumes: u64,
    #[serde(flatten)]
    pods: PodDisk,
    /// The rest of the store, such as flavours' kernels and layers that are being unpacked.
    other: u64,
}

#[derive(Default, Serialize)]
struct PodUse {
    pod: String,
    total: u64,
    #[serde(flatten)]
    kinds: PodDisk,
}

#[derive(Serialize)]
struct VolumeUse {
    name: String,
    total: u64,
}

/// Measures the pods and the store. A pod that cannot be measured is reported, and left out.
pub async fn run(cli: &Cli) -> Result<()> {
    let mut client = cli.connect().await?;
    let pods = support::list_pods(&mut client, false).await?;
    let images = client.list_images(ImageName::default()).await?.into_inner();

    let progress = ProgressBar::new(pods.len() as u64).with_style(ProgressStyle::with_template(
        "measuring: {pos} of {len} pods, {elapsed}",
    )?);
    progress.enable_steady_tick(std::time::Duration::from_millis(500));
    let mut report = Report {
        pods: measure_pods(&client, &pods, &progress).await,
        images: images.images,
        ..Report::default()
    };
    let root = cli.config()?.root;
    (report.volumes, report.kinds.other) = blocking(move || measure_store(&root)).await?;
    progress.finish_and_clear();

    let kinds = &mut report.kinds;
    kinds.images = images.total_size;
    kinds.named_volumes = report.volumes.iter().map(|volume| volume.total).sum();
    for pod in &report.pods {
        add(&mut kinds.pods, &pod.kinds);
    }
    report.total = kinds.images + kinds.named_volumes + total(&kinds.pods) + kinds.other;

    report.pods.sort_by_key(|pod| Reverse(pod.total));
    report.volumes.sort_by_key(|volume| Reverse(volume.total));
    report.images.sort_by_key(|image| Reverse(image.own_size));
    cli.show(&report, || render(&report))
}

/// Returns one entry for each pod as Kubernetes sees it. When kubelet has started a pod anew, the
/// old and the new share their logs and emptyDirs.
async fn measure_pods(client: &Client, pods: &[Pod], progress: &ProgressBar) -> Vec<PodUse> {
    let measure = async |pod: &Pod| client.clone().measure_pod(Id { id: pod.id.clone() }).await;
    let mut measured = stream::iter(pods)
        .map(async |pod| (pod, measure(pod).await))
        .buffer_unordered(PODS_AT_ONCE);

    let mut by_uid = BTreeMap::<_, PodUse>::new();
    while let Some((pod, outcome)) = measured.next().await {
        progress.inc(1);
        let mut found = match outcome {
            Ok(found) => found.into_inner(),
            Err(status) if status.code() == tonic::Code::NotFound => continue,
            Err(status) => {
                progress.suspend(|| note(&format!("left out: {}", status.message())));
                continue;
            }
        };
        let uid = pod.labels.get(UID_LABEL).unwrap_or(&pod.id);
        let entry = by_uid.entry(uid).or_default();
        found.logs = found.logs.saturating_sub(entry.kinds.logs);
        found.empty_dirs = found.empty_dirs.saturating_sub(entry.kinds.empty_dirs);
        add(&mut entry.kinds, &found);
        entry.pod = names::of_pod(pod);
        entry.total = total(&entry.kinds);
    }
    by_uid.into_values().collect()
}

/// Returns the named volumes, and the size of the rest that the daemon has not measured.
fn measure_store(root: &Path) -> Result<(Vec<VolumeUse>, u64)> {
    let mut volumes = Vec::new();
    let mut other = own_size(root);
    for path in disk::list(root)? {
        match disk::name(&path) {
            "pods" | "layers" => other += own_size(&path),
            "volumes" => {
                other += own_size(&path);
                for volume in disk::list(&path)? {
                    volumes.push(VolumeUse {
                        name: disk::name(&volume).into(),
                        total: size(&volume),
                    });
                }
            }
            _ => other += size(&path),
        }
    }
    Ok((volumes, other))
}

fn size(path: &Path) -> u64 {
    if path.is_symlink() || !path.is_dir() {
        return own_size(path);
    }
    match tree::measure(path) {
        Ok(usage) => usage.bytes,
        Err(error) => {
            note(&format!("left out: {error:#}"));
            0
        }
    }
}

fn own_size(path: &Path) -> u64 {
    path.symlink_metadata()
        .map_or(0, |metadata| metadata.blocks() * 512)
}

fn add(sum: &mut PodDisk, more: &PodDisk) {
    sum.writable_layers += more.writable_layers;
    sum.image_volumes += more.image_volumes;
    sum.empty_dirs += more.empty_dirs;
    sum.logs += more.logs;
    sum.deleted_files += more.deleted_files;
    sum.records += more.records;
}

fn total(pod: &PodDisk) -> u64 {
    pod.writable_layers
        + pod.image_volumes
        + pod.empty_dirs
        + pod.logs
        + pod.deleted_files
        + pod.records
}

fn render(report: &Report) -> String {
    let mut tables = vec![render_kinds(report), render_pods(&report.pods)];
    if !report.volumes.is_empty() {
        let mut table = Table::titled("VOLUME,SIZE");
        for volume in &report.volumes {
            table.row([&volume.name, &units::bytes(volume.total)]);
        }
        tables.push(table.render());
    }

    let mut table = Table::titled("IMAGE,SIZE,REMOVAL FREES,APPS");
    for image in &report.images {
        table.row([
            image::name_of(image),
            &units::bytes(image.size),
            &units::bytes(image.own_size),
            &image.apps.to_string(),
        ]);
    }
    tables.push(table.render());
    tables.join("\n")
}

fn render_kinds(report: &Report) -> String {
    let Report { total, kinds, .. } = report;
    let mut table = Table::titled("KIND,SIZE");
    for (kind, bytes) in [
        ("images", kinds.images),
        ("writable layers", kinds.pods.writable_layers),
        ("images' volumes", kinds.pods.image_volumes),
        ("named volumes", kinds.named_volumes),
        ("emptyDirs", kinds.pods.empty_dirs),
        ("logs", kinds.pods.logs),
        ("deleted but open", kinds.pods.deleted_files),
        ("other", kinds.pods.records + kinds.other),
        ("total", *total),
    ] {
        table.row([kind, &units::bytes(bytes)]);
    }
    table.render()
}

fn render_pods(pods: &[PodUse]) -> String {
    let mut table = Table::titled("POD,TOTAL,WRITABLE,IMAGE VOLUMES,EMPTYDIRS,LOGS,DELETED");
    for PodUse { pod, total, kinds } in pods {
        let sizes = [
            *total,
            kinds.writable_layers,
            kinds.image_volumes,
            kinds.empty_dirs,
            kinds.logs,
            kinds.deleted_files,
        ];
        table.row(std::iter::once(pod.clone()).chain(sizes.map(units::bytes)));
    }
    table.render()
}
