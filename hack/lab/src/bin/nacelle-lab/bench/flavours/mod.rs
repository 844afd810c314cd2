//! Measures what a user namespace and a virtual machine cost. Each figure is compared with a
//! baseline, such as an ordinary pod or a bare boot.

mod bare_boot;
mod costs;

use lab::api::{IdMapping, NamespaceMode, PodSandboxConfig, UserNamespace};
use lab::client::Pod;
use lab::image::{Image, Layer};
use lab::registry::Registry;
use lab::{Cri, flavour, request};

use self::bare_boot::{SHIPPED, TUNED};
use super::large_image::with_six_layers;
use super::work::{REPEATS, idle, pod_start, row, timed};
use super::{Column, Rows};

/// How many times each kind of boot is timed.
const BOOTS: usize = 21;

/// Two columns with the same rows.
#[derive(Default)]
struct Table {
    measured: Rows,
    baseline: Rows,
}

impl Table {
    fn add(&mut self, name: &str, measured: &[f64], baseline: &[f64]) {
        self.measured.push(row(name, measured));
        self.baseline.push(row(name, baseline));
    }
}

/// Returns a column of measurements, and a column of their baselines.
pub fn measure(cri: &Cri, registry: &Registry) -> Vec<Column> {
    registry.push("lab/large:latest", &with_six_layers(Image::busybox()));
    let iperf = Layer::default().with_libraries(&["/usr/bin/iperf3"]);
    registry.push("lab/iperf:latest", &Image::busybox().layer(iperf));
    cri.pull("lab/large");
    cri.pull("lab/iperf");
    flavour::build(&lab::node::nacelle(), "kvm", "--accel tcg");
    flavour::build(&lab::node::nacelle(), "kaslr", "--accel tcg --kaslr");

    let mut table = Table::default();
    compare_user_namespaces(cri, &mut table);
    compare_boots(cri, &mut table);
    compare_costs(cri, &mut table);
    vec![
        ("measured".into(), table.measured),
        ("beside".into(), table.baseline),
    ]
}

fn compare_user_namespaces(cri: &Cri, table: &mut Table) {
    for (image, size) in [("busybox", "2 MiB"), ("lab/large", "333 MiB")] {
        let time_start = |index, has_user_namespace| {
            pod_start(cri, index, |config| {
                start_with_image(cri, config, image, has_user_namespace)
            })
        };
        let mut with_namespace = Vec::new();
        let mut ordinary = Vec::new();
        // The two kinds take turns, so that a slow period of the machine affects both.
        for index in 0..REPEATS {
            with_namespace.push(time_start(index, true));
            ordinary.push(time_start(index, false));
        }
        let name = format!("user-namespace pod, {size} image, beside an ordinary pod (ms)");
        table.add(&name, &with_namespace, &ordinary);
    }
}

fn compare_boots(cri: &Cri, table: &mut Table) {
    bare_boot::prepare();
    let mut direct = Vec::new();
    let mut kaslr = Vec::new();
    let mut shipped = Vec::new();
    let mut tuned = Vec::new();
    for number in 0..BOOTS {
        direct.push(time_pod(cri, "kvm", number));
        kaslr.push(time_pod(cri, "kaslr", number));
        shipped.push(SHIPPED.time());
        tuned.push(TUNED.time());
    }
    table.add(
        "kvm pod with one app, beside a bare boot (ms)",
        &direct,
        &shipped,
    );
    table.add(
        "the same, beside a bare boot that takes the pod's shortcuts (ms)",
        &direct,
        &tuned,
    );
    table.add("with --kaslr, beside a bare boot (ms)", &kaslr, &shipped);
}

fn compare_costs(cri: &Cri, table: &mut Table) {
    let direct = costs::measure(cri, "kvm");
    let kaslr = costs::measure(cri, "kaslr");
    let ns = costs::measure(cri, "ns");
    for (index, name) in costs::NAMES.into_iter().enumerate() {
        table.add(
            &format!("{name}, kvm beside ns"),
            &direct[index],
            &ns[index],
        );
        table.add(&format!("{name}, with --kaslr"), &kaslr[index], &ns[index]);
    }
}

/// Times the start of a pod of this flavour, and then removes the pod.
fn time_pod(cri: &Cri, handler: &str, number: usize) -> f64 {
    let (time, pod) = timed(|| start(cri, handler, number));
    cri.remove_pod(&pod.id);
    time
}

/// Starts a pod of this flavour, with one idle app.
fn start(cri: &Cri, handler: &str, number: usize) -> Pod {
    let config = request::pod(&format!("{handler}-{number}"));
    let pod = cri.try_run_pod_as(handler, config).unwrap();
    cri.add(&pod, idle("app"));
    pod
}

/// Starts a pod with one idle app of this image.
fn start_with_image(
    cri: &Cri,
    mut config: PodSandboxConfig,
    image: &str,
    has_user_namespace: bool,
) -> Pod {
    if has_user_namespace {
        let range = vec![IdMapping {
            container_id: 0,
            host_id: 1 << 20,
            length: 65536,
        }];
        config.namespaces().userns_options = Some(UserNamespace {
            mode: NamespaceMode::Pod.into(),
            uids: range.clone(),
            gids: range,
        });
    }
    let mut app = idle("app").of_image(image);
    *app.namespaces() = config.namespaces().clone();
    let pod = cri.run_pod(config);
    cri.add(&pod, app);
    pod
}
