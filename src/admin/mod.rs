//! The admin API, which the command line uses. It checks each request, translates it, and maps
//! errors to codes.

mod app_request;
mod attempts;
mod history;
mod images;
mod inspection;
mod named_volumes;
mod requests;
mod rotation;
mod service;
mod session;
pub mod view;
mod volumes;

/// The messages, client and server that are generated from `proto/admin.proto`.
#[allow(clippy::all, clippy::pedantic, reason = "generated")]
pub mod api {
    tonic::include_proto!("nacelle.admin");
}

use std::sync::Arc;

use tonic::service::Routes;

use crate::services::Services;

/// The name of the admin API's socket in the state directory.
pub const SOCKET: &str = "admin.sock";

/// Returns the admin service, ready for a gRPC server.
pub fn routes(services: Arc<Services>) -> Routes {
    inspection::remove_old_debuggers(&services);
    rotation::start(services.clone());
    let service = service::Service {
        history: history::History::start(&services),
        services,
    };
    Routes::new(api::admin_server::AdminServer::new(service))
}
