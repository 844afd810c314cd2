//! Checks requests for a streaming URL.

use anyhow::{Context, Result};
use protocol::bail_with_code;

use super::api;
use super::requests::port_number;
use crate::pod::Pods;
use crate::stream::{Purpose, Wanted};

/// WebSocket numbers its channels with one byte, and a port takes two channels.
const MAX_PORTS: usize = 127;

/// Checks an exec request, and returns the session that it asks for.
pub fn exec(pods: &Pods, request: api::ExecRequest) -> Result<Purpose> {
    let app = pods.app(&request.container_id)?;
    let wanted = Wanted {
        stdin: request.stdin,
        stdout: request.stdout,
        stderr: request.stderr,
        terminal: request.tty,
    };
    check(wanted)?;
    app.expect_running()
        .with_context(|| format!("exec in {app}"))?;
    Ok(Purpose::Exec(app, request.cmd, wanted))
}

/// Checks an attach request, and returns the session that it asks for.
pub fn attach(pods: &Pods, request: api::AttachRequest) -> Result<Purpose> {
    let app = pods.app(&request.container_id)?;
    let wanted = Wanted {
        stdin: request.stdin,
        stdout: request.stdout,
        stderr: request.stderr,
        terminal: request.tty,
    };
    check(wanted)?;
    app.expect_running()
        .with_context(|| format!("attach to {app}"))?;
    Ok(Purpose::Attach(app, wanted))
}

/// Checks a port-forward request, and returns the session that it asks for.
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

    let ports = request.port.into_iter().map(port_number);
    Ok(Purpose::Forward(pod, ports.collect::<Result<_>>()?))
}

fn check(wanted: Wanted) -> Result<()> {
    if wanted.terminal && wanted.stderr {
        bail_with_code!(InvalidArgument, "a terminal has no separate stderr");
    }
    if !wanted.stdin && !wanted.stdout && !wanted.stderr {
        bail_with_code!(
            InvalidArgument,
            "one of stdin, stdout and stderr must be asked for"
        );
    }
    Ok(())
}
