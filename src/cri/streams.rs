//! Checks requests for a streaming URL.

use anyhow::{Context, Result};
use protocol::bail_with_code;

use super::api;
use super::requests::port_number;
use crate::services::Services;
use crate::stream::{StreamRequest, WantedStreams};

/// WebSocket numbers its channels with one byte, and a port takes two channels.
const MAX_PORTS: usize = 127;

/// Checks an exec request, and returns the session that it asks for.
pub fn exec(services: &Services, request: api::ExecRequest) -> Result<StreamRequest> {
    let app = services.index.app(&request.container_id)?;
    let wanted = WantedStreams {
        stdin: request.stdin,
        stdout: request.stdout,
        stderr: request.stderr,
        terminal: request.tty,
    };
    check(wanted)?;
    app.expect_running()
        .with_context(|| format!("exec in {app}"))?;
    Ok(StreamRequest::Exec(app, request.cmd, wanted))
}

/// Checks an attach request, and returns the session that it asks for.
pub fn attach(services: &Services, request: api::AttachRequest) -> Result<StreamRequest> {
    let app = services.index.app(&request.container_id)?;
    let wanted = WantedStreams {
        stdin: request.stdin,
        stdout: request.stdout,
        stderr: request.stderr,
        terminal: request.tty,
    };
    check(wanted)?;
    app.expect_running()
        .with_context(|| format!("attach to {app}"))?;
    Ok(StreamRequest::Attach(app, wanted))
}

/// Checks a port-forward request, and returns the session that it asks for.
pub fn forward(services: &Services, request: api::PortForwardRequest) -> Result<StreamRequest> {
    let pod = services.index.pod(&request.pod_sandbox_id)?;
    pod.expect_ready()
        .with_context(|| format!("forward a port to {pod}"))?;
    if request.port.len() > MAX_PORTS {
        bail_with_code!(
            InvalidArgument,
            "a request may list at most {MAX_PORTS} ports"
        );
    }

    let ports = request.port.into_iter().map(port_number);
    Ok(StreamRequest::Forward(pod, ports.collect::<Result<_>>()?))
}

fn check(wanted: WantedStreams) -> Result<()> {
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
