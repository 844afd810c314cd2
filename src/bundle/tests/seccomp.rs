//! `linux.seccomp` in the spec, and the program that is sent to the stage1.

use oci_spec::runtime::LinuxSeccomp;

use super::*;

fn use_profile(case: &mut Case, profile: &Value) {
    let path = case.scratch.path().join("seccomp.profile");
    std::fs::write(&path, profile.to_string()).unwrap();
    case.app.security.seccomp = Profile::Local(disk::to_text(&path));
}

/// Returns the start message of an app whose `linux.seccomp` an adjuster has set to `profile`.
fn start_with_adjusted(case: &Case, profile: Value) -> protocol::App {
    let request = case.request();
    let (mut spec, extras) = base::build(&case.builder, &request).unwrap();
    let profile: Option<LinuxSeccomp> = serde_json::from_value(profile).unwrap();
    spec.linux_mut().as_mut().unwrap().set_seccomp(profile);
    derive::start_message(&case.builder, &request, &spec, extras).unwrap()
}

/// Checks that the spec's profile, compiled afresh, is the program that the app gets.
fn assert_spec_describes_the_program(case: &Case) {
    let start = case.build().unwrap().start;
    assert!(!start.seccomp.is_empty());

    let mut unconfined = Case::new();
    unconfined.app.security.seccomp = Profile::Unconfined;
    let afresh = start_with_adjusted(&unconfined, case.spec()["linux"]["seccomp"].clone());
    assert!(afresh.seccomp == start.seccomp);
    assert_eq!(afresh.seccomp_flags, start.seccomp_flags);
}

#[test]
fn the_default_profile_is_in_the_spec() {
    let case = Case::new();
    let profile = &case.spec()["linux"]["seccomp"];
    assert_eq!(profile["defaultAction"], "SCMP_ACT_ERRNO");
    assert_spec_describes_the_program(&case);
}

#[test]
fn a_local_profile_is_in_the_spec_without_what_has_no_effect() {
    let mut case = Case::new();
    let masked = json!({"index": 1, "value": 6, "valueTwo": 2, "op": "SCMP_CMP_MASKED_EQ"});
    let profile = json!({
        "defaultAction": "SCMP_ACT_LOG",
        "defaultErrnoRet": 5,
        "architectures": ["SCMP_ARCH_NATIVE"],
        "flags": ["SECCOMP_FILTER_FLAG_LOG"],
        "syscalls": [
            {"name": "acct", "action": "SCMP_ACT_ERRNO", "comment": "in Docker's form"},
            {"names": ["kill"], "action": "SCMP_ACT_TRAP", "errnoRet": 5, "args": [masked]},
            {"names": ["bpf"], "action": "SCMP_ACT_ALLOW", "includes": {"caps": ["CAP_BPF"]}},
            {"names": ["read"], "action": "SCMP_ACT_LOG", "args": [{"op": "unknown"}]},
        ],
    });
    use_profile(&mut case, &profile);

    let expected = json!({
        "defaultAction": "SCMP_ACT_LOG",
        "architectures": [],
        "flags": ["SECCOMP_FILTER_FLAG_LOG"],
        "syscalls": [
            {"names": ["acct"], "action": "SCMP_ACT_ERRNO", "errnoRet": 1},
            {"names": ["kill"], "action": "SCMP_ACT_TRAP", "args": [masked]},
        ],
    });
    assert_eq!(case.spec()["linux"]["seccomp"], expected);
    assert_spec_describes_the_program(&case);
}

#[test]
fn an_app_without_a_filter_has_no_profile() {
    let mut unconfined = Case::new();
    unconfined.app.security.seccomp = Profile::Unconfined;
    let mut privileged = Case::new();
    privileged.pod.privileged = true;
    privileged.app.security.privileged = true;
    let mut empty = Case::new();
    use_profile(&mut empty, &json!({}));

    for case in [unconfined, privileged, empty] {
        assert_eq!(case.spec()["linux"]["seccomp"], Value::Null);
        assert!(case.build().unwrap().start.seccomp.is_empty());
    }
}

#[test]
fn the_program_follows_an_adjusters_change() {
    let case = Case::new();
    assert!(start_with_adjusted(&case, Value::Null).seccomp.is_empty());

    let profile = json!({
        "defaultAction": "SCMP_ACT_ALLOW",
        "syscalls": [{"names": ["acct"], "action": "SCMP_ACT_ERRNO"}],
    });
    let mut local = Case::new();
    use_profile(&mut local, &profile);
    let expected = local.build().unwrap().start.seccomp;
    assert!(start_with_adjusted(&case, profile).seccomp == expected);
}
