//! Tests upgrades from the last release to this checkout's build, and rollbacks, while pods run.
//!
//! `hack/tools released` builds that release from the repository's history.

use std::fs;
use std::path::PathBuf;

use lab::api::{ContainerConfig, ContainerState, ListImagesRequest};
use lab::client::Pod;
use lab::image::{Image, Layer};
use lab::node::{assert_refused, nacelle};
use lab::request::{BUSYBOX, app, idle, pod, volume};
use lab::shell::{tool, write};
use lab::{Code, Init, Node, call, cli, eventually, flavour, in_node, sh};
use serde_json::{Value, json};

use self::Build::{Current, Released};

/// The directory in which a test creates a file to tell an app to go on.
const CUES: &str = "/var/cues";

/// One of the two versions of nacelle.
#[derive(Clone, Copy, Debug)]
enum Build {
    Released,
    Current,
}

impl Build {
    /// Returns the path of this build's `nacelle`, which runs the `nacelle-stage1` beside it.
    fn program(self) -> PathBuf {
        match self {
            Released => tool("released").join("nacelle"),
            Current => nacelle(),
        }
    }

    /// Runs this build's command line, which must succeed, and returns its output.
    #[track_caller]
    fn cli(self, arguments: &str) -> String {
        cli::stdout_of(&format!("'{}' {arguments}", self.program().display()))
    }

    /// Builds the flavour `kvm` with this build's command line.
    fn build_kvm_flavour(self) {
        flavour::build_bootable(&self.program(), "kvm", "");
    }
}

/// A package manager does nothing with a package whose version is installed already.
#[test]
fn this_build_has_a_higher_version_than_the_last_release() {
    let [released, current] = [Released, Current].map(|build| {
        let line = build.cli("--version");
        line.split(' ').nth(1).unwrap().to_owned()
    });
    sh(&format!("dpkg --compare-versions {current} gt {released}"));
}

/// Makes the node one on which only `build` has ever run, and pulls busybox with it.
fn begin_with(node: &mut Node, build: Build) {
    node.kill_daemon();
    // On a test host, the mount table also has the host's own, which the node's /run covers.
    sh(
        "find /run/nacelle -type d -exec mountpoint --quiet {} ';' -prune -exec umount {} +
         rm -r /var/lib/nacelle /run/nacelle",
    );
    start_daemon(node, build, &[]);
    node.pull(BUSYBOX);
}

fn start_daemon(node: &mut Node, build: Build, flags: &[&str]) {
    eprintln!("starting the daemon of the build {build:?}");
    node.program = build.program();
    node.start_daemon(flags);
}

fn change_to(node: &mut Node, build: Build, flags: &[&str]) {
    node.kill_daemon();
    start_daemon(node, build, flags);
}

/// Returns an app that sees [`CUES`] as `/cues`.
fn app_with_cues(name: &str, script: &str) -> ContainerConfig {
    app(name, script).mounting(volume(CUES, "/cues"))
}

/// Returns what `seq` prints.
fn numbers(last: usize) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}

/// Describes the pod, the images and all apps but `except`, in the terms that both builds report.
fn describe(node: &Node, pod: &Pod, except: &str) -> Value {
    let mut apps = json!({});
    for listed in node.apps() {
        if listed.id == except {
            continue;
        }
        let status = node.status(&listed.id);
        apps[&listed.id] = json!({
            "name": status.metadata.unwrap().name,
            "state": status.state,
            "pid": node.try_pid(&listed.id).unwrap(),
            "times": [status.created_at, status.started_at, status.finished_at],
            "exit_code": status.exit_code,
            "reason": status.reason,
            "image": status.image_id,
            "log": status.log_path,
        });
    }

    let mut images = json!({});
    let listed = call!(node.images.list_images(ListImagesRequest::default())).unwrap();
    for image in listed.images {
        images[&image.id] = json!([image.repo_tags, image.repo_digests]);
    }

    json!({
        "is_ready": node.is_ready(pod),
        "address": node.address(pod),
        "supervisor": node.supervisor_pid(pod),
        "apps": apps,
        "images": images,
    })
}

/// Returns whether the supervisor has written this exit code to the app's status file.
fn has_recorded_exit(pod: &Pod, id: &str, exit_code: i32) -> bool {
    let path = format!("/var/lib/nacelle/pods/{}/apps/{id}/status", pod.id);
    let text = fs::read_to_string(path).unwrap();
    text.lines()
        .filter_map(|line| line.parse::<Value>().ok())
        .any(|status| status["exit_code"] == exit_code)
}

/// What one daemon leaves for the next: an image, and the IDs of an app in each state.
struct Handover {
    /// The name of the image, which has the file `/round`.
    image: String,
    exited: String,
    created: String,
    /// An app that exits with 5 at SIGTERM.
    running: String,
    /// An app that exits with 7 once the cue `quit` exists.
    quitter: String,
}

impl Handover {
    /// Pulls the image and adds the apps. `round` makes their names unique.
    fn prepare(node: &Node, pod: &Pod, round: usize) -> Self {
        let image = format!("lab/round:{round}");
        let layer = Layer::default().file("round", round.to_string());
        node.publish(&image, &Image::busybox().layer(layer));

        let name = |role: &str| format!("{role}-{round}");
        let exited = node.add(pod, app(&name("exited"), "echo early; exit 3"));
        assert_eq!(node.wait_for_exit(&exited).exit_code, 3);

        let config = app_with_cues(&name("created"), "cat /round; ls /cues").of_image(&image);
        let created = node.try_create(pod, config).unwrap();

        let script = "trap 'exit 5' TERM; echo kept >/written; echo up; sleep 1000000 & wait";
        let running = node.add(pod, app(&name("running"), script));
        node.wait_for_output(&running, "up\n");

        let script = "until [ -e /cues/quit ]; do sleep 0.2; done; seq 20000; printf tail; exit 7";
        let quitter = node.add(pod, app_with_cues(&name("quitter"), script));
        Self {
            image,
            exited,
            created,
            running,
            quitter,
        }
    }

    /// Checks that the present daemon can use, and then remove, what the last one has left.
    fn check(&self, node: &Node, pod: &Pod, round: usize) {
        assert_eq!(node.status(&self.quitter).exit_code, 7);
        assert!(node.log(&self.quitter).stdout == numbers(20000) + "tail");
        assert_eq!(node.log(&self.exited).stdout, "early\n");

        node.try_start(&self.created).unwrap();
        assert_eq!(node.wait_for_exit(&self.created).exit_code, 0);
        assert_eq!(node.log(&self.created).stdout, format!("{round}quit\n"));

        assert_eq!(node.exec(&self.running, "cat /written"), "kept");
        node.stop(&self.running, 100);
        assert_eq!(node.status(&self.running).exit_code, 5);

        // The app that has exited stays, so that its status goes through the later changes too.
        for id in [&self.quitter, &self.created, &self.running] {
            node.remove(id);
            assert_refused(node.try_status(id), Code::NotFound, &[]);
        }

        let reader = app("reader", "cat /round").of_image(&self.image);
        assert_eq!(node.output_of(pod, reader), round.to_string());
    }
}

/// Starts a pod under the daemon of `creator`. Then changes to `other`, back, and to `other` again,
/// which removes the pod. The pod's supervisor is `creator`'s throughout.
fn check_changes(node: &mut Node, handler: &str, creator: Build, other: Build) {
    begin_with(node, creator);
    if handler == "kvm" {
        creator.build_kvm_flavour();
    }
    fs::create_dir(CUES).unwrap();
    let web = node.try_run_pod_as(handler, pod("web")).unwrap();
    let script = "until [ -e /cues/enough ]; do echo $((i += 1)); sleep 0.2; done; echo $i >&2";
    let counter = node.add(&web, app_with_cues("counter", script));
    let counter_log = node.status(&counter).log_path;
    let log_size = || fs::metadata(&counter_log).unwrap().len();

    for (round, next) in [other, creator, other].into_iter().enumerate() {
        let handover = Handover::prepare(node, &web, round);
        let before = describe(node, &web, &handover.quitter);

        node.kill_daemon();
        let size_at_death = log_size();
        write(format!("{CUES}/quit"), "");
        eventually("an app exits while no daemon runs", || {
            has_recorded_exit(&web, &handover.quitter, 7)
        });
        eventually("an app logs while no daemon runs", || {
            log_size() > size_at_death
        });
        start_daemon(node, next, &[]);

        assert_eq!(describe(node, &web, &handover.quitter), before);
        assert_eq!(next.cli("image verify; ls /var/lib/nacelle/damaged"), "");
        handover.check(node, &web, round);
        assert_eq!(node.exec(&counter, "hostname"), "web");
        assert_eq!(next.cli("enter web/counter hostname"), "web");

        // The cue is removed from inside the pod, so that a guest does not go on seeing it.
        node.exec(&counter, "rm /cues/quit");
    }

    write(format!("{CUES}/enough"), "");
    assert_eq!(node.wait_for_exit(&counter).exit_code, 0);
    let log = node.log(&counter);
    assert_eq!(log.stdout, numbers(log.stderr.trim().parse().unwrap()));
}

#[test]
fn an_ns_pod_of_the_release_loses_nothing_in_an_upgrade_or_a_rollback() {
    in_node(Init::Systemd, |node| {
        check_changes(node, "ns", Released, Current);
    });
}

#[test]
fn an_ns_pod_of_this_build_loses_nothing_in_a_rollback_or_an_upgrade() {
    in_node(Init::Systemd, |node| {
        check_changes(node, "ns", Current, Released);
    });
}

#[test]
fn a_kvm_pod_of_the_release_loses_nothing_in_an_upgrade_or_a_rollback() {
    in_node(Init::Systemd, |node| {
        flavour::adapt_file_server_to_release();
        check_changes(node, "kvm", Released, Current);
    });
}

#[test]
fn a_kvm_pod_of_this_build_loses_nothing_in_a_rollback_or_an_upgrade() {
    in_node(Init::Systemd, |node| {
        check_changes(node, "kvm", Current, Released);
    });
}

#[test]
fn a_kvm_flavour_that_either_build_has_made_boots_under_the_other() {
    in_node(Init::Systemd, |node| {
        flavour::adapt_file_server_to_release();
        for (builder, runner) in [(Released, Current), (Current, Released)] {
            builder.build_kvm_flavour();
            change_to(node, runner, &[]);
            let web = node.try_run_pod_as("kvm", pod("web")).unwrap();
            assert_eq!(
                node.output_of(&web, app("app", "uname -r")),
                flavour::release()
            );
            node.remove_pod(&web.id);
        }
    });
}

#[test]
fn the_example_flavour_of_the_release_runs_under_this_daemon() {
    in_node(Init::Systemd, |node| {
        // That example looks for programs on systemd's PATH, which lacks /bin on Debian 13.
        let merged = Image::busybox().layer(Layer::default().symlink("usr/bin", "../bin"));
        node.publish("library/busybox:latest", &merged);
        let example = tool("released").join("chroot_flavour");
        write(
            "/etc/nacelle/stage1.d/chroot.toml",
            format!("executable = {example:?}\nfeatures = ['host-kernel', 'host-namespaces']"),
        );
        let web = node
            .try_run_pod_as("chroot", pod("web").on_host_network())
            .unwrap();
        assert_eq!(
            node.output_of(&web, app("app", "head -n 1 /etc/group")),
            "root:x:0:"
        );

        let id = node.add(&web, app("waiter", "echo up; exec sleep 1000"));
        node.wait_for_output(&id, "up\n");
        node.restart_daemon(&[]);
        assert_eq!(node.status(&id).state(), ContainerState::ContainerRunning);
        node.stop(&id, 100);
        assert_eq!(node.status(&id).exit_code, 143);
    });
}

#[test]
fn the_command_line_of_the_release_works_with_this_daemon() {
    in_node(Init::Systemd, |node| {
        let old = |arguments: &str| Released.cli(arguments);
        node.registry.push("lab/other:1", &Image::busybox());
        old("image pull lab/other:1");
        assert!(old("image list").contains("lab/other"));
        assert!(old("image inspect lab/other:1").contains(&Image::busybox().id()[7..]));

        assert_eq!(old("run --rm busybox -- echo hello"), "hello");
        assert_eq!(old("run --rm busybox -- sh -c 'exit 9' || echo $?"), "9");
        assert_eq!(old("run --rm -i busybox -- cat <<<typed"), "typed");

        old("run -d --name web busybox -- sh -c 'echo up; exec sleep 1000000'");
        eventually("the app has logged", || old("logs web") == "up");
        assert_eq!(old("enter web hostname"), "web");
        old("app add --name second web busybox -- sleep 1000000");
        for verb in ["app list", "status web", "inspect web/second"] {
            assert!(old(verb).contains("second"), "{verb}");
        }
        assert!(old("list").contains("web"));
        assert!(old("stage1 list").contains("ns"));
        assert!(old("doctor").contains("it answers; pods: 1"));

        old("app stop --timeout 0 web/second");
        let status: Value = old("status web -o json").parse().unwrap();
        assert_eq!(status["apps"][1]["exit_code"], 137);
        old("app rm web/second");
        old("stop --timeout 0 web");
        old("rm web");
        assert_eq!(old("list -o json"), "[]");

        old("image rm lab/other:1");
        assert_eq!(node.image("lab/other:1"), None);
    });
}

/// Starts a pod with an idle app under the release, and then this build's daemon with `flags`.
/// Returns the pod and the app's ID.
fn upgrade_under_pod(node: &mut Node, flags: &[&str]) -> (Pod, String) {
    begin_with(node, Released);
    let old = node.run_pod(pod("old"));
    let id = node.add(&old, idle("idle"));
    change_to(node, Current, flags);
    (old, id)
}

#[test]
fn a_pod_of_the_release_keeps_its_unit_and_its_layout() {
    in_node(Init::Systemd, |node| {
        let (old, first) = upgrade_under_pod(node, &["--cgroup-layout", "flat"]);
        let unit = format!("nacelle-{}.service", old.id);
        assert!(Current.cli("status lab/old").contains(&unit));

        let second = node.add(&old, idle("second"));
        for id in [first, second] {
            let pid = node.try_pid(&id).unwrap();
            let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
            assert!(cgroups.contains(&format!("/{unit}/{id}\n")), "{cgroups}");
        }
        node.remove_pod(&old.id);
        assert_eq!(
            sh(&format!("systemctl list-units --all --quiet {unit}")),
            ""
        );
    });
}

#[test]
fn an_app_that_an_old_supervisor_cannot_honour_is_refused_by_the_name_of_the_capability() {
    in_node(Init::Systemd, |node| {
        let flags = ["--containerd-quirk", "remount-read-only-volumes"];
        let (old, _) = upgrade_under_pod(node, &flags);
        assert!(Current.cli("doctor").contains("of an older build: lab/old"));

        sh("mkdir /var/data; mount --bind -o ro /var/data /var/data");
        let writer = || app("app", "touch /data/file").mounting(volume("/var/data", "/data"));
        assert_refused(
            node.try_create(&old, writer()),
            Code::FailedPrecondition,
            &["\"remount-volumes\"", "create the pod again"],
        );

        // The old pod still takes an app that needs nothing new.
        assert_eq!(node.output_of(&old, app("app", "echo plain")), "plain");

        // A new pod has the capability, and the daemon knows that after a restart too.
        let new = node.run_pod(pod("new"));
        node.restart_daemon(&flags);
        node.output_of(&new, writer());
        assert!(fs::exists("/var/data/file").unwrap());
    });
}

#[test]
fn a_probe_that_an_old_supervisor_cannot_honour_is_refused_by_the_name_of_the_capability() {
    in_node(Init::Systemd, |node| {
        let (_, in_old_pod) = upgrade_under_pod(node, &["--exec-sync-awaits-output"]);
        assert_refused(
            node.try_exec(&in_old_pod, &["true"], 0),
            Code::FailedPrecondition,
            &["\"await-output\""],
        );

        let in_new_pod = node.add(&node.run_pod(pod("new")), idle("idle"));
        assert_eq!(node.exec(&in_new_pod, "(sleep 1; echo late) &"), "late");
    });
}

#[test]
fn an_app_that_needs_a_capability_of_a_later_release_is_not_started() {
    in_node(Init::Systemd, |node| {
        let web = node.run_host_network_pod();
        let id = node.try_create(&web, idle("app")).unwrap();

        // These bytes add "later" to `App.needs`, which is field 23 of the start message.
        let path = format!("/var/lib/nacelle/pods/{}/apps/{id}/start.pb", web.id);
        let mut message = fs::read(&path).unwrap();
        message.extend(b"\xba\x01\x05later");
        write(path, message);
        node.restart_daemon(&[]);

        assert_refused(
            node.try_start(&id),
            Code::FailedPrecondition,
            &["\"later\"", "only a later release"],
        );
    });
}
