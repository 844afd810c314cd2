//! Requests for a streaming URL.

use anyhow::{Context, Result};
use protocol::{bail_with_code, error_with_code};

use super::api;
use crate::pod::Pods;
use crate::stream::{Purpose, Wanted};

/// WebSocket numbers its channels with one byte, and a port takes two channels.
const MAX_PORTS: usize = 127;

pub fn exec(pods: &Pods, request: api::ExecRequest) -> Result<Purpose> {
    let api::ExecRequest {
        container_id,
        cmd,
        tty: terminal,
        stdin,
        stdout,
        stderr,
    } = request;
    let (app, wanted) = (
        pods.app(&container_id)?,
        check(Wanted {
            stdin,
            stdout,
            stderr,
            terminal,
        })?,
    );
    app.expect_running()
        .with_context(|| format!("exec in {app}"))?;
    Ok(Purpose::Exec(app, cmd, wanted))
}

pub fn attach(pods: &Pods, request: api::AttachRequest) -> Result<Purpose> {
    let api::AttachRequest {
        container_id,
        tty: terminal,
        stdin,
        stdout,
        stderr,
    } = request;
    let (app, wanted) = (
        pods.app(&container_id)?,
        check(Wanted {
            stdin,
            stdout,
            stderr,
            terminal,
        })?,
    );
    app.expect_running()
        .with_context(|| format!("attach to {app}"))?;
    Ok(Purpose::Attach(app, wanted))
}

pub fn forward(pods: &Pods, request: api::PortForwardRequest) -> Result<Purpose> {
    let pod = pods.pod(&request.pod_sandbox_id)?;
    pod.expect_ready()
        .with_context(|| format!("forward a port to {pod}"))?;
    if request.port.len() > MAX_PORTS {
        bail_with_code!(
            InvalidArgument,
            "a request may list at most {MAX_PORTS} ports"
        );
    }
    let port = |port: i32| {
        port.try_into()
            .map_err(|_| error_with_code!(InvalidArgument, "{port} is not a port"))
    };
    Ok(Purpose::Forward(
        pod,
        request.port.into_iter().map(port).collect::<Result<_>>()?,
    ))
}

fn check(wanted: Wanted) -> Result<Wanted> {
    match wanted {
        Wanted {
            terminal: true,
            stderr: true,
            ..
        } => {
            bail_with_code!(InvalidArgument, "a terminal has no separate stderr")
        }
        Wanted {
            stdin: false,
            stdout: false,
            stderr: false,
            ..
        } => {
            bail_with_code!(
                InvalidArgument,
                "one of stdin, stdout and stderr must be asked for"
            )
        }
        _ => Ok(wanted),
    }
}
