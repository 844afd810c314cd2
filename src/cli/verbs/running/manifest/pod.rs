//! Translates what a manifest says about the pod as a whole.

use std::cell::Cell;

use anyhow::Result;
use prost::Message;

use super::field::Field;
use super::objects::Objects;
use super::volumes::Volumes;
use super::{Facts, Translation, container, resources, security};
use crate::admin::api::{Host, NewPod};
use crate::admin::view::DEFAULT_APP;
use crate::cli::verbs::running::keeper::{Plan, PlannedApp, Restart, Role};
use crate::image::Digest;

const DEFAULT_GRACE_SECONDS: u32 = 30;
const APPARMOR_ANNOTATION: &str = "container.apparmor.security.beta.kubernetes.io/";

/// What every part of the translation may refer to.
pub struct Context<'a> {
    pub metadata: Field<'a>,
    pub spec: Field<'a>,
    pub objects: &'a Objects,
    pub facts: &'a Facts,
    /// Whether anything has asked for the pod's address.
    pub uses_address: Cell<bool>,
}

/// Translates a Pod.
pub fn translate<'a>(
    root: &Field<'a>,
    objects: &'a Objects,
    facts: &'a Facts,
) -> Result<Translation> {
    // `kubectl run --dry-run` writes an empty one.
    root.get("status")?;
    let context = Context {
        metadata: root.get("metadata")?,
        spec: root.get("spec")?,
        objects,
        facts,
        uses_address: Cell::new(false),
    };
    let spec = &context.spec;
    check_placement(spec)?;
    let mut pod = new_pod(&context)?;
    let volumes = Volumes::read(&context)?;

    let mut containers = Vec::new();
    let mut apps: Vec<PlannedApp> = Vec::new();
    for (field, role, restart) in containers_in_order(spec)? {
        let container = container::translate(&context, &field, &volumes)?;
        let name = container.request.name.clone();
        if apps.iter().any(|app| app.name == name) {
            return Err(field.get("name")?.error("is that of an earlier container"));
        }
        container::add_ports(&field, &mut pod)?;
        pod.privileged |= container.request.privileged;
        apps.push(PlannedApp {
            name,
            role,
            restart,
        });
        containers.push(container);
    }
    resources::size_pod(spec, &containers, &mut pod)?;

    let grace = spec.get("terminationGracePeriodSeconds")?.number()?;
    let plan = Plan {
        apps,
        remove: false,
        grace_seconds: grace.unwrap_or(DEFAULT_GRACE_SECONDS),
        memory_volumes: volumes.in_memory,
        volume_shapes: volumes.shapes,
        uses_address: context.uses_address.get(),
        pod_digest: Digest::of(
            &NewPod {
                memory_limit: 0,
                millicpus: 0,
                ..pod.clone()
            }
            .encode_to_vec(),
        )
        .to_string(),
    };
    // As for kubectl, the default is the first container that is no init container or sidecar.
    if let Some(first) = plan.apps.iter().find(|app| app.role == Role::Main) {
        let annotation = pod.annotations.entry(DEFAULT_APP.into());
        annotation.or_insert_with(|| first.name.clone());
    }
    Ok(Translation {
        pod,
        volumes: volumes.to_make,
        containers,
        plan,
    })
}

fn containers_in_order<'a>(spec: &Field<'a>) -> Result<Vec<(Field<'a>, Role, Restart)>> {
    let of_pod = restart_policy(spec)?.unwrap_or(Restart::Always);
    let mut all = Vec::new();
    for field in spec.get("initContainers")?.items()? {
        let (role, restart) = match (restart_policy(&field)?, of_pod) {
            (Some(Restart::Always), _) => (Role::Sidecar, Restart::Always),
            (Some(own), _) => (Role::Init, own),
            (None, Restart::Never) => (Role::Init, Restart::Never),
            (None, _) => (Role::Init, Restart::OnFailure(None)),
        };
        all.push((field, role, restart));
    }

    let containers = spec.get("containers")?;
    if containers.items()?.is_empty() {
        return Err(containers.error("is required"));
    }
    for field in containers.items()? {
        let restart = restart_policy(&field)?.unwrap_or(of_pod);
        all.push((field, Role::Main, restart));
    }
    Ok(all)
}

fn restart_policy(parent: &Field<'_>) -> Result<Option<Restart>> {
    Ok(
        match parent
            .get("restartPolicy")?
            .choice(&["Always", "OnFailure", "Never"])?
        {
            "Always" => Some(Restart::Always),
            "OnFailure" => Some(Restart::OnFailure(None)),
            "Never" => Some(Restart::Never),
            _ => None,
        },
    )
}

fn new_pod(context: &Context<'_>) -> Result<NewPod> {
    let Context { metadata, spec, .. } = context;
    let annotations = metadata.get("annotations")?;
    for (key, field) in annotations.entries()? {
        if key.starts_with(APPARMOR_ANNOTATION)
            || key.contains("seccomp.security.alpha.kubernetes.io/")
        {
            return Err(field.error("is not supported; set the profile in a securityContext"));
        }
    }

    let shares_processes = spec.get("shareProcessNamespace")?.is_true()?;
    let processes = match (spec.get("hostPID")?.is_true()?, shares_processes) {
        (true, true) => {
            return Err(spec
                .get("hostPID")?
                .error("conflicts with shareProcessNamespace"));
        }
        (true, false) => "host",
        (false, true) => "pod",
        (false, false) => "app",
    };
    let network = if spec.get("hostNetwork")?.is_true()? {
        "host"
    } else {
        "own"
    };
    let mut pod = NewPod {
        name: metadata.get("name")?.required_text()?,
        labels: metadata.get("labels")?.text_map()?,
        annotations: annotations.text_map()?,
        flavour: spec.get("runtimeClassName")?.text()?,
        hostname: spec.get("hostname")?.text()?,
        network: network.into(),
        processes: processes.into(),
        host_ipc: spec.get("hostIPC")?.is_true()?,
        ..NewPod::default()
    };
    for alias in spec.get("hostAliases")?.items()? {
        pod.hosts.push(Host {
            address: alias.get("ip")?.required_text()?,
            names: alias.get("hostnames")?.texts()?,
        });
    }
    add_dns(spec, &mut pod)?;
    security::apply_to_pod(&spec.get("securityContext")?, &mut pod)?;
    Ok(pod)
}

/// With no cluster's DNS, kubelet too gives a pod the host's for every policy but `None`.
fn add_dns(spec: &Field<'_>, pod: &mut NewPod) -> Result<()> {
    let policies = ["ClusterFirst", "ClusterFirstWithHostNet", "Default", "None"];
    let is_own = spec.get("dnsPolicy")?.choice(&policies)? == "None";
    let config = spec.get("dnsConfig")?;
    let servers = config.get("nameservers")?;
    pod.dns_servers = servers.texts()?;
    if is_own == pod.dns_servers.is_empty() {
        return Err(servers.error("and dnsPolicy None are supported only together"));
    }

    pod.dns_searches = config.get("searches")?.texts()?;
    for option in config.get("options")?.items()? {
        let name = option.get("name")?.required_text()?;
        pod.dns_options
            .push(match option.get("value")?.text()?.as_str() {
                "" => name,
                value => format!("{name}:{value}"),
            });
    }
    Ok(())
}

/// Returns this machine's name.
pub fn node_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

/// Reads the fields about a cluster that hold on this machine. The others are left to be refused.
fn check_placement(spec: &Field<'_>) -> Result<()> {
    spec.get("os")?.get("name")?.choice(&["linux"])?;
    // There are no services to link.
    spec.get("enableServiceLinks")?.boolean()?;
    for (key, holding_value) in [
        ("automountServiceAccountToken", false),
        ("hostUsers", true),
        ("setHostnameAsFQDN", false),
    ] {
        if spec.peek(key)?.boolean()? == Some(holding_value) {
            spec.get(key)?;
        }
    }
    // This machine has no taints.
    for toleration in spec.get("tolerations")?.items()? {
        for key in ["key", "operator", "value", "effect", "tolerationSeconds"] {
            toleration.get(key)?;
        }
    }

    if spec.peek("nodeName")?.text()? == node_name() {
        spec.get("nodeName")?;
    }
    let is_true_here = |(key, value): (String, String)| match key.as_str() {
        "kubernetes.io/os" => value == "linux",
        "kubernetes.io/arch" => value == architecture(),
        "kubernetes.io/hostname" => value == node_name(),
        _ => false,
    };
    if spec
        .peek("nodeSelector")?
        .text_map()?
        .into_iter()
        .all(is_true_here)
    {
        spec.get("nodeSelector")?;
    }
    Ok(())
}

fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}
