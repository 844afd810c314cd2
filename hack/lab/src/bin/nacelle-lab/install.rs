//! Installs nacelle as the manual says, and changes from one kind of package to another while a pod
//! runs.

use std::path::Path;

use lab::image::Image;
use lab::registry::Registry;
use lab::runtime::{CERTS_DIR, prepare_node};
use lab::shell::{try_sh, write};
use lab::{leftovers, sh};

/// Debian's rpm would keep its database in the home directory, which is not the node's own.
const RPM: &str = "rpm --dbpath /var/lib/rpm";

/// A way to install nacelle.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Method {
    Deb,
    Rpm,
    Cargo,
    Tarball,
    /// The programs and the unit of the last release, which `hack/tools` builds.
    Released,
}

impl Method {
    fn install(self, packages: &Path) {
        let packages = packages.display();
        let unit = lab::shell::repository().join("dist/nacelle.service");
        let start = "systemctl daemon-reload; systemctl enable nacelle; systemctl restart nacelle";
        sh(&match self {
            Self::Deb => {
                format!(
                    "dpkg --install '{packages}'/*_$(dpkg --print-architecture).deb 2>&1 |
                     grep -v 'files list file'"
                )
            }
            // rpm knows nothing of the packages that dpkg has installed.
            Self::Rpm => {
                format!("{RPM} --upgrade --replacepkgs --nodeps '{packages}'/*.$(uname -m).rpm")
            }
            Self::Tarball => format!(
                "tar -C /usr/local -xf '{packages}'/*-$(dpkg --print-architecture).tar.gz; {start}"
            ),
            Self::Cargo => format!(
                "install '{packages}'/cargo/bin/* /usr/local/bin
                 install -D -m 644 -t /usr/local/lib/systemd/system '{}'; {start}",
                unit.display()
            ),
            Self::Released => format!(
                "cd '{}'; install nacelle nacelle-stage1 /usr/local/bin
                 install -D -m 644 -t /usr/local/lib/systemd/system nacelle.service; {start}",
                lab::shell::tool("released").display()
            ),
        });
    }

    fn remove(self) {
        match self {
            Self::Deb => sh("dpkg --remove nacelle"),
            Self::Rpm => sh(&format!("{RPM} --erase nacelle")),
            _ => sh("rm /usr/local/{bin/nacelle{,-stage1},lib/systemd/system/nacelle.service}"),
        };
    }
}

/// Installs nacelle by the method `first`, starts a pod, changes to another method, and changes
/// back. The pod must keep running throughout.
pub fn run(packages: &Path, first: Method) {
    let registry = prepare_for_packages(packages);
    first.install(packages);
    if matches!(first, Method::Rpm | Method::Tarball) {
        pull_beside_a_broken_name_service(&registry);
    }
    assert_eq!(sh("nacelle run --rm busybox -- echo hello"), "hello");
    sh("nacelle run -d --name steady busybox -- sleep 1000000");
    let pids = pids_of_pod();

    // This runs a package's scripts for an upgrade, which differ from those for an installation.
    let old_daemon = daemon_pid();
    first.install(packages);
    assert_ne!(daemon_pid(), old_daemon);
    assert_eq!(pids_of_pod(), pids);

    if matches!(first, Method::Deb | Method::Rpm) {
        first.remove();
        assert_eq!(daemon_pid(), "0");
        first.install(packages);
        assert_eq!(pids_of_pod(), pids);
    }

    // cargo's supervisor is linked dynamically and the packages' statically, so the change always
    // brings a different build.
    let other = if first == Method::Cargo {
        Method::Deb
    } else {
        Method::Cargo
    };
    for (step, (from, to)) in [(first, other), (other, first)].into_iter().enumerate() {
        let old_daemon = daemon_pid();
        from.remove();
        to.install(packages);
        assert_ne!(daemon_pid(), old_daemon);
        assert_eq!(pids_of_pod(), pids);
        add_and_enter_app(&format!("added-{step}"));
        if step == 0 {
            assert!(sh("nacelle doctor").contains("of an older build: cli/steady"));
        }
        println!(
            "from {from:?} to {to:?}: the PIDs are still {pids}, and exec and adding an app work"
        );
    }
    sh("nacelle rm steady");
    leftovers::assert_none();
}

/// Gives the node a registry and a database for dpkg, and lets packages start their services.
fn prepare_for_packages(packages: &Path) -> Registry {
    let registry = prepare_node();
    registry.push("library/busybox:latest", &Image::busybox());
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
    registry
}

/// Pulls from a host name, while the node has a name service module that ends any program that
/// loads it. A static program must load nothing of the host's libc.
fn pull_beside_a_broken_name_service(registry: &Registry) {
    sh(
        "cc -shared -xc -o /usr/lib/libnss_broken.so.2 - <<<'void abort(void);
          __attribute__((constructor)) void load(void) { abort(); }'
        cp /etc/nsswitch.conf /run
        echo 'hosts: broken files' >/etc/nsswitch.conf
        echo '127.0.0.1 registry.test' >>/etc/hosts",
    );
    assert!(try_sh("getent hosts registry.test").is_err());

    let server = registry.host.replace("127.0.0.1", "registry.test");
    write(
        format!("{CERTS_DIR}/named.test/hosts.toml"),
        format!("server = 'http://{server}'"),
    );
    sh("nacelle image pull named.test/library/busybox; cp /run/nsswitch.conf /etc");
    println!("a pull from a host name loads none of the host's name service modules");
}

fn daemon_pid() -> String {
    sh("systemctl show --value --property MainPID nacelle")
}

/// Returns the PIDs of the running pod's supervisor and first app.
fn pids_of_pod() -> String {
    sh("nacelle status steady -o json | jq -c '[.supervisor_pid, .apps[0].pid]'")
}

/// Adds an app to the running pod, and runs a command in it and in the pod's first app.
fn add_and_enter_app(name: &str) {
    sh(&format!(
        "nacelle app add --name {name} steady busybox -- sleep 1000000"
    ));
    for app in ["busybox", name] {
        assert_eq!(
            sh(&format!("nacelle enter steady/{app} hostname")),
            "steady"
        );
    }
}
