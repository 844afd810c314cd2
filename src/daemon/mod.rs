//! Puts the daemon's parts together, and serves until it is told to stop. Pods keep running when it
//! stops.

mod authority;
mod config;
mod deadline;
mod directories;
mod listeners;
mod metrics;
mod purge;
mod settings;
mod size;
mod socket;
mod spans;
mod traces;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tonic::transport::Server;

pub use self::config::Config;
use self::deadline::Deadlines;
pub use self::directories::Directories;
use self::listeners::Listeners;
use self::metrics::{Calls, Measured};
pub use self::purge::{has_store, purge};
pub use self::settings::{LogLevel, Settings};
use self::size::Size;
use self::socket::SocketFile;
use self::spans::Spans;
use self::traces::Exporter;
pub use self::traces::{Collector, Recorder};
use crate::flavour::Flavours;
use crate::image::{Images, PullSettings, SignaturePolicy, Stacking};
use crate::launch::{self, Launcher};
use crate::network::Cni;
use crate::nri::Plugins;
use crate::pod::{AppLifecycle, EventBus, Index, PodDependencies, PodLifecycle, Quotas};
use crate::rootless::Rootless;
use crate::services::Services;
use crate::{admin, bundle, containerd, cri, pod, stream};

/// Few async threads are needed, since they only pass messages on. Blocking threads and the
/// supervisors do the work.
const MAX_WORKER_THREADS: usize = 4;
/// How long a blocking thread waits for more work before it ends.
const IDLE_THREAD_LIFE: Duration = Duration::from_secs(1);

/// Runs the daemon until SIGTERM or SIGINT. The process must have only one thread, since a daemon
/// without root enters new namespaces here.
pub fn run(config: Config, traces: Option<Exporter>) -> Result<()> {
    raise_open_file_limit()?;
    // Whoever has started the daemon may have left descriptors open, which no unpacker must get.
    linux::sys::process::close_descriptors_at_exec().context("protect inherited descriptors")?;
    linux::sys::memory::keep_large_allocations_apart();
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));

    let flavours = config.flavours()?;
    let dirs = Directories::claim(&config.root, &config.state)?;
    let rootless = enter_rootless(&config)?;
    dirs.prepare()?;
    config.publish()?;

    let workers = std::thread::available_parallelism()
        .map_or(1, usize::from)
        .min(MAX_WORKER_THREADS);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(workers)
        .thread_keep_alive(IDLE_THREAD_LIFE)
        // A blocking thread ends when a burst of work is over, whose memory is then free.
        .on_thread_stop(linux::sys::memory::release_free_pages)
        .enable_all()
        .build()?;
    if let Some(exporter) = traces {
        runtime.spawn(exporter.run());
    }
    let served = runtime.block_on(serve(config, &dirs, flavours, rootless));

    // Do not wait for work that is under way. The next daemon undoes or finishes it, exactly as
    // after a crash.
    runtime.shutdown_background();
    served
}

/// Raises the soft limit to the hard one. The daemon holds a descriptor for each pod, and one for
/// each layer of an image that it is reading.
fn raise_open_file_limit() -> Result<()> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).context("raise the limit on open files")
}

/// Enters the namespaces of a rootless daemon. Returns `None` for root, who needs none.
fn enter_rootless(config: &Config) -> Result<Option<Arc<Rootless>>> {
    if rustix::process::geteuid().is_root() {
        return Ok(None);
    }
    let may_use_systemd = config.launcher != launch::LauncherKind::Direct;
    let rootless = Rootless::enter(&config.root, &config.state, may_use_systemd)?;
    Ok(Some(Arc::new(rootless)))
}

async fn serve(
    config: Config,
    dirs: &Directories,
    flavours: Flavours,
    rootless: Option<Arc<Rootless>>,
) -> Result<()> {
    let services = Arc::new(open_services(&config, dirs, flavours, &rootless)?);
    pod::recover(services.pods.clone(), services.images.clone()).await?;
    let streams = stream::Server::start(config.stream_address, rootless.as_deref()).await?;

    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;

    // Listen only now that every pod is known. An earlier caller must find nobody here, rather than
    // get a short list.
    let listeners = Listeners::open(&config, rootless.is_some())?;
    let admin_connections = socket::grpc_connections(vec![listeners.admin]);
    let cri_connections = socket::grpc_connections(listeners.cri);
    if let Some(listener) = listeners.nri {
        tokio::spawn(serve_plugins(listener, services.clone()));
    }

    let calls = Calls::default();
    if let Some(address) = config.metrics_address {
        metrics::start(address, calls.clone(), services.clone()).await?;
    }
    warn_of_bad_files(&config);
    report_ready(&config, &services);

    let cri_routes = containerd::WithCri {
        index: services.index.clone(),
        cri: cri::routes(
            services.clone(),
            streams.clone(),
            config.exec_sync_awaits_output,
        ),
    };
    let cri_service = Spans(Measured(Deadlines(cri_routes), calls));
    let admin_service = Spans(Deadlines(admin::routes(services.clone())));
    tokio::select! {
        served = Server::builder().serve_with_incoming(admin_service, admin_connections) => {
            served.context("serve the admin API")?;
        }
        served = Server::builder().serve_with_incoming(cri_service, cri_connections) => {
            served.context("serve CRI")?;
        }
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }

    let removed = listeners.files.iter().try_for_each(SocketFile::remove);
    streams.stop().await;
    // While there are pods, the copy stays, so that the next daemon's supervisors share its memory.
    if services.index.pods().is_empty() {
        services.launcher.remove_program()?;
    }
    removed
}

/// Serves each NRI plugin that connects.
async fn serve_plugins(listener: UnixListener, services: Arc<Services>) {
    loop {
        let socket = socket::accept(&listener).await;
        let (apps, events) = (services.apps.clone(), services.events.clone());
        tokio::spawn(pod::serve_plugin(socket, apps, events));
    }
}

/// Sets up each part of the daemon, and connects it to those that it uses.
fn open_services(
    config: &Config,
    dirs: &Directories,
    flavours: Flavours,
    rootless: &Option<Arc<Rootless>>,
) -> Result<Services> {
    let quotas = match Size::or_zero(config.writable_layer_quota) {
        0 => None,
        bytes => Some(Quotas::new(&dirs.pods(), bytes)?),
    };
    let launcher = Arc::new(Launcher::new(
        config.launcher,
        &dirs.binaries(),
        rootless.clone(),
    )?);
    let images = open_images(config, dirs, launcher.clone())?;
    let cni = Cni::new(
        config.cni_conf_dir.clone(),
        config.cni_bin_dirs.clone(),
        dirs.sockets(),
        dirs.pod_cidr_file(),
        rootless.clone(),
    )
    .with_proxy(config.cni_proxy);
    let bundles = bundle::Builder::new(bundle_policy(config, rootless.as_deref()))?;

    if let Some(rootless) = rootless {
        rootless
            .delegation
            .warn_of_missing_controllers(config.ignore_limits);
    }

    let cni = Arc::new(cni);
    let bundles = Arc::new(bundles);
    let flavours = Arc::new(flavours);
    let index = Arc::new(Index::default());
    let events = EventBus::default();
    let plugin_timeout = Duration::from_secs(config.nri_timeout_seconds.get().into());
    let plugins = Arc::new(Plugins::new(plugin_timeout));

    let apps = Arc::new(AppLifecycle::new(
        index.clone(),
        images.clone(),
        cni.clone(),
        bundles.clone(),
        plugins.clone(),
        quotas,
    ));
    let dependencies = PodDependencies {
        index: index.clone(),
        events: events.clone(),
        apps: apps.clone(),
        cni: cni.clone(),
        launcher: launcher.clone(),
        flavours: flavours.clone(),
        bundles,
        plugins,
        cgroup_layout: config.cgroup_layout,
        user_namespaces: pod::probe_user_namespaces(images.layer_dir()),
    };
    let pods = Arc::new(PodLifecycle::new(dirs.for_pods(), dependencies)?);
    Ok(Services {
        setbacks: pod::Setbacks::default(),
        index,
        events,
        pods,
        apps,
        images,
        cni,
        launcher,
        flavours,
    })
}

fn open_images(
    config: &Config,
    dirs: &Directories,
    launcher: Arc<Launcher>,
) -> Result<Arc<Images>> {
    let pull_settings = PullSettings {
        config_dir: config.registry_config_dir.clone(),
        auth_file: config.registry_auth_file.clone(),
        signature_policy: config.signature_policy.clone(),
        stall_timeout: Duration::from_secs(config.pull_stall_seconds.get().into()),
    };
    let stacking = if config.unpack_like_containerd {
        Stacking::LikeContainerd
    } else {
        Stacking::InOrder
    };
    Images::open(
        &config.root,
        &dirs.drafts(),
        &dirs.damaged(),
        pull_settings,
        stacking,
        launcher,
    )
}

fn bundle_policy(config: &Config, rootless: Option<&Rootless>) -> bundle::Policy {
    bundle::Policy {
        cdi_dirs: config.cdi_spec_dirs.clone(),
        seccomp_dialect: config.seccomp_dialect,
        selinux: config.selinux,
        emulate_mknod: config.emulate_mknod,
        delegated_controllers: rootless.map(|rootless| rootless.delegation.controllers.clone()),
        ignore_limits: config.ignore_limits,
        ulimits: config.default_ulimits.clone(),
        devices_belong_to_app: config.device_ownership_from_security_context,
        quirks: config.containerd_quirks.clone(),
        hook_dirs: config.hook_dirs.clone(),
        max_real_time_priority: config.max_real_time_priority,
        log_limits: bundle::LogLimits {
            bytes_per_second: Size::or_zero(config.log_rate_limit),
            bytes: Size::or_zero(config.log_size_limit),
        },
    }
}

/// Warns of mistakes in the files that are read only at a later request. They can be mended without
/// a restart, so they do not stop the daemon.
fn warn_of_bad_files(config: &Config) {
    for dir in config.hook_dirs.iter().filter(|dir| !dir.is_dir()) {
        tracing::warn!("hooks-dir names {}, which is no directory", dir.display());
    }
    if let Err(error) = bundle::count_hook_files(&config.hook_dirs) {
        tracing::warn!("use hooks-dir: {error:#}");
    }
    if let Some(file) = &config.registry_auth_file
        && let Err(error) = crate::image::docker_config::read_node_logins(file)
    {
        tracing::warn!("use registry-auth-file: {error:#}");
    }
    if let Some(file) = &config.signature_policy
        && let Err(error) = SignaturePolicy::check_file(file)
    {
        tracing::warn!("{error:#}");
    }
}

/// Tells the log and systemd that the daemon is serving.
fn report_ready(config: &Config, services: &Services) {
    let launcher = if services.launcher.uses_systemd() {
        "systemd"
    } else {
        "direct"
    };
    tracing::info!(
        launcher,
        pods = services.index.pods().len(),
        "serving CRI on {}",
        config.listen.display()
    );
    socket::tell_systemd_ready();
}
