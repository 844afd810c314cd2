//! What a user namespace and a virtual machine cost, each beside what it could cost at the least.

use std::thread::sleep;
use std::time::Duration;

use lab::api::{IdMapping, NamespaceMode, PodSandboxConfig, PodSandboxStatsRequest, UserNamespace};
use lab::client::Pod;
use lab::image::{Image, Layer, compile};
use lab::registry::Registry;
use lab::shell::{tool, until, write};
use lab::{Cri, call, flavour, request, sh};

use super::Rows;
use super::large_image::large_image;
use super::memory::settled_pss_kib;
use super::work::*;

const BOOTS: usize = 21;
const ROUNDS: usize = 3;
/// The kernel and the command line of a bare boot.
const SHIPPED: (&str, &str) = ("image", "");
const TUNED: (&str, &str) = ("unpacked", "cryptomgr.notests percpu_alloc=page");
const COSTS: [&str; 5] = [
    "PSS of the first idle pod (MiB)",
    "PSS of one more (MiB)",
    "memory charged to its cgroup (MiB)",
    "its CPU (millicores)",
    "TCP between the two (Mbit/s)",
];

pub fn measure(cri: &Cri, registry: &Registry) -> Vec<(String, Rows)> {
    registry.push("lab/large:latest", &large_image());
    registry.push(
        "lab/iperf:latest",
        &Image::busybox().layer(Layer::default().with_libraries(&["/usr/bin/iperf3"])),
    );
    ["lab/large", "lab/iperf"]
        .iter()
        .for_each(|name| drop(cri.pull(name)));
    flavour::build(&lab::node::nacelle(), "kvm", "--accel tcg");
    flavour::build(&lab::node::nacelle(), "kaslr", "--accel tcg --kaslr");
    let (mut ours, mut plain) = (Rows::new(), Rows::new());
    let mut compare = |name: &str, measured: Vec<f64>, base: Vec<f64>| {
        ours.push(row(name, measured));
        plain.push(row(name, base));
    };

    for (image, size) in [("busybox", "2 MiB"), ("lab/large", "333 MiB")] {
        // In turns, so that a slow spell of the machine falls on both.
        let sample = |index, is_mapped| {
            pod_start(cri, index, |config| {
                start_with_users(cri, config, image, is_mapped)
            })
        };
        let (mapped, ordinary) = (0..REPEATS)
            .map(|index| (sample(index, true), sample(index, false)))
            .unzip();
        compare(
            &format!("user-namespace pod, {size} image, beside an ordinary pod (ms)"),
            mapped,
            ordinary,
        );
    }

    let boot = |handler, number| {
        let (time, pod) = timed(|| start(cri, handler, number));
        cri.remove_pod(&pod.id);
        time
    };
    let bare_boot = |(kernel, cmdline)| timed(|| sh(&bare_qemu(kernel, cmdline, "null"))).0;
    prepare_bare_boots();
    let [direct, kaslr, shipped, tuned] = columns((0..BOOTS).map(|it| {
        [
            boot("kvm", it),
            boot("kaslr", it),
            bare_boot(SHIPPED),
            bare_boot(TUNED),
        ]
    }));
    compare(
        "kvm pod with one app, beside a bare boot (ms)",
        direct.clone(),
        shipped.clone(),
    );
    compare(
        "the same, beside a bare boot that takes the pod's shortcuts (ms)",
        direct,
        tuned,
    );
    compare("with --kaslr, beside a bare boot (ms)", kaslr, shipped);

    let [direct, kaslr, namespaces] =
        ["kvm", "kaslr", "ns"].map(|handler| columns((0..ROUNDS).map(|_| costs(cri, handler))));
    for (place, name) in COSTS.into_iter().enumerate() {
        compare(
            &format!("{name}, kvm beside ns"),
            direct[place].clone(),
            namespaces[place].clone(),
        );
        compare(
            &format!("{name}, with --kaslr"),
            kaslr[place].clone(),
            namespaces[place].clone(),
        );
    }
    vec![("measured".into(), ours), ("beside".into(), plain)]
}

fn columns<const N: usize>(samples: impl Iterator<Item = [f64; N]>) -> [Vec<f64>; N] {
    let samples: Vec<_> = samples.collect();
    std::array::from_fn(|place| samples.iter().map(|sample| sample[place]).collect())
}

fn start(cri: &Cri, handler: &str, number: usize) -> Pod {
    let pod = cri
        .try_run_pod_as(handler, request::pod(&format!("{handler}-{number}")))
        .unwrap();
    cri.add(&pod, idle("app"));
    pod
}

/// In the order of [`COSTS`].
fn costs(cri: &Cri, handler: &str) -> [f64; COSTS.len()] {
    let mut before = settled_pss_kib();
    let [(server, first_pss), (client, second_pss)] = [0, 1].map(|number| {
        let pod = start(cri, handler, number);
        // The guest reports its free pages a while after they are freed.
        sleep(Duration::from_secs(15));
        let after = settled_pss_kib();
        (
            pod,
            (after - std::mem::replace(&mut before, after)) / 1024.0,
        )
    });
    let stats = || {
        let request = PodSandboxStatsRequest {
            pod_sandbox_id: client.id.clone(),
        };
        call!(cri.runtime.pod_sandbox_stats(request))
            .unwrap()
            .stats
            .unwrap()
            .linux
            .unwrap()
    };
    let cpu_nanos = || stats().cpu.unwrap().usage_core_nano_seconds.unwrap().value;
    let (millis, nanos) = timed(|| {
        let before = cpu_nanos();
        sleep(Duration::from_secs(6));
        cpu_nanos() - before
    });
    let charged = stats().memory.unwrap().usage_bytes.unwrap().value as f64 / f64::from(1 << 20);
    let costs = [
        first_pss,
        second_pss,
        charged,
        nanos as f64 / millis / 1e3,
        throughput(cri, &client, &server),
    ];
    [server, client]
        .iter()
        .for_each(|pod| cri.remove_pod(&pod.id));
    costs
}

fn start_with_users(cri: &Cri, mut config: PodSandboxConfig, image: &str, is_mapped: bool) -> Pod {
    let range = vec![IdMapping {
        container_id: 0,
        host_id: 1 << 20,
        length: 65536,
    }];
    let users = UserNamespace {
        mode: NamespaceMode::Pod.into(),
        uids: range.clone(),
        gids: range,
    };
    config.namespaces().userns_options = is_mapped.then_some(users);
    let app = idle("app")
        .of_image(image)
        .with(|app| *app.namespaces() = config.namespaces().clone());
    let pod = cri.run_pod(config);
    cri.add(&pod, app);
    pod
}

fn throughput(cri: &Cri, from: &Pod, to: &Pod) -> f64 {
    cri.add(
        to,
        app("server", &["iperf3", "--server"]).of_image("lab/iperf"),
    );
    let client = cri.add(from, idle("client").of_image("lab/iperf"));
    let command = [
        "iperf3",
        "--json",
        "--time",
        "5",
        "--client",
        &cri.address(to),
    ];
    let bits = until("iperf3 has a result", || {
        let result: serde_json::Value =
            serde_json::from_slice(&cri.try_exec(&client, &command, 60).unwrap().stdout).unwrap();
        result["end"]["sum_received"]["bits_per_second"]
            .as_f64()
            .ok_or(result)
    });
    bits / 1e6
}

fn prepare_bare_boots() {
    write(
        "/var/bare/init",
        compile("#include <sys/reboot.h>\nint main(void) { return reboot(RB_AUTOBOOT); }"),
    );
    sh(&format!(
        "cd /var/bare; chmod +x init; echo init | cpio --quiet --create --format newc >initramfs; \
         cp '{}/vmlinuz' image; lz4 -dc /var/lib/nacelle/flavours/kvm/kernel >unpacked",
        tool("kernel").display()
    ));
    // QEMU ends after a panic just as it does after the init.
    for (kernel, cmdline) in [SHIPPED, TUNED] {
        let console = sh(&bare_qemu(kernel, cmdline, "stdio"));
        assert!(console.contains("reboot: Restarting system"), "{console}");
    }
}

/// A pod's machine, processor and accelerator, with no devices, to an init that only exits.
fn bare_qemu(kernel: &str, cmdline: &str, console: &str) -> String {
    format!(
        "qemu-system-x86_64 -machine q35,sata=off,smbus=off,vmport=off -accel tcg,tb-size=16 -cpu max,erms=off,fsrm=off \
         -m 512M -nodefaults -no-reboot -display none -serial {console} -kernel /var/bare/{kernel} -initrd /var/bare/initramfs \
         -append 'console=ttyS0 quiet panic=-1 {cmdline}'"
    )
}
