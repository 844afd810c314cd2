//! Which changes to a spec an adjuster may make.

use super::*;

/// Validates an ordinary spec in which `field`, such as `process.cwd` or `mounts.0.source`, has
/// been set to `value`.
fn check_with(field: &str, value: Value) -> Result<()> {
    let case = Case::new();
    let mut spec = case.spec();
    let mut place = &mut spec;
    for key in field.split('.') {
        place = match key.parse::<usize>() {
            Ok(index) => &mut place[index],
            Err(_) => &mut place[key],
        };
    }
    *place = value;
    validate::check(&serde_json::from_value(spec).unwrap(), &case.request())
}

#[test]
fn a_field_that_the_stage1_would_ignore_is_named() {
    for (field, value) in [
        ("domainname", json!("example")),
        ("linux.personality", json!({"domain": "LINUX32"})),
        ("linux.timeOffsets", json!({"boottime": {"secs": 1}})),
        ("linux.resources.blockIO", json!({"weight": 10})),
        ("linux.resources.cpu.burst", json!(1000)),
        ("linux.resources.memory.swappiness", json!(0)),
        ("linux.intelRdt.l3CacheSchema", json!("L3:0=f")),
        ("linux.rootfsPropagation", json!("rslave")),
        ("linux.seccomp.listenerPath", json!("/run/agent.sock")),
        ("process.user.umask", json!(0)),
    ] {
        assert_refused(check_with(field, value), Code::Unimplemented, field);
    }

    let mappings = json!([{"containerID": 0, "hostID": 1, "size": 1}]);
    assert_refused(
        check_with("mounts.3.uidMappings", mappings),
        Code::Unimplemented,
        "mounts.uidMappings",
    );
}

#[test]
fn a_field_that_is_honoured_or_empty_passes() {
    for (field, value) in [
        ("linux.sysctl", json!({})),
        ("annotations", json!({"any.key": "value"})),
        ("linux.netDevices", json!({"eth0.7": {"name": "net1"}})),
        ("linux.resources.unified", json!({"pids.max": "10"})),
        ("linux.intelRdt", json!({"closID": "gold"})),
        ("linux.rootfsPropagation", json!("rshared")),
        ("hooks.poststop", json!([{"path": "/hook", "timeout": 1}])),
    ] {
        check_with(field, value).unwrap();
    }
}

#[test]
fn what_the_pod_decides_cannot_be_changed() {
    let mappings = json!([{"containerID": 0, "hostID": 1, "size": 1}]);
    for (field, value) in [
        ("hostname", json!("other")),
        ("root.path", json!("/other")),
        ("linux.cgroupsPath", json!("/other")),
        ("linux.namespaces", json!([{"type": "mount"}])),
        ("linux.uidMappings", mappings.clone()),
        ("linux.gidMappings", mappings),
    ] {
        assert_refused(check_with(field, value), Code::Unimplemented, field);
    }
}

#[test]
fn a_relative_path_is_named() {
    let bind = json!([{"destination": "/a", "type": "bind", "source": "a"}]);
    for (field, value) in [
        ("process.cwd", json!("a")),
        ("mounts", bind),
        ("linux.maskedPaths", json!(["a"])),
        ("linux.devices", json!([{"path": "a", "type": "p"}])),
    ] {
        assert_refused(check_with(field, value), Code::InvalidArgument, field);
    }
}

#[test]
fn the_id_that_would_leave_an_app_as_root_is_refused() {
    for field in ["process.user.uid", "process.user.gid"] {
        let checked = check_with(field, json!(u32::MAX));
        assert_refused(checked, Code::InvalidArgument, "out of range");
    }
}
