//! Translates one container.

use anyhow::Result;

use super::environment::Environment;
use super::field::Field;
use super::pod::Context;
use super::volumes::Volumes;
use super::{Container, resources, security};
use crate::admin::api::{NewApp, NewPod, Port};
use crate::cli::verbs::app_options::Pull;

/// Returns the request for a container's app.
pub fn translate(context: &Context<'_>, field: &Field<'_>, volumes: &Volumes) -> Result<Container> {
    let environment = Environment::of(context, field)?;
    let expanded = |key| -> Result<Vec<String>> {
        let words = field.get(key)?.texts()?;
        Ok(words.iter().map(|word| environment.expand(word)).collect())
    };

    let mut request = NewApp {
        name: field.get("name")?.required_text()?,
        image: field.get("image")?.required_text()?,
        command: expanded("command")?,
        args: expanded("args")?,
        env: environment.entries(),
        working_directory: field.get("workingDir")?.text()?,
        stdin: field.get("stdin")?.is_true()?,
        stdin_once: field.get("stdinOnce")?.is_true()?,
        terminal: field.get("tty")?.is_true()?,
        ..NewApp::default()
    };
    resources::apply(field, &mut request)?;

    let pull = match field
        .get("imagePullPolicy")?
        .choice(&["Always", "IfNotPresent", "Never"])?
    {
        "Always" => Pull::Always,
        "Never" => Pull::Never,
        _ => Pull::Missing,
    };
    let mut container = Container {
        request,
        pull,
        group: None,
        must_not_be_root: false,
    };
    let of_pod = context.spec.get("securityContext")?;
    security::apply(&of_pod, &field.get("securityContext")?, &mut container)?;

    let request = &mut container.request;
    for mount in field.get("volumeMounts")?.items()? {
        let volume = volumes.mount(&mount, &environment, request.privileged)?;
        if request
            .volumes
            .iter()
            .any(|other| other.destination == volume.destination)
        {
            return Err(mount.get("mountPath")?.error("is that of an earlier mount"));
        }
        request.volumes.push(volume);
    }
    Ok(container)
}

/// Adds a container's host ports to its pod. As in a cluster, any other port is only a note.
pub fn add_ports(container: &Field<'_>, pod: &mut NewPod) -> Result<()> {
    for port in container.get("ports")?.items()? {
        port.get("name")?.text()?;
        let protocol = match port.get("protocol")?.choice(&["TCP", "UDP", "SCTP"])? {
            "" => "tcp".into(),
            name => name.to_ascii_lowercase(),
        };
        let field = port.get("containerPort")?;
        let pod_port = field.number()?.ok_or_else(|| field.error("is required"))?;
        let host_address = port.get("hostIP")?.text()?;
        let field = port.get("hostPort")?;
        let host_port = field.number()?.unwrap_or(0);

        if host_port == 0 {
            continue;
        }
        if pod.network != "host" {
            pod.ports.push(Port {
                host_address,
                host_port,
                pod_port,
                protocol,
            });
        } else if host_port != pod_port {
            return Err(field.error("must be the containerPort on the host's network"));
        }
    }
    Ok(())
}
