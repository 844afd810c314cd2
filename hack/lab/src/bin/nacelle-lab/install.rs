//! Installing each of the packages as the docs say, and changing from one to another under a running pod.

use std::path::Path;

use lab::image::Image;
use lab::runtime::prepare_node;
use lab::{leftovers, sh};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Way {
    Deb,
    Cargo,
    Tarball,
}

impl Way {
    fn install(self, packages: &Path) {
        let (packages, unit) = (
            packages.display(),
            lab::shell::repository().join("dist/nacelle.service"),
        );
        let start = "systemctl daemon-reload; systemctl enable nacelle; systemctl restart nacelle";
        sh(&match self {
            Self::Deb => {
                format!("dpkg --install '{packages}'/*.deb 2>&1 | grep -v 'files list file'")
            }
            Self::Tarball => format!("tar -C /usr/local -xf '{packages}'/*.tar.gz; {start}"),
            Self::Cargo => format!(
                "install '{packages}'/cargo/bin/* /usr/local/bin
                 install -D -m 644 -t /usr/local/lib/systemd/system '{}'; {start}",
                unit.display()
            ),
        });
    }

    fn remove(self) {
        sh(if self == Self::Deb {
            "dpkg --remove nacelle"
        } else {
            "rm /usr/local/{bin/nacelle{,-stage1},lib/systemd/system/nacelle.service}"
        });
    }
}

pub fn run(packages: &Path, first: Way) {
    prepare_node().push("library/busybox:latest", &Image::busybox());
    assert_eq!(
        sh("findmnt --noheadings --output FSTYPE /usr"),
        "overlay",
        "this needs hack/node's --own-usr"
    );
    std::env::set_current_dir("/").unwrap();
    sh(&format!(
        "mkdir -p /var/lib/dpkg/{{info,updates}}; cp '{}/dpkg-status' /var/lib/dpkg/status",
        packages.display()
    ));
    sh("rm -f /usr/sbin/policy-rc.d");

    first.install(packages);
    assert_eq!(sh("nacelle run --rm busybox -- echo hello"), "hello");
    sh("nacelle run -d --name steady busybox -- sleep 1000000");
    let pids = || sh("nacelle status steady -o json | jq -c '[.supervisor_pid, .apps[0].pid]'");
    let before = pids();

    // cargo's supervisor is dynamic, and the others' is static.
    let other = if first == Way::Cargo {
        Way::Deb
    } else {
        Way::Cargo
    };
    for (step, (from, to)) in [(first, other), (other, first)].into_iter().enumerate() {
        let daemon = || sh("systemctl show --value --property MainPID nacelle");
        let old_daemon = daemon();
        from.remove();
        to.install(packages);
        assert_ne!(daemon(), old_daemon);
        assert_eq!(pids(), before);
        sh(&format!(
            "nacelle app add --name added-{step} steady busybox -- sleep 1000000"
        ));
        for app in ["busybox".into(), format!("added-{step}")] {
            assert_eq!(
                sh(&format!("nacelle enter steady/{app} hostname")),
                "steady"
            );
        }
        if step == 0 {
            assert!(sh("nacelle doctor").contains("of an older build: cli/steady"));
        }
        println!(
            "from {from:?} to {to:?}: the PIDs are still {before}, and exec and adding an app work"
        );
    }
    sh("nacelle rm steady");
    leftovers::assert_none();
}
