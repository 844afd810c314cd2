//! Puts the parts together, and serves until told to stop. Pods do not notice when it does.

mod config;
mod directories;
mod socket;

use std::sync::Arc;

use anyhow::{Context, Result};
pub use config::{Config, Settings};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tonic::transport::Server;

use self::directories::Directories;
use crate::image::Images;
use crate::launch::Launcher;
use crate::network::Cni;
use crate::pod::{self, Handlers, Pods};
use crate::{cri, spec, stream};

/// The async threads only pass messages on; work is done by blocking threads and by the supervisors.
const MAX_WORKER_THREADS: usize = 4;

pub fn run(config: Config) -> Result<()> {
    anyhow::ensure!(nix::unistd::geteuid().is_root(), "the daemon must run as root");
    // One descriptor for each pod, and one for each layer of an image being read.
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).context("raise the limit on open files")?;
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));

    let workers = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_WORKER_THREADS);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build()?;
    let served = runtime.block_on(serve(config));
    // Whatever is under way is undone or finished by the next daemon, exactly as after a crash.
    runtime.shutdown_background();
    served
}

async fn serve(config: Config) -> Result<()> {
    let handlers = Handlers::new(&config.handler_aliases)?;
    let dirs = Directories::claim(&config.root, &config.state)?;
    let launcher = Launcher::new(config.launcher, &dirs.binaries())?;
    let images = Images::open(&config.root, &dirs.tmp(), &dirs.damaged(), config.registry_config_dir)?;
    let cni = Cni::new(config.cni_conf_dir, config.cni_bin_dirs, dirs.sockets(), dirs.pod_cidr_file());
    let pod_dirs = pod::Directories { pods: dirs.pods(), sockets: dirs.sockets(), damaged: dirs.damaged() };
    let specs = spec::Builder::new(config.cdi_spec_dirs, config.selinux)?;
    let pods = Pods::open(pod_dirs, Arc::new(images), cni, launcher, handlers, specs).await?;
    let streams = stream::Server::start(config.stream_address).await?;

    // Only now: until every pod is known, a caller must find nobody here rather than a short list.
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let connections = socket::listen(&config.listen)?;
    let launcher = if pods.launcher.uses_systemd() { "systemd" } else { "direct" };
    tracing::info!(launcher, pods = pods.pods().len(), "serving CRI on {}", config.listen.display());
    socket::tell_systemd_ready();

    tokio::select! {
        served = Server::builder().add_routes(cri::routes(pods, streams)).serve_with_incoming(connections) => served.context("serve CRI")?,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    crate::support::disk::remove_file(&config.listen)
}
