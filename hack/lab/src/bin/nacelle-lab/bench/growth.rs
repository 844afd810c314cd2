//! Whether any cost grows faster than the work.

use lab::image::{Compression, Image};
use lab::registry::Registry;
use lab::runtime::{host_local, set_network};
use lab::{Cri, request, sh};
use serde_json::json;

use super::Rows;
use super::memory::{daemon_pid, figure, settled_pss_kib};
use super::work::*;

pub fn scale(cri: &Cri) -> Vec<(String, Rows)> {
    // A bridge takes only 1,023 ports.
    set_network(&[json!({"type": "ptp", "ipam": host_local(&["10.89.0.0/16"])})]);
    let at = |count: usize, network: &str| {
        sh("systemctl restart runtime");
        cri.wait_until_serving();
        let config = |index| request::pod(&format!("pod-{index}"));
        let config = |index| {
            if network == "ptp" {
                config(index)
            } else {
                config(index).on_host_network()
            }
        };
        let before = settled_pss_kib();
        let (start, pods) = timed(|| in_parallel(count, |index| start_pod(cri, config(index))));
        let per_pod = |total: f64| total / count as f64;
        let memory = per_pod(settled_pss_kib() - before);
        let relist = repeat(|_| {
            per_pod(1000.0 * timed(|| assert_eq!(cri.pods().len() + cri.apps().len(), 2 * count)).0)
        });
        in_parallel(count, |index| cri.remove_pod(&pods[index].id));
        [
            row(&format!("{network}: start, per pod (ms)"), [per_pod(start)]),
            row(&format!("{network}: PSS per pod (KiB)"), [memory]),
            row(&format!("{network}: relist, per pod (µs)"), relist),
        ]
    };
    let mut columns: Vec<_> = [110, 1100]
        .map(|count| {
            (
                format!("{count} pods"),
                [at(count, "host network"), at(count, "ptp")].concat(),
            )
        })
        .into();
    columns.reverse();
    columns
}

pub fn creep(cri: &Cri, registry: &Registry) -> Vec<(String, Rows)> {
    let pod = start_pod(cri, request::pod("busy"));
    let (first, supervisor) = (cri.apps().remove(0).id, cri.supervisor_pid(&pod));
    let after = |execs: usize, restarts: usize| {
        (0..execs)
            .for_each(|_| assert_eq!(cri.try_exec(&first, &["true"], 10).unwrap().exit_code, 0));
        (0..restarts)
            .for_each(|_| assert_eq!(cri.output_of(&pod, app("short", &["echo", "done"])), "done"));
        std::thread::sleep(std::time::Duration::from_secs(3));
        let sizes = |(whose, pid): (&str, String)| {
            [("RSS", "VmRSS:"), ("anonymous memory", "RssAnon:")].map(|(what, key)| {
                row(
                    &format!("the {whose}'s {what} (KiB)"),
                    [figure(&pid, "status", key).unwrap()],
                )
            })
        };
        [
            ("supervisor", supervisor.to_string()),
            ("daemon", daemon_pid()),
        ]
        .map(sizes)
        .concat()
    };
    let (mut little, mut much) = (after(100, 100), after(9900, 900));

    for (rows, mib) in [(&mut little, 30), (&mut much, 3072)] {
        // Files of 1 MiB, an eighth of each random, so that the download is large too.
        let tar = format!(
            "mkdir /var/files; cd /var/files; head -c $(({mib} * 128))K /dev/urandom | split --bytes 128K -a 4
             truncate --size 1M *; tar -cf /var/layer.tar *; rm -r /var/files; cd /"
        );
        let id = sh(&format!(
            "{tar}; openssl sha256 -r /var/layer.tar | cut -c 1-64; gzip --fast --force /var/layer.tar"
        ));
        let image = Image::empty().blob(
            format!("sha256:{id}"),
            Compression::Gzip,
            std::fs::read("/var/layer.tar.gz").unwrap(),
        );
        registry.push("lab/huge:latest", &image);
        sh("systemctl restart runtime");
        cri.wait_until_serving();
        cri.remove_image(&cri.pull("lab/huge"));
        rows.push(row(
            "the daemon's peak RSS in a pull (KiB)",
            [figure(daemon_pid(), "status", "VmHWM:").unwrap()],
        ));
    }
    vec![
        ("10,000 execs, 1,000 restarts, 3 GiB".into(), much),
        ("100 of each, 30 MiB".into(), little),
    ]
}
