//! Opens all of the daemon's sockets, in the order that their clients need.

use anyhow::Result;
use tokio::net::UnixListener;

use super::Config;
use super::socket::{self, SocketFile};
use crate::{admin, containerd};

/// The sockets that the daemon listens on.
pub struct Listeners {
    pub admin: UnixListener,
    /// CRI's own socket, and containerd's if the daemon has it.
    pub cri: Vec<UnixListener>,
    pub nri: Option<UnixListener>,
    /// The files to remove when the daemon stops.
    pub files: Vec<SocketFile>,
}

impl Listeners {
    /// Opens the sockets. Those that a running containerd has are left to it.
    pub fn open(config: &Config, is_rootless: bool) -> Result<Self> {
        let (admin, admin_file) = socket::listen(&config.state.join(admin::SOCKET))?;
        let mut listeners = Self {
            admin,
            cri: Vec::new(),
            nri: None,
            files: vec![admin_file],
        };

        // These two come before CRI's. kubelet looks for containerd only once, when CRI answers,
        // and then starts pods that plugins should see.
        let containerds = std::path::Path::new(containerd::SOCKET);
        if !config.no_containerd_socket && !is_rootless && config.listen != containerds {
            let loss = "until nacelle is restarted, kubelet's cAdvisor cannot label its pods";
            if let Some((listener, file)) = socket::listen_if_free(containerds, loss) {
                listeners.cri.push(listener);
                listeners.files.push(file);
            }
        }
        if !config.no_nri {
            let loss = "until nacelle is restarted, it has no NRI plugins";
            if let Some((listener, file)) = socket::listen_if_free(&config.nri_socket, loss) {
                listeners.nri = Some(listener);
                listeners.files.push(file);
            }
        }

        let (cri, cri_file) = socket::listen(&config.listen)?;
        listeners.cri.push(cri);
        listeners.files.push(cri_file);
        Ok(listeners)
    }
}
