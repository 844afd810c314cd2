//! Which capabilities an app needs of its supervisor.

use oci_spec::runtime::LinuxIntelRdt;

use super::*;
use crate::request::Propagation;

fn needs(case: &Case) -> Vec<String> {
    case.build().unwrap().start.needs
}

#[test]
fn kubelets_apps_need_nothing() {
    let mut case = Case::new();
    case.add_volume("/data");
    assert!(needs(&case).is_empty());

    case.pod.privileged = true;
    case.app.security.privileged = true;
    case.add_volume("/shared").propagation = Propagation::Bidirectional;
    assert!(needs(&case).is_empty());

    let mut case = Case::new();
    case.use_user_namespace();
    assert!(needs(&case).is_empty());
}

#[test]
fn only_a_writable_host_volume_needs_to_be_remounted() {
    let mut case = Case::new();
    case.builder.policy.quirks = vec![Quirk::RemountReadOnlyVolumes];
    case.image = Image::sample(&json!({"Cmd": ["serve"], "Volumes": {"/db": {}}}));
    case.add_volume("/settings").read_only = true;
    assert!(needs(&case).is_empty());

    case.add_volume("/data");
    assert_eq!(needs(&case), ["remount-volumes"]);
}

#[test]
fn intel_rdt_is_needed_whichever_adjuster_adds_it() {
    let case = Case::new();
    let request = case.request();
    let (mut spec, extras) = base::build(&case.builder, &request).unwrap();
    let linux = spec.linux_mut().as_mut().unwrap();
    linux.set_intel_rdt(Some(LinuxIntelRdt::default()));

    let start = derive::start_message(&case.builder, &request, &spec, extras).unwrap();
    assert_eq!(start.needs, ["intel-rdt"]);
}
