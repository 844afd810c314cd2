//! Translates security contexts. Where they say nothing, a container gets what it would in a
//! cluster whose kubelet has `seccompDefault`.

use anyhow::Result;

use super::Container;
use super::field::Field;
use crate::admin::api::{NewApp, NewPod, SeLinux};
use crate::bundle::capabilities;

/// What a runtime's default set has beyond the command line's.
const MORE_CAPABILITIES: [&str; 7] = [
    "AUDIT_WRITE",
    "FSETID",
    "MKNOD",
    "NET_RAW",
    "SETFCAP",
    "SETPCAP",
    "SYS_CHROOT",
];
/// Where kubelet looks for the profiles that `localhostProfile` names.
const SECCOMP_DIR: &str = "/var/lib/kubelet/seccomp";

/// Applies the part of a pod's security context that is not for its containers.
pub fn apply_to_pod(context: &Field<'_>, pod: &mut NewPod) -> Result<()> {
    for sysctl in context.get("sysctls")?.items()? {
        pod.sysctls.insert(
            sysctl.get("name")?.required_text()?,
            sysctl.get("value")?.text()?,
        );
    }
    pod.selinux = selinux(&context.get("seLinuxOptions")?)?;
    context
        .get("fsGroupChangePolicy")?
        .choice(&["OnRootMismatch"])?;
    // These count as read even if every container has its own.
    profile(&context.get("seccompProfile")?)?;
    profile(&context.get("appArmorProfile")?)?;
    Ok(())
}

/// Applies a container's security context, and its pod's where the container's says nothing.
pub fn apply(of_pod: &Field<'_>, own: &Field<'_>, container: &mut Container) -> Result<()> {
    let either = |key| anyhow::Ok(own.get(key)?.or(of_pod.get(key)?));
    container.group = either("runAsGroup")?.number()?;
    container.must_not_be_root = either("runAsNonRoot")?.is_true()?;

    let app = &mut container.request;
    if let Some(uid) = either("runAsUser")?.number()? {
        app.user = uid.to_string();
    }
    for group in of_pod.get("supplementalGroups")?.items()? {
        app.groups.extend(group.number()?);
    }
    app.groups.extend(of_pod.get("fsGroup")?.number()?);
    app.strict_groups = of_pod
        .get("supplementalGroupsPolicy")?
        .choice(&["Merge", "Strict"])?
        == "Strict";
    app.selinux = selinux(&either("seLinuxOptions")?)?;

    app.privileged = own.get("privileged")?.is_true()?;
    app.read_only = own.get("readOnlyRootFilesystem")?.is_true()?;
    let escalation = own.get("allowPrivilegeEscalation")?;
    app.allow_new_privileges = escalation.boolean()?.unwrap_or(true);
    if app.privileged && !app.allow_new_privileges {
        return Err(escalation.error("cannot be false for a privileged container"));
    }
    own.get("procMount")?.choice(&["Default"])?;
    set_capabilities(&own.get("capabilities")?, app)?;

    match profile(&either("seccompProfile")?)? {
        ("Unconfined", _) => app.no_seccomp = true,
        ("Localhost", name) => app.seccomp_profile = format!("{SECCOMP_DIR}/{name}"),
        _ => {}
    }
    app.apparmor_profile = match profile(&either("appArmorProfile")?)? {
        ("Unconfined", _) => "unconfined".into(),
        ("RuntimeDefault", _) => "runtime/default".into(),
        ("Localhost", name) => format!("localhost/{name}"),
        _ => String::new(),
    };
    Ok(())
}

fn set_capabilities(field: &Field<'_>, app: &mut NewApp) -> Result<()> {
    app.add_capabilities = capability_names(&field.get("add")?)?;
    app.drop_capabilities = capability_names(&field.get("drop")?)?;
    if !app
        .drop_capabilities
        .iter()
        .any(|name| name.eq_ignore_ascii_case("ALL"))
    {
        app.add_capabilities
            .extend(MORE_CAPABILITIES.map(String::from));
    }
    Ok(())
}

fn capability_names(field: &Field<'_>) -> Result<Vec<String>> {
    let names = field.texts()?;
    match names.iter().find(|name| !capabilities::is_name(name)) {
        Some(name) => Err(field.error(format!("has {name:?}, which is no capability"))),
        None => Ok(names),
    }
}

/// Returns a profile's type, and the name of a local one.
fn profile(field: &Field<'_>) -> Result<(&'static str, String)> {
    let kind = field
        .get("type")?
        .choice(&["RuntimeDefault", "Unconfined", "Localhost"])?;
    if kind == "Localhost" {
        return Ok((kind, field.get("localhostProfile")?.required_text()?));
    }
    Ok((kind, String::new()))
}

fn selinux(field: &Field<'_>) -> Result<Option<SeLinux>> {
    if !field.is_set() {
        return Ok(None);
    }
    Ok(Some(SeLinux {
        user: field.get("user")?.text()?,
        role: field.get("role")?.text()?,
        kind: field.get("type")?.text()?,
        level: field.get("level")?.text()?,
    }))
}
