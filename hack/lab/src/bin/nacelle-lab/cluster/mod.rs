//! A Kubernetes cluster of test nodes, which kubeadm sets up.
//!
//! It has a control plane, two workers, and a gateway. The gateway is no part of Kubernetes. It
//! joins the others' links, serves their images, and runs kubectl.

mod images;
mod machine;
mod runtimes;
mod setup;
mod traffic;
mod week;

pub use self::images::Images;
pub use self::machine::Machine;
pub use self::runtimes::Runtime;

/// The arguments of `nacelle-lab cluster`.
#[derive(clap::Args)]
pub struct Arguments {
    /// The name of the cluster, with which the names of its nodes begin
    #[arg(long)]
    name: String,
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Make the cluster
    Up {
        #[arg(long, default_value = "nacelle")]
        runtime: Runtime,
        /// The runtime of the second worker, if it is to differ
        #[arg(long)]
        worker2: Option<Runtime>,
    },
    /// Make the cluster, and change its runtimes under traffic
    Week,
    /// In the gateway: serve the cluster's images
    #[command(hide = true)]
    Registry { images: Images },
    /// In a node: send requests to this address, and print a line for each
    #[command(hide = true)]
    Traffic { address: std::net::SocketAddr },
}

/// Carries out a verb of `nacelle-lab cluster`.
pub fn run(arguments: &Arguments) {
    let cluster = Cluster::named(&arguments.name);
    match arguments.verb {
        Verb::Up { runtime, worker2 } => {
            cluster.up(
                [runtime, runtime, worker2.unwrap_or(runtime)],
                Images::Basic,
            );
            println!("{}", cluster.kubectl("get nodes -o wide"));
        }
        Verb::Week => week::run(&cluster),
        Verb::Registry { images } => images::serve(images),
        Verb::Traffic { address } => traffic::send(address),
    }
}

/// The machines of one cluster, which need not be up.
pub struct Cluster {
    name: String,
    pub gateway: Machine,
    pub control: Machine,
    pub workers: [Machine; 2],
}

impl Cluster {
    /// Returns the cluster of this name.
    pub fn named(name: &str) -> Self {
        let machine = |role: &str, number| Machine::new(format!("{name}-{role}"), number);
        Self {
            name: name.into(),
            gateway: machine("gateway", 1),
            control: machine("control", 10),
            workers: [machine("worker1", 11), machine("worker2", 12)],
        }
    }

    /// Returns the machines that run kubelet.
    pub fn nodes(&self) -> [&Machine; 3] {
        [&self.control, &self.workers[0], &self.workers[1]]
    }

    /// Runs kubectl, which must succeed, and returns its output. A shell splits `arguments`.
    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        self.gateway.sh(&format!("{KUBECTL} {arguments}"))
    }

    /// Starts a verb of this program as a service on one of the machines.
    fn start_service(&self, machine: &Machine, verb: &str, argument: &str) {
        let program = std::env::current_exe().unwrap();
        machine.sh(&format!(
            "systemd-run --quiet --unit {verb} --property StandardOutput=file:/run/{verb}.log \
             --setenv PATH --setenv NACELLE_CACHE --setenv NACELLE_NODE \
             '{}' cluster --name {} {verb} {argument}",
            program.display(),
            self.name
        ));
    }
}

/// The administrator's kubeconfig, on the control plane and on the gateway.
pub const KUBECONFIG: &str = "/etc/kubernetes/admin.conf";
const KUBECTL: &str = "kubectl --kubeconfig /etc/kubernetes/admin.conf --cache-dir /run/kubectl";
