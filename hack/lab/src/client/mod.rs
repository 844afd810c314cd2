//! A blocking CRI client.

mod apps;
mod images;
mod pods;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tokio::runtime::Runtime;
use tonic::Status;
use tonic::transport::{Channel, Endpoint};

use crate::api::image_service_client::ImageServiceClient;
use crate::api::runtime_service_client::RuntimeServiceClient;
use crate::api::*;
use crate::shell::until;

/// Makes any CRI call and waits for its answer, as in
/// `call!(cri.runtime.version(VersionRequest::default()))`.
#[macro_export]
macro_rules! call {
    ($cri:ident.$service:ident.$method:ident($request:expr $(,)?)) => {
        $cri.complete($cri.$service().$method($request))
    };
}

/// The size of the largest answer that kubelet accepts.
const MAX_MESSAGE: usize = 16 << 20;

/// A client of one runtime. Its clones share the connection.
///
/// A method whose name begins with `try_` returns the runtime's error. The others panic on it.
#[derive(Clone)]
pub struct Cri {
    tokio: Arc<Runtime>,
    channel: Channel,
    deadline: Option<Duration>,
}

/// A pod that the runtime has started.
#[derive(Clone, Debug)]
pub struct Pod {
    /// The pod's ID.
    pub id: String,
    /// The request that started the pod. CRI wants it again for each app.
    pub config: PodSandboxConfig,
}

impl Pod {
    /// Returns the name of the pod's systemd unit.
    pub fn unit(&self) -> String {
        unit_of(&self.id)
    }
}

/// Returns the name of the systemd unit of the pod that has this ID.
pub fn unit_of(pod_id: &str) -> String {
    format!("nacelle-{pod_id:.12}.service")
}

impl Cri {
    /// Returns a client that connects as root. It connects when it is first used, and again after
    /// the runtime has been restarted.
    pub fn new(socket: &str) -> Self {
        Self::as_user(socket, 0)
    }

    /// Returns a client that connects as the user `uid`, because a daemon admits only its own user.
    pub fn as_user(socket: &str, uid: u32) -> Self {
        let tokio = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let socket = socket.to_owned();
        let connector = tower::service_fn(move |_| connect_as(socket.clone(), uid));
        let channel = tokio.block_on(async {
            Endpoint::from_static("http://localhost").connect_with_connector_lazy(connector)
        });
        Self {
            tokio: Arc::new(tokio),
            channel,
            deadline: None,
        }
    }

    /// Returns a clone of the client that gives up on each call after `deadline`.
    pub fn with_deadline(&self, deadline: Duration) -> Self {
        Self {
            deadline: Some(deadline),
            ..self.clone()
        }
    }

    /// Waits for the answer to a call, up to the client's deadline. [`call!`] is built on this.
    pub fn complete<T>(
        &self,
        call: impl Future<Output = Result<tonic::Response<T>, Status>>,
    ) -> Result<T, Status> {
        let Some(deadline) = self.deadline else {
            return self.block_on(call).map(tonic::Response::into_inner);
        };
        match self.block_on(async { tokio::time::timeout(deadline, call).await }) {
            Ok(answer) => answer.map(tonic::Response::into_inner),
            Err(_) => Err(Status::deadline_exceeded("the caller gave up")),
        }
    }

    /// Runs any future to its end, such as the read of a stream's next message.
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        self.tokio.block_on(future)
    }

    /// Returns the generated client of CRI's runtime service.
    pub fn runtime(&self) -> RuntimeServiceClient<Channel> {
        RuntimeServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_MESSAGE)
    }

    /// Returns the generated client of CRI's image service.
    pub fn images(&self) -> ImageServiceClient<Channel> {
        ImageServiceClient::new(self.channel.clone())
    }

    /// Waits until the runtime answers a call.
    pub fn wait_until_serving(&self) {
        until("the runtime serves", || {
            call!(
                self.runtime
                    .list_pod_sandbox(ListPodSandboxRequest::default())
            )
        });
    }
}

/// Connects to `socket` as the user `uid`. A thread of its own does that, so that no other thread
/// changes its user.
async fn connect_as(socket: String, uid: u32) -> io::Result<TokioIo<UnixStream>> {
    let thread = std::thread::spawn(move || {
        rustix::thread::set_thread_res_uid(None, rustix::thread::Uid::from_raw(uid), None)?;
        std::os::unix::net::UnixStream::connect(socket)
    });
    let stream = thread.join().unwrap()?;
    stream.set_nonblocking(true)?;
    Ok(TokioIo::new(UnixStream::from_std(stream)?))
}
