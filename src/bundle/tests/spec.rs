//! What the spec and the start message say about an app.

use protocol::source::Kind;

use super::*;
use crate::request::ImageName;

/// Returns each namespace of the spec as `type`, or as `type=path` if the app joins it.
fn namespaces(case: &Case) -> Vec<String> {
    let mut shown = Vec::new();
    for namespace in case.spec()["linux"]["namespaces"].as_array().unwrap() {
        let kind = namespace["type"].as_str().unwrap();
        match namespace["path"].as_str() {
            Some(path) => shown.push(format!("{kind}={path}")),
            None => shown.push(kind.into()),
        }
    }
    shown
}

fn share_pids(case: &mut Case) {
    case.pod.namespaces.pid = Scope::Pod;
    case.app.security.pid = Scope::Pod;
}

#[test]
fn an_ordinary_app_has_the_recorded_spec() {
    let mut case = Case::new();
    case.add_volume("/data");
    case.app.resources.memory = 64 << 20;
    case.app.resources.cpu_shares = 102;
    case.app.resources.oom_score_adj = 998;
    let security = &mut case.app.security;
    security.user = Some("33".into());
    security.group = Some(34);
    security.groups = vec![2000];
    security.drop_capabilities = vec!["ALL".into()];
    security.add_capabilities = vec!["NET_BIND_SERVICE".into()];
    security.no_new_privileges = true;
    security.masked_paths = vec!["/proc/kcore".into()];
    security.readonly_paths = vec!["/proc/sys".into()];
    // The default profile differs from one architecture to the next.
    security.seccomp = Profile::Unconfined;

    let spec = case.spec();
    let recorded: Value = serde_json::from_str(include_str!("ordinary.json")).unwrap();
    assert!(spec == recorded, "the spec is now {spec:#}");
}

#[test]
fn joined_namespaces_have_the_paths_that_the_supervisor_reported() {
    let mut case = Case::new();
    share_pids(&mut case);
    case.use_user_namespace();
    assert_eq!(
        namespaces(&case),
        [
            "mount",
            "pid=/proc/11/ns/pid",
            "network=/var/run/netns/nacelle-pod-id",
            "uts=/proc/10/ns/uts",
            "ipc=/proc/10/ns/ipc",
            "cgroup",
            "user=/proc/10/fd/8",
        ]
    );
}

#[test]
fn a_supervisor_that_reports_nothing_is_in_the_uts_and_ipc_namespaces() {
    let mut case = Case::new();
    share_pids(&mut case);
    case.use_user_namespace();
    case.shared_paths = SharedPaths::default();
    assert_eq!(
        namespaces(&case),
        [
            "mount",
            "pid=/pod/ns/pid",
            "network=/var/run/netns/nacelle-pod-id",
            "uts=/proc/10/ns/uts",
            "ipc=/proc/10/ns/ipc",
            "cgroup",
            "user=/pod/ns/user",
        ]
    );
    assert_eq!(mount_at(&case.spec(), "/dev/shm")["source"], "/pod/shm");
}

#[test]
fn a_guests_namespaces_lead_to_no_process_of_the_host() {
    let mut case = Case::new();
    case.flavour.features = [Feature::OwnNamespaces].into();
    case.shared_paths = SharedPaths::default();
    case.app.security.pid = Scope::Target("other".into());
    case.target_pid = Some(12);
    assert_eq!(
        namespaces(&case),
        [
            "mount",
            "pid=/pod/ns/target-pid",
            "network=/var/run/netns/nacelle-pod-id",
            "uts=/pod/ns/uts",
            "ipc=/pod/ns/ipc",
            "cgroup",
        ]
    );
}

#[test]
fn an_app_in_the_hosts_namespaces_lists_none_and_has_no_hostname() {
    let mut case = Case::new();
    case.pod.namespaces.network = Scope::Node;
    case.pod.namespaces.ipc = Scope::Node;
    case.pod.namespaces.pid = Scope::Node;
    case.app.security.pid = Scope::Node;

    assert_eq!(namespaces(&case), ["mount", "cgroup"]);
    assert_eq!(case.spec()["hostname"], Value::Null);
    assert_eq!(mount_at(&case.spec(), "/dev/shm")["source"], "/dev/shm");
    assert!(case.build().unwrap().start.sources.is_empty());
}

#[test]
fn the_start_message_describes_each_provided_source_by_its_path() {
    let mut case = Case::new();
    case.image = Image::sample(&json!({"Cmd": ["serve"], "Volumes": {"/db": {}}}));
    let models = Arc::new(Image::sample(&json!({})));
    case.volume_images.insert("models".into(), models);
    case.add_volume("/data");
    let volume = case.add_volume("/models");
    volume.host_path.clear();
    volume.read_only = true;
    volume.image = Some(ImageName {
        reference: "models".into(),
        ..ImageName::default()
    });

    let spec = case.spec();
    let sources = case.build().unwrap().start.sources;
    let described = |destination| {
        let path = mount_at(&spec, destination)["source"].as_str().unwrap();
        (path, sources[path].kind.clone().unwrap())
    };
    assert!(matches!(
        described("/models"),
        ("/pod/apps/app-id/image-0", Kind::Image(_))
    ));
    assert!(matches!(
        described("/dev/shm"),
        ("/proc/10/fd/9", Kind::PodShm(_))
    ));
    assert_eq!(
        described("/db"),
        (
            "/pod/apps/app-id/volume-2",
            Kind::SeededDirectory("volume-2".into())
        )
    );
    assert_eq!(sources.len(), 3);
}

#[test]
fn masked_and_read_only_paths_become_absolute() {
    let mut case = Case::new();
    case.app.security.masked_paths = vec!["proc/keys".into(), String::new()];
    case.app.security.readonly_paths = vec!["etc".into()];

    let linux = &case.spec()["linux"];
    assert_eq!(linux["maskedPaths"], json!(["/proc/keys"]));
    assert_eq!(linux["readonlyPaths"], json!(["/etc"]));
}

#[test]
fn a_rootless_daemon_binds_the_devices_and_keeps_the_hosts_restrictions() {
    let mut case = Case::new();
    case.builder.is_rootless = true;
    case.add_volume("/data");

    let spec = case.spec();
    assert_eq!(mount_at(&spec, "/dev/null")["source"], "/dev/null");
    assert_eq!(
        mount_at(&spec, "/data")["options"],
        json!(["rbind", "rw", "rprivate"])
    );
}
