//! The requests, clocks and scales that all parts share.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use lab::api::{ContainerConfig, PodSandboxConfig};
use lab::client::Pod;
use lab::image::{Compression, Image};
use lab::{Cri, request, sh};

const REPEATS: usize = 30;
const AT_ONCE: usize = 16;

pub fn row(name: &str, samples: impl Into<Vec<f64>>) -> (String, Vec<f64>) {
    (name.into(), samples.into())
}

/// The default seccomp profile, masked paths, no new privileges and a memory limit.
pub fn app(name: &str, command: &[&str]) -> ContainerConfig {
    request::app(name, "").limited_to_mib(64).with(|app| {
        app.command = command.iter().map(|word| (*word).into()).collect();
        app.security().no_new_privs = true;
    })
}

pub fn idle(name: &str) -> ContainerConfig {
    app(name, &["sleep", "1000000"])
}

/// In a cgroup parent, as all of kubelet's are.
pub fn start_pod(cri: &Cri, config: PodSandboxConfig) -> Pod {
    let pod = cri.run_pod(config.with(|pod| pod.linux().cgroup_parent = "/bench.slice".into()));
    cri.add(&pod, idle("app"));
    pod
}

/// In milliseconds.
pub fn timed<T>(work: impl FnOnce() -> T) -> (f64, T) {
    let start = Instant::now();
    let result = work();
    (start.elapsed().as_secs_f64() * 1000.0, result)
}

pub fn repeat(sample: impl FnMut(usize) -> f64) -> Vec<f64> {
    (0..REPEATS).map(sample).collect()
}

/// Each pod is removed before the next is started.
pub fn pod_starts(cri: &Cri, start: impl Fn(PodSandboxConfig) -> Pod) -> Vec<f64> {
    repeat(|index| {
        let (time, pod) = timed(|| start(request::pod(&format!("pod-{index}"))));
        cri.remove_pod(&pod.id);
        time
    })
}

pub fn in_parallel<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let (next, results) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
    let worker = || {
        for index in std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|index| *index < count)
        {
            let result = work(index);
            results.lock().unwrap().push(result);
        }
    };
    std::thread::scope(|scope| (0..AT_ONCE).for_each(|_| drop(scope.spawn(worker))));
    results.into_inner().unwrap()
}

/// A figure from one of a process's files in `/proc`.
pub fn figure(pid: impl std::fmt::Display, file: &str, key: &str) -> Option<f64> {
    let text = std::fs::read_to_string(format!("/proc/{pid}/{file}")).ok()?;
    text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok())
}

pub fn daemon_pid() -> String {
    sh("systemctl show --value --property MainPID runtime")
}

/// Of every process in the node but the apps and this one: the runtime's, systemd's, the journal's and the bus's.
pub fn settled_pss_kib() -> f64 {
    std::thread::sleep(Duration::from_secs(3));
    let pss = |pid: u32| {
        std::fs::read_to_string(format!("/proc/{pid}/comm"))
            .ok()
            .filter(|name| name != "sleep\n" && pid != std::process::id())?;
        figure(pid, "smaps_rollup", "Pss:")
    };
    std::fs::read_dir("/proc").unwrap().filter_map(|entry| pss(entry.ok()?.file_name().to_str()?.parse().ok()?)).sum()
}

/// Busybox, and 333 MiB of this machine's programs, libraries and data in six gzip layers. They are made once.
pub fn large_image() -> Image {
    let dir = std::env::var("NACELLE_CACHE").unwrap() + "/large-image";
    sh(&format!(
        r#"[ ! -d '{dir}' ] || exit 0; mkdir -p '{dir}.new'; cd '{dir}.new'
           find /usr/bin /usr/include /usr/lib /usr/share -type f -size -8M -printf '%s %p\n' | sort -k 2 >all
           # Six runs of neighbours, evenly spread, each file after its directories.
           awk 'NR == FNR {{ sixth += $1 / 6; next }}
                {{ layer = int(before / sixth); before += $1 }}
                taken[layer] < 333 * 1048576 / 6 {{
                  taken[layer] += $1; sub(/^[0-9]+ \//, ""); count = split($0, parts, "/"); path = ""
                  for (i = 1; i <= count; i++) {{ path = path (i > 1 ? "/" : "") parts[i]; if (!seen[layer, path]++) print path >(layer ".list") }}
                }}' all all
           for layer in 0 1 2 3 4 5; do
             tar -C / -cf $layer --no-recursion --verbatim-files-from --files-from $PWD/$layer.list; sha256sum <$layer | cut -c 1-64 >$layer.id; gzip $layer
           done; mv '{dir}.new' '{dir}'"#
    ));
    (0..6).fold(Image::busybox(), |image, layer| {
        let (id, blob) = (sh(&format!("cat '{dir}/{layer}.id'")), std::fs::read(format!("{dir}/{layer}.gz")).unwrap());
        image.blob(format!("sha256:{id}"), Compression::Gzip, blob)
    })
}
