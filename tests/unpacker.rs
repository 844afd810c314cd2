//! Tests the process that unpacks a layer: what it cannot reach, and what its end costs.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::Command;

use lab::image::{Image, Layer};
use lab::load::pulls::{NO_STALL_TIMEOUT, Pull, blob_digest, stalled, start_pull};
use lab::node::{assert_refused, has_cgroup_v2};
use lab::request::app;
use lab::shell::{try_sh, until, write};
use lab::{Code, Init, Node, eventually, in_node, sh};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sched::{CloneFlags, unshare};
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, linkat, makedev, mknodat, openat};
use rustix::io::Errno;

/// Starts a pull whose one layer stalls. Returns it with the PID of its unpacker, once that is
/// confined.
fn stall_in_unpacker(node: &Node, mib: usize) -> (Pull, String) {
    let image = Image::empty().layer(Layer::default().file("file", vec![1; mib << 20]));
    node.registry.push("lab/stalled:latest", &image);
    let blob = blob_digest(&image, 0);
    node.registry.filter_responses(move |request, response| {
        if request.path.contains(&blob) {
            return stalled(response);
        }
        response
    });

    let pull = start_pull(node, "lab/stalled");
    let pid = until("an unpacker has its threads", || {
        try_sh(
            "pid=$(pgrep -x nacelle-unpack); grep -qP 'Threads:\\t3' /proc/$pid/status; echo $pid",
        )
    });
    (pull, pid)
}

#[test]
fn an_unpacker_has_only_its_layer_and_its_crash_fails_only_its_pull() {
    in_node(Init::Systemd, |node| {
        node.environment = vec![("HTTPS_PROXY", "http://user:password@proxy.example".into())];
        node.restart_daemon(&NO_STALL_TIMEOUT);
        let (pull, pid) = stall_in_unpacker(node, 1);

        let in_proc = |script: &str| sh(&format!("cd /proc/{pid}; {script}"));
        in_proc("[ $(stat -Lc %i root) = $(stat -c %i /var/lib/nacelle/drafts/*/fs) ]");
        assert_eq!(
            in_proc("readlink fd/* | cut -d : -f 1 | xargs"),
            "pipe socket pipe /"
        );
        assert_eq!(in_proc("wc -c <environ"), "0");
        assert_eq!(
            in_proc("awk '/Max (data|address)/ { print $5 }' limits | xargs"),
            "1073741824 1610612736"
        );
        assert_eq!(
            in_proc(
                "grep -hE '^(CapEff|CapPrm|NoNewPrivs|Seccomp):' task/*/status | sort -u | xargs"
            ),
            "CapEff: 000000008820001b CapPrm: 000000008820001b NoNewPrivs: 1 Seccomp: 2"
        );

        sh(&format!("kill -ILL {pid}"));
        assert_refused(
            pull.join().unwrap(),
            Code::Unknown,
            &["the unpacker has ended", "SIGILL"],
        );
        assert_eq!(sh("ls /var/lib/nacelle/drafts"), "");
        node.publish(
            "lab/other:latest",
            &Image::empty().layer(Layer::default().file("a", "")),
        );
    });
}

#[test]
fn an_unpacker_that_dies_before_systemd_has_moved_it_leaves_no_scope() {
    in_node(Init::Systemd, |node| {
        node.restart_daemon(&NO_STALL_TIMEOUT);
        sh("systemctl kill --signal STOP dbus.service");
        let (pull, pid) = stall_in_unpacker(node, 9);
        // A tracer that never waits keeps the unpacker from being reaped.
        let source = format!(
            "#include <sys/ptrace.h>\n#include <unistd.h>\n\
             int main(void) {{ return ptrace(PTRACE_SEIZE, {pid}, 0, 0) || pause(); }}"
        );
        write("/var/tracer", lab::image::compile(&source));
        let tracer = sh("chmod +x /var/tracer; /var/tracer &>/dev/null & echo $!");
        until("it is traced", || {
            try_sh(&format!("grep -P 'TracerPid:\\t[1-9]' /proc/{pid}/status"))
        });
        sh(&format!("kill -KILL {pid}"));
        until("it is dead", || {
            try_sh(&format!("grep zombie /proc/{pid}/status"))
        });

        sh("systemctl kill --signal CONT dbus.service");
        until("systemd has handled its scope", || {
            try_sh(&format!("journalctl --grep nacelle-unpack-{pid}.scope"))
        });
        sh(&format!("kill -KILL {tracer}"));
        pull.join().unwrap().unwrap_err();
        lab::leftovers::wait_for_none();
    });
}

#[test]
fn an_unpacker_gives_way_to_pods_and_ends_with_the_daemon() {
    in_node(Init::Systemd, |node| {
        node.restart_daemon(&NO_STALL_TIMEOUT);
        let (_, pid) = stall_in_unpacker(node, 9);
        assert_eq!(sh(&format!("ps -L -o nice= {pid} | sort -u")), "10");
        assert_eq!(sh(&format!("ionice -p {pid}")), "best-effort: prio 7");

        let (line, file, weight) = if has_cgroup_v2() {
            ("0::", "nacelle_pulls.slice/cpu.weight", "20")
        } else {
            (
                ":cpu(,cpuacct)?:",
                "cpu/nacelle_pulls.slice/cpu.shares",
                "204",
            )
        };
        until("it is in the slice for pulls", || {
            try_sh(&format!(
                "grep -E '{line}/nacelle_pulls.slice' /proc/{pid}/cgroup"
            ))
        });
        assert_eq!(sh(&format!("cat /sys/fs/cgroup/{file}")), weight);

        node.restart_daemon(&[]);
        eventually("it and its scope are gone", || {
            lab::leftovers::find().is_empty()
        });
        assert!(!Path::new(&format!("/proc/{pid}")).exists());
    });
}

#[track_caller]
fn assert_fails<T, E: Into<io::Error>>(outcome: Result<T, E>, errno: Errno) {
    let error = outcome.err().map(Into::into);
    assert_eq!(
        error.and_then(|error| Errno::from_io_error(&error)),
        Some(errno)
    );
}

/// Tries what code that has taken an unpacker over would try.
fn try_to_get_out(lower: &OwnedFd, daemon: u32) {
    let open = |path: &str, flags| openat(lower, path, flags, Mode::RWXU);
    fs::write("/own", "its own layer is writable").unwrap();
    open("file", OFlags::RDONLY).unwrap();

    // The host's files, by any path.
    for path in [
        "/var/layers/secret",
        "../secret",
        "/../secret",
        "/proc/1/root/etc/passwd",
    ] {
        assert_fails(File::open(path), Errno::NOENT);
        assert_fails(open(path, OFlags::RDONLY), Errno::NOENT);
    }
    assert_fails(open("link", OFlags::RDONLY), Errno::NOENT);
    assert_fails(rustix::process::chroot("/"), Errno::NOSYS);

    // The layers below.
    assert_fails(open("file", OFlags::WRONLY), Errno::ROFS);
    assert_fails(open("new", OFlags::CREATE), Errno::ROFS);
    assert_fails(
        linkat(lower, "file", CWD, "/link", AtFlags::empty()),
        Errno::XDEV,
    );

    // Devices, the network, other processes and the kernel.
    mknodat(
        CWD,
        "/null",
        FileType::CharacterDevice,
        Mode::RWXU,
        makedev(1, 3),
    )
    .unwrap();
    assert_fails(File::open("/null"), Errno::ACCESS);
    assert_fails(std::net::UdpSocket::bind("127.0.0.1:0"), Errno::NOSYS);
    assert_fails(std::os::unix::net::UnixDatagram::unbound(), Errno::NOSYS);
    let daemon = rustix::process::Pid::from_raw(daemon.cast_signed()).unwrap();
    assert_fails(rustix::process::test_kill_process(daemon), Errno::NOSYS);
    assert_fails(
        fcntl(lower, FcntlArg::F_SETFL(OFlag::O_ASYNC)),
        Errno::NOSYS,
    );
    assert_fails(Command::new("/own").status(), Errno::NOSYS);
    assert_fails(unshare(CloneFlags::CLONE_NEWNS), Errno::NOSYS);
    assert_fails(rustix::mount::mount_bind("/", "/"), Errno::NOSYS);

    assert!(Vec::<u8>::new().try_reserve(1 << 30).is_err());
}

#[test]
fn confined_code_reaches_nothing_but_its_layer_and_reads_those_below() {
    in_node(Init::Systemd, |node| {
        write("/var/layers/secret", "");
        write("/var/layers/lower/file", "");
        sh("cd /var/layers; mkdir new; ln -s /var/layers/secret lower/link");
        let lower = nacelle::mount_read_only("/var/layers/lower".as_ref()).unwrap();

        let daemon = node.daemon_pid();
        let confined = std::thread::spawn(move || {
            // This gives the thread a root directory of its own.
            unshare(CloneFlags::CLONE_FS).unwrap();
            nacelle::confine_to("/var/layers/new".as_ref()).unwrap();
            try_to_get_out(&lower, daemon);
        });
        confined.join().unwrap();
        assert_eq!(sh("ls /var/layers/new | xargs"), "null own");
    });
}

#[test]
fn hard_links_to_a_lower_file_share_one_copy_and_leave_the_original_alone() {
    in_node(Init::Systemd, |node| {
        let links = Layer::default()
            .hard_link("replaced", "file")
            .file("replaced", "other")
            .hard_link("one", "file")
            .hard_link("dir/two", "file");
        let image = Image::busybox()
            .layer(Layer::default().owned_by(7).file("file", "lower"))
            .layer(links);
        node.publish("lab/app:latest", &image);

        let script = "for file in file replaced one dir/two; do echo $(cat $file; stat -c :%h:%u $file); done";
        assert_eq!(
            node.output_of(
                &node.run_host_network_pod(),
                app("app", script).of_image("lab/app")
            ),
            "lower:1:7\nother:1:0\nlower:2:7\nlower:2:7"
        );
    });
}

#[test]
fn a_pull_does_not_write_another_programs_dirty_pages() {
    in_node(Init::Systemd, |node| {
        // A filesystem of its own keeps other tests' syncs away.
        node.kill_daemon();
        sh("mkdir /var/disk");
        lab::node::mount_small_disk("/var/disk", 1000);
        node.start_daemon(&["--root", "/var/disk/root"]);
        sh("head -c 200M /dev/zero >/var/disk/dirty");

        node.publish("lab/app:latest", &Image::busybox());
        // ext4 gives a file its blocks only when it writes it.
        assert!(sh("filefrag -v /var/disk/dirty").contains("delalloc"));
    });
}
