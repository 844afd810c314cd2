//! Puts the parts of an app's OCI runtime spec together.

use std::collections::HashMap;

use anyhow::Result;
use oci_spec::runtime::{
    Linux, LinuxBuilder, LinuxDevice, LinuxResources, Mount, Process, ProcessBuilder, RootBuilder,
    Spec, SpecBuilder, UserBuilder,
};
use protocol::bundle::ROOTFS;

use super::capabilities::GrantedCapabilities;
use super::{
    Builder, Identity, Request, devices, environment, mounts, namespaces, resources, ulimits,
};

impl Builder {
    /// Returns the spec as it is before CDI devices and user namespaces change it, and the SELinux
    /// label for the app's files.
    pub(super) fn base_spec(
        &self,
        request: &Request<'_>,
        identity: &Identity,
        capabilities: &GrantedCapabilities,
        env: Vec<String>,
        mounts: Vec<Mount>,
    ) -> Result<(Spec, Option<String>)> {
        let app = request.app;
        let security = &app.security;
        let on_host = request.uses_host_kernel();

        let (devices, device_rules) = devices::build(app, on_host, &self.policy)?;
        let mut resources = self.limits(&app.resources)?;
        resources.set_devices(Some(device_rules));
        let mut process = self.process_section(request, identity, capabilities, env)?;
        let mut linux = linux_section(request, resources, devices)?;

        let contexts = self
            .selinux
            .contexts_for(security, request.pod_selinux_level)?;
        let (process_label, files_label) = match contexts {
            Some(contexts) if on_host => (Some(contexts.process), Some(contexts.files)),
            _ => (None, None),
        };
        process.set_selinux_label(process_label);
        linux.set_mount_label(files_label.clone());

        let apparmor_profile = if on_host {
            self.apparmor.profile_for(security)?
        } else {
            None
        };
        process.set_apparmor_profile(apparmor_profile);

        let root = RootBuilder::default()
            .path(request.bundle.join(ROOTFS))
            .readonly(security.readonly_root)
            .build()?;
        let spec = SpecBuilder::default()
            .annotations(annotations(request))
            .root(root)
            .hostname(request.pod.effective_hostname())
            .process(process)
            .mounts(mounts)
            .linux(linux)
            .build()?;
        Ok((spec, files_label))
    }

    fn process_section(
        &self,
        request: &Request<'_>,
        identity: &Identity,
        capabilities: &GrantedCapabilities,
        env: Vec<String>,
    ) -> Result<Process> {
        let Request { app, image, .. } = request;
        let user = UserBuilder::default()
            .uid(identity.uid)
            .gid(identity.gid)
            .additional_gids(identity.groups.clone());
        let process = ProcessBuilder::default()
            .args(environment::command(app, &image.run)?)
            .env(env)
            .cwd(environment::working_directory(app, &image.run))
            .terminal(app.terminal)
            .user(user.build()?)
            .capabilities(capabilities.to_oci()?)
            .no_new_privileges(app.security.no_new_privileges)
            .oom_score_adj(resources::oom_score(&app.resources)?)
            .rlimits(ulimits::for_app(&self.policy.ulimits)?)
            .build()?;
        Ok(process)
    }
}

fn linux_section(
    request: &Request<'_>,
    resources: LinuxResources,
    devices: Vec<LinuxDevice>,
) -> Result<Linux> {
    let security = &request.app.security;
    let (masked_paths, readonly_paths) = if security.privileged {
        (Vec::new(), Vec::new())
    } else {
        (
            security.masked_paths.clone(),
            security.readonly_paths.clone(),
        )
    };

    let mut linux = LinuxBuilder::default()
        .namespaces(namespaces::build(request)?)
        .cgroups_path(format!("{}/{}", request.pod_cgroup, request.id))
        .resources(resources)
        .devices(devices)
        .masked_paths(masked_paths)
        .readonly_paths(readonly_paths)
        .build()?;
    linux.set_rootfs_propagation(mounts::root_propagation(request.app));
    Ok(linux)
}

/// Returns the annotations by which hooks identify an app, under containerd's keys. Neither a pod
/// nor an image can add to them.
fn annotations(request: &Request<'_>) -> HashMap<String, String> {
    let Request { app, pod, .. } = request;
    let annotations = [
        ("container-type", "container"),
        ("container-name", &app.name.name),
        ("image-name", &app.image.as_written),
        ("sandbox-id", request.pod_id),
        ("sandbox-name", &pod.name.name),
        ("sandbox-namespace", &pod.name.namespace),
        ("sandbox-uid", &pod.name.uid),
    ];
    annotations
        .map(|(key, value)| (format!("io.kubernetes.cri.{key}"), value.to_owned()))
        .into()
}
