//! Puts the parts together, and serves until told to stop. Pods do not notice when it does.

mod authority;
mod config;
mod deadline;
mod directories;
mod metrics;
mod socket;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
pub use config::{Config, Settings};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tonic::transport::Server;

use self::deadline::Deadlines;
pub use self::directories::Directories;
use self::metrics::{Calls, Measured};
use crate::flavour::Flavours;
use crate::image::{Images, PullSettings, Stacking};
use crate::launch::{self, Launcher};
use crate::network::Cni;
use crate::pod::Pods;
use crate::rootless::Rootless;
use crate::support::disk;
use crate::{admin, bundle, cri, stream};

/// The async threads only pass messages on; work is done by blocking threads and by the supervisors.
const MAX_WORKER_THREADS: usize = 4;

pub fn run(config: Config) -> Result<()> {
    // One descriptor for each pod, and one for each layer of an image being read.
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).context("raise the limit on open files")?;
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));

    let flavours = config.flavours()?;
    let dirs = Directories::claim(&config.root, &config.state)?;
    let enter = || {
        Rootless::enter(
            &config.root,
            &config.state,
            config.launcher != launch::Choice::Direct,
        )
    };
    let rootless = (!nix::unistd::geteuid().is_root())
        .then(enter)
        .transpose()?
        .map(Arc::new);
    dirs.prepare()?;
    config.publish()?;
    let workers = std::thread::available_parallelism()
        .map_or(1, usize::from)
        .min(MAX_WORKER_THREADS);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(workers)
        .enable_all()
        .build()?;
    let served = runtime.block_on(serve(config, &dirs, flavours, rootless));
    // Whatever is under way is undone or finished by the next daemon, exactly as after a crash.
    runtime.shutdown_background();
    served
}

async fn serve(
    config: Config,
    dirs: &Directories,
    flavours: Flavours,
    rootless: Option<Arc<Rootless>>,
) -> Result<()> {
    let launcher = Launcher::new(config.launcher, &dirs.binaries(), rootless.clone())?;
    let patience = Duration::from_secs(config.pull_stall_seconds.get().into());
    let pull_settings = PullSettings {
        config_dir: config.registry_config_dir,
        patience,
    };
    let stacking = if config.unpack_like_containerd {
        Stacking::LikeContainerd
    } else {
        Stacking::InOrder
    };
    let images = Images::open(
        &config.root,
        &dirs.tmp(),
        &dirs.damaged(),
        pull_settings,
        stacking,
    )?;
    let cni = Cni::new(
        config.cni_conf_dir,
        config.cni_bin_dirs,
        dirs.sockets(),
        dirs.pod_cidr_file(),
        rootless.clone(),
    )
    .with_proxy(config.cni_proxy);

    let specs = bundle::Builder::new(bundle::Policy {
        cdi_dirs: config.cdi_spec_dirs,
        seccomp_dialect: config.seccomp_dialect,
        label_all: config.selinux,
        emulate_mknod: config.emulate_mknod,
        delegated: rootless
            .as_ref()
            .map(|it| it.delegation.controllers.clone()),
        ignore_limits: config.ignore_limits,
        ulimits: config.default_ulimits,
        devices_belong_to_app: config.device_ownership_from_security_context,
        quirks: config.containerd_quirks,
    })?;
    rootless.iter().for_each(|it| {
        it.delegation
            .warn_of_missing_controllers(config.ignore_limits)
    });
    let pods = Pods::open(
        dirs.for_pods(),
        Arc::new(images),
        cni,
        launcher,
        flavours,
        specs,
    )
    .await?;
    let streams = stream::Server::start(config.stream_address, rootless.as_deref()).await?;

    // Only now: until every pod is known, a caller must find nobody here rather than a short list.
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    let admin_socket = config.state.join(admin::SOCKET);
    let (admins, connections, calls) = (
        socket::listen(&admin_socket)?,
        socket::listen(&config.listen)?,
        Calls::default(),
    );
    if let Some(address) = config.metrics_address {
        metrics::start(address, calls.clone(), pods.clone()).await?;
    }
    let launcher = if pods.launcher.uses_systemd() {
        "systemd"
    } else {
        "direct"
    };
    tracing::info!(
        launcher,
        pods = pods.pods().len(),
        "serving CRI on {}",
        config.listen.display()
    );
    socket::tell_systemd_ready();

    let cri_routes = cri::routes(
        pods.clone(),
        streams.clone(),
        config.exec_sync_awaits_output,
    );
    tokio::select! {
        served = Server::builder().serve_with_incoming(Deadlines(admin::routes(pods.clone())), admins) => served.context("serve the admin API")?,
        served = Server::builder().serve_with_incoming(Measured(Deadlines(cri_routes), calls), connections) => served.context("serve CRI")?,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    let removed = disk::remove_file(&admin_socket).and_then(|()| disk::remove_file(&config.listen));
    streams.stop().await;
    removed
}
