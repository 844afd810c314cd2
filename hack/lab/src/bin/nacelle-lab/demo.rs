//! A web server and its client, in one pod.

use std::path::Path;
use std::process::Command;

use lab::image::Image;
use lab::request::{BUSYBOX, app, pod};
use lab::runtime::{Runtime, SOCKET, prepare_node};
use lab::{leftovers, sh};

const SERVER: &str = "echo \"hello from $(hostname)\" >/var/www/index.html; echo 'serving on port 80'; exec httpd -f -h /var/www";
const CLIENT: &str = "until page=$(wget -qO- http://127.0.0.1 2>/dev/null); do sleep 0.1; done; echo \"fetched: $page\"; exec sleep 1000000";

pub fn run(nacelle: &Path, keep: bool) {
    let registry = prepare_node();
    registry.push("library/busybox:latest", &Image::busybox());
    let cri = Runtime::Nacelle.start(nacelle);
    println!("==> pulling {BUSYBOX} from a registry on {}", registry.host);
    cri.pull(BUSYBOX);

    let pod = cri.run_pod(pod("demo"));
    let apps = [("server", SERVER), ("client", CLIENT)]
        .map(|(name, script)| (name, cri.add(&pod, app(name, script))));
    println!("==> the pod runs, at {}", cri.address(&pod));
    for (name, id) in &apps {
        cri.wait_for_output(id, "\n");
        print!("{name} | {}", cri.log(id).stdout);
    }
    println!(
        "==> systemctl status\n{}",
        sh(&format!("systemctl status --lines 0 {}", pod.unit()))
    );

    if keep {
        println!(
            "==> a shell in the node; try `nacelle list`. CRI is at {SOCKET}, and leaving throws it all away"
        );
        let path = format!(
            "{}:{}",
            nacelle.parent().unwrap().display(),
            std::env::var("PATH").unwrap()
        );
        Command::new("bash")
            .args(["--norc", "-i"])
            .env("PS1", "node# ")
            .env("PATH", path)
            .status()
            .unwrap();
    } else {
        cri.remove_pod(&pod.id);
        leftovers::assert_none();
        println!("==> the pod is removed, and has left nothing behind");
    }
}
