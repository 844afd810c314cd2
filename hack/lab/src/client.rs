//! A blocking CRI client.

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
use crate::log::Log;
use crate::request;
use crate::shell::until;

/// Any call: `call!(cri.runtime.version(VersionRequest::default()))`.
#[macro_export]
macro_rules! call {
    ($cri:ident.$service:ident.$method:ident($request:expr $(,)?)) => {
        $cri.complete($cri.$service().$method($request))
    };
}

/// What kubelet accepts.
const MAX_MESSAGE: usize = 16 << 20;

#[derive(Clone)]
pub struct Cri {
    tokio: Arc<Runtime>,
    channel: Channel,
    deadline: Option<Duration>,
}

#[derive(Clone, Debug)]
pub struct Pod {
    pub id: String,
    pub config: PodSandboxConfig,
}

impl Cri {
    /// It connects when first used, and again after the runtime has been restarted.
    pub fn new(socket: &str) -> Self {
        Self::as_user(socket, 0)
    }

    /// A daemon admits its own user alone.
    pub fn as_user(socket: &str, uid: u32) -> Self {
        let tokio = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let socket = socket.to_owned();
        let connect = tower::service_fn(move |_| {
            let socket = socket.clone();
            let connect = move || {
                rustix::thread::set_thread_res_uid(None, rustix::thread::Uid::from_raw(uid), None)?;
                let socket = std::os::unix::net::UnixStream::connect(socket)?;
                socket.set_nonblocking(true).map(|()| socket)
            };
            async {
                std::thread::spawn(connect)
                    .join()
                    .unwrap()
                    .and_then(UnixStream::from_std)
                    .map(TokioIo::new)
            }
        });
        let channel = tokio.block_on(async {
            Endpoint::from_static("http://localhost").connect_with_connector_lazy(connect)
        });
        Self {
            tokio: Arc::new(tokio),
            channel,
            deadline: None,
        }
    }

    /// The same client, giving up on each call after this long.
    pub fn within(&self, deadline: Duration) -> Self {
        Self {
            deadline: Some(deadline),
            ..self.clone()
        }
    }

    pub fn complete<T>(
        &self,
        call: impl Future<Output = Result<tonic::Response<T>, Status>>,
    ) -> Result<T, Status> {
        let Some(deadline) = self.deadline else {
            return self.block_on(call).map(tonic::Response::into_inner);
        };
        let answer = self.block_on(async { tokio::time::timeout(deadline, call).await });
        answer
            .map_err(|_| Status::deadline_exceeded("the caller gave up"))?
            .map(tonic::Response::into_inner)
    }

    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        self.tokio.block_on(future)
    }

    pub fn runtime(&self) -> RuntimeServiceClient<Channel> {
        RuntimeServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_MESSAGE)
    }

    pub fn images(&self) -> ImageServiceClient<Channel> {
        ImageServiceClient::new(self.channel.clone())
    }

    pub fn wait_until_serving(&self) {
        until("the runtime serves", || {
            call!(
                self.runtime
                    .list_pod_sandbox(ListPodSandboxRequest::default())
            )
        });
    }

    pub fn try_pull(&self, name: &str, auth: Option<AuthConfig>) -> Result<String, Status> {
        call!(self.images.pull_image(PullImageRequest {
            image: request::image(name),
            auth,
            sandbox_config: None
        }))
        .map(|it| it.image_ref)
    }

    #[track_caller]
    pub fn pull(&self, name: &str) -> String {
        self.try_pull(name, None).unwrap()
    }

    pub fn image(&self, name: &str) -> Option<Image> {
        call!(self.images.image_status(ImageStatusRequest {
            image: request::image(name),
            verbose: false
        }))
        .unwrap()
        .image
    }

    pub fn try_remove_image(&self, name: &str) -> Result<(), Status> {
        call!(self.images.remove_image(RemoveImageRequest {
            image: request::image(name)
        }))
        .map(drop)
    }

    #[track_caller]
    pub fn remove_image(&self, name: &str) {
        self.try_remove_image(name).unwrap();
    }

    pub fn try_run_pod(&self, config: PodSandboxConfig) -> Result<Pod, Status> {
        self.try_run_pod_as("", config)
    }

    pub fn try_run_pod_as(&self, handler: &str, config: PodSandboxConfig) -> Result<Pod, Status> {
        let request = RunPodSandboxRequest {
            config: Some(config.clone()),
            runtime_handler: handler.into(),
        };
        call!(self.runtime.run_pod_sandbox(request)).map(|it| Pod {
            id: it.pod_sandbox_id,
            config,
        })
    }

    #[track_caller]
    pub fn run_pod(&self, config: PodSandboxConfig) -> Pod {
        self.try_run_pod(config).unwrap()
    }

    pub fn try_stop_pod(&self, id: &str) -> Result<(), Status> {
        call!(self.runtime.stop_pod_sandbox(StopPodSandboxRequest {
            pod_sandbox_id: id.into()
        }))
        .map(drop)
    }

    /// Stops it first, as kubelet does.
    pub fn try_remove_pod(&self, id: &str) -> Result<(), Status> {
        self.try_stop_pod(id)?;
        call!(self.runtime.remove_pod_sandbox(RemovePodSandboxRequest {
            pod_sandbox_id: id.into()
        }))
        .map(drop)
    }

    #[track_caller]
    pub fn remove_pod(&self, id: &str) {
        self.try_remove_pod(id).unwrap();
    }

    pub fn pods(&self) -> Vec<PodSandbox> {
        call!(
            self.runtime
                .list_pod_sandbox(ListPodSandboxRequest::default())
        )
        .unwrap()
        .items
    }

    pub fn try_pod_status(&self, id: &str) -> Result<PodSandboxStatus, Status> {
        let request = PodSandboxStatusRequest {
            pod_sandbox_id: id.into(),
            verbose: false,
        };
        call!(self.runtime.pod_sandbox_status(request)).map(|it| it.status.unwrap())
    }

    #[track_caller]
    pub fn pod_status(&self, pod: &Pod) -> PodSandboxStatus {
        self.try_pod_status(&pod.id).unwrap()
    }

    pub fn is_ready(&self, pod: &Pod) -> bool {
        self.pod_status(pod).state() == PodSandboxState::SandboxReady
    }

    pub fn address(&self, pod: &Pod) -> String {
        self.pod_status(pod).network.unwrap().ip
    }

    pub fn supervisor_pid(&self, pod: &Pod) -> i64 {
        let request = PodSandboxStatusRequest {
            pod_sandbox_id: pod.id.clone(),
            verbose: true,
        };
        let info = call!(self.runtime.pod_sandbox_status(request))
            .unwrap()
            .info;
        serde_json::from_str::<serde_json::Value>(&info["info"]).unwrap()["pid"]
            .as_i64()
            .filter(|pid| *pid > 1)
            .unwrap()
    }

    pub fn try_create(&self, pod: &Pod, app: ContainerConfig) -> Result<String, Status> {
        let request = CreateContainerRequest {
            pod_sandbox_id: pod.id.clone(),
            config: Some(app),
            sandbox_config: Some(pod.config.clone()),
        };
        call!(self.runtime.create_container(request)).map(|it| it.container_id)
    }

    pub fn try_start(&self, id: &str) -> Result<(), Status> {
        call!(self.runtime.start_container(StartContainerRequest {
            container_id: id.into()
        }))
        .map(drop)
    }

    /// Creates and starts the app.
    pub fn try_add(&self, pod: &Pod, app: ContainerConfig) -> Result<String, Status> {
        let id = self.try_create(pod, app)?;
        self.try_start(&id).map(|()| id)
    }

    #[track_caller]
    pub fn add(&self, pod: &Pod, app: ContainerConfig) -> String {
        self.try_add(pod, app).unwrap()
    }

    pub fn try_stop(&self, id: &str, timeout: i64) -> Result<(), Status> {
        call!(self.runtime.stop_container(StopContainerRequest {
            container_id: id.into(),
            timeout
        }))
        .map(drop)
    }

    #[track_caller]
    pub fn stop(&self, id: &str, timeout: i64) {
        self.try_stop(id, timeout).unwrap();
    }

    pub fn try_remove(&self, id: &str) -> Result<(), Status> {
        call!(self.runtime.remove_container(RemoveContainerRequest {
            container_id: id.into()
        }))
        .map(drop)
    }

    #[track_caller]
    pub fn remove(&self, id: &str) {
        self.try_remove(id).unwrap();
    }

    pub fn try_apps(&self) -> Result<Vec<Container>, Status> {
        call!(
            self.runtime
                .list_containers(ListContainersRequest::default())
        )
        .map(|it| it.containers)
    }

    pub fn apps(&self) -> Vec<Container> {
        self.try_apps().unwrap()
    }

    pub fn try_status(&self, id: &str) -> Result<ContainerStatus, Status> {
        let request = ContainerStatusRequest {
            container_id: id.into(),
            verbose: false,
        };
        call!(self.runtime.container_status(request)).map(|it| it.status.unwrap())
    }

    #[track_caller]
    pub fn status(&self, id: &str) -> ContainerStatus {
        self.try_status(id).unwrap()
    }

    fn try_info(&self, id: &str) -> Result<serde_json::Value, Status> {
        let request = ContainerStatusRequest {
            container_id: id.into(),
            verbose: true,
        };
        call!(self.runtime.container_status(request)).map(|it| it.info["info"].parse().unwrap())
    }

    /// What `crictl inspect` shows under `info`.
    pub fn info(&self, id: &str) -> serde_json::Value {
        self.try_info(id).unwrap()
    }

    /// 0 unless it runs.
    pub fn try_pid(&self, id: &str) -> Result<i64, Status> {
        self.try_info(id).map(|info| info["pid"].as_i64().unwrap())
    }

    pub fn pid(&self, id: &str) -> i64 {
        self.try_pid(id).ok().filter(|pid| *pid > 1).unwrap()
    }

    #[track_caller]
    pub fn wait_for_exit(&self, id: &str) -> ContainerStatus {
        until("the app exits", || {
            Some(self.status(id))
                .filter(|status| status.state() == ContainerState::ContainerExited)
                .ok_or(id)
        })
    }

    pub fn log(&self, id: &str) -> Log {
        Log::read(&self.status(id).log_path)
    }

    #[track_caller]
    pub fn wait_for_output(&self, id: &str, text: &str) {
        until(&format!("the app says {text:?}"), || {
            if self.log(id).stdout.contains(text) {
                Ok(())
            } else {
                Err(self.log(id))
            }
        });
    }

    /// Runs an app to a successful end, removes it, and returns its output, trimmed.
    #[track_caller]
    pub fn output_of(&self, pod: &Pod, app: ContainerConfig) -> String {
        let id = self.add(pod, app);
        let (status, log) = (self.wait_for_exit(&id), self.log(&id));
        assert_eq!(status.exit_code, 0, "{log:?}");
        self.remove(&id);
        std::fs::remove_file(status.log_path).unwrap();
        log.stdout.trim().into()
    }

    pub fn try_exec(
        &self,
        id: &str,
        command: &[&str],
        timeout: i64,
    ) -> Result<ExecSyncResponse, Status> {
        let cmd = command.iter().map(|word| (*word).to_owned()).collect();
        call!(self.runtime.exec_sync(ExecSyncRequest {
            container_id: id.into(),
            cmd,
            timeout
        }))
    }

    /// The output of a script that succeeds, trimmed.
    #[track_caller]
    pub fn exec(&self, id: &str, script: &str) -> String {
        let response = self.try_exec(id, &["sh", "-c", script], 0).unwrap();
        assert_eq!(
            response.exit_code,
            0,
            "{script}: {}",
            String::from_utf8_lossy(&response.stderr)
        );
        String::from_utf8_lossy(&response.stdout).trim().into()
    }
}
