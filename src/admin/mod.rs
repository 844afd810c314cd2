//! The admin API: check, translate, and map errors to codes.

mod images;
mod requests;
mod service;
mod session;
pub mod view;

#[allow(clippy::all, clippy::pedantic, reason = "generated")]
pub mod api {
    tonic::include_proto!("nacelle.admin");
}

use std::sync::Arc;

use tonic::service::Routes;

use crate::pod::Pods;

/// In the state directory.
pub const SOCKET: &str = "admin.sock";

pub fn routes(pods: Arc<Pods>) -> Routes {
    Routes::new(api::admin_server::AdminServer::new(service::Service {
        pods,
    }))
}
