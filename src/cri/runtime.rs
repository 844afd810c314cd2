//! CRI's runtime service: one short method for each call.

use std::sync::Arc;
use std::time::Duration;

use tonic::{Request, Status};

use super::api::runtime_service_server::RuntimeService;
use super::api::*;
use super::{
    Answer, Stream, answer, change, containers, events, in_batches, inspect, metrics, node,
    requests, sandboxes, stats, streams,
};
use crate::grpc::caller;
use crate::pod::Pods;
use crate::support::blocking;

pub struct Service {
    pub pods: Arc<Pods>,
    pub streams: Arc<crate::stream::Server>,
    pub exec_sync_awaits_output: bool,
}

#[tonic::async_trait]
impl RuntimeService for Service {
    type StreamPodSandboxesStream = Stream<StreamPodSandboxesResponse>;
    type StreamContainersStream = Stream<StreamContainersResponse>;
    type StreamContainerStatsStream = Stream<StreamContainerStatsResponse>;
    type StreamPodSandboxStatsStream = Stream<StreamPodSandboxStatsResponse>;
    type StreamPodSandboxMetricsStream = Stream<StreamPodSandboxMetricsResponse>;
    type GetContainerEventsStream = Stream<ContainerEventResponse>;

    async fn version(&self, _: Request<VersionRequest>) -> Answer<VersionResponse> {
        answer(Ok(node::version()))
    }

    async fn status(&self, _: Request<StatusRequest>) -> Answer<StatusResponse> {
        answer(Ok(node::status(&self.pods).await))
    }

    async fn runtime_config(
        &self,
        _: Request<RuntimeConfigRequest>,
    ) -> Answer<RuntimeConfigResponse> {
        answer(Ok(node::config(&self.pods)))
    }

    async fn update_runtime_config(
        &self,
        request: Request<UpdateRuntimeConfigRequest>,
    ) -> Answer<UpdateRuntimeConfigResponse> {
        let (pods, config) = (
            self.pods.clone(),
            request.into_inner().runtime_config.unwrap_or_default(),
        );
        let cidrs = config
            .network_config
            .map(|network| network.pod_cidr)
            .filter(|cidrs| !cidrs.is_empty());
        change(blocking(move || {
            cidrs
                .map(|cidrs| pods.cni.set_pod_cidrs(&cidrs))
                .transpose()?;
            Ok(UpdateRuntimeConfigResponse {})
        }))
        .await
    }

    async fn run_pod_sandbox(
        &self,
        request: Request<RunPodSandboxRequest>,
    ) -> Answer<RunPodSandboxResponse> {
        let pods = self.pods.clone();
        change(async move {
            let pod = pods
                .run(requests::pod_config(request.into_inner())?)
                .await?;
            Ok(RunPodSandboxResponse {
                pod_sandbox_id: pod.id.clone(),
            })
        })
        .await
    }

    async fn stop_pod_sandbox(
        &self,
        request: Request<StopPodSandboxRequest>,
    ) -> Answer<StopPodSandboxResponse> {
        let (pods, caller) = (self.pods.clone(), caller(&request));
        change(async move {
            if let Some(pod) = pods.find_pod(&request.get_ref().pod_sandbox_id)? {
                pod.log_stop_request(&caller, Duration::ZERO);
                pods.stop_pod(&pod).await?;
            }
            Ok(StopPodSandboxResponse {})
        })
        .await
    }

    async fn remove_pod_sandbox(
        &self,
        request: Request<RemovePodSandboxRequest>,
    ) -> Answer<RemovePodSandboxResponse> {
        let (pods, caller) = (self.pods.clone(), caller(&request));
        change(async move {
            if let Some(pod) = pods.find_pod(&request.get_ref().pod_sandbox_id)? {
                pod.log_stop_request(&caller, Duration::ZERO);
                pods.remove_pod(&pod).await?;
            }
            Ok(RemovePodSandboxResponse {})
        })
        .await
    }

    async fn pod_sandbox_status(
        &self,
        request: Request<PodSandboxStatusRequest>,
    ) -> Answer<PodSandboxStatusResponse> {
        let request = request.into_inner();
        answer(
            self.pods
                .pod(&request.pod_sandbox_id)
                .map(|pod| PodSandboxStatusResponse {
                    status: Some(sandboxes::status(&pod)),
                    info: if request.verbose {
                        inspect::pod(&pod)
                    } else {
                        Default::default()
                    },
                    ..Default::default()
                }),
        )
    }

    async fn list_pod_sandbox(
        &self,
        request: Request<ListPodSandboxRequest>,
    ) -> Answer<ListPodSandboxResponse> {
        answer(Ok(ListPodSandboxResponse {
            items: sandboxes::list(&self.pods, request.into_inner().filter),
        }))
    }

    async fn stream_pod_sandboxes(
        &self,
        request: Request<StreamPodSandboxesRequest>,
    ) -> Answer<Self::StreamPodSandboxesStream> {
        let listed = sandboxes::list(&self.pods, request.into_inner().filter);
        in_batches(Ok(listed), |pod_sandboxes| StreamPodSandboxesResponse {
            pod_sandboxes,
        })
    }

    /// kubelet has resized the pod's cgroup itself; this only tells us.
    async fn update_pod_sandbox_resources(
        &self,
        request: Request<UpdatePodSandboxResourcesRequest>,
    ) -> Answer<UpdatePodSandboxResourcesResponse> {
        answer(
            self.pods
                .pod(&request.get_ref().pod_sandbox_id)
                .map(|_| UpdatePodSandboxResourcesResponse {}),
        )
    }

    async fn create_container(
        &self,
        request: Request<CreateContainerRequest>,
    ) -> Answer<CreateContainerResponse> {
        let (pods, request) = (self.pods.clone(), request.into_inner());
        change(async move {
            let app = pods
                .add_app(
                    pods.pod(&request.pod_sandbox_id)?,
                    requests::app_config(request)?,
                )
                .await?;
            Ok(CreateContainerResponse {
                container_id: app.id.clone(),
            })
        })
        .await
    }

    async fn start_container(
        &self,
        request: Request<StartContainerRequest>,
    ) -> Answer<StartContainerResponse> {
        let pods = self.pods.clone();
        change(async move {
            pods.start_app(&pods.app(&request.get_ref().container_id)?)
                .await?;
            Ok(StartContainerResponse {})
        })
        .await
    }

    async fn stop_container(
        &self,
        request: Request<StopContainerRequest>,
    ) -> Answer<StopContainerResponse> {
        let (pods, caller, request) = (self.pods.clone(), caller(&request), request.into_inner());
        change(async move {
            if let Some(app) = pods.find_app(&request.container_id)? {
                let grace = seconds(request.timeout).unwrap_or_default();
                app.log_stop_request(&caller, grace);
                pods.stop_app(&app, grace).await?;
            }
            Ok(StopContainerResponse {})
        })
        .await
    }

    async fn remove_container(
        &self,
        request: Request<RemoveContainerRequest>,
    ) -> Answer<RemoveContainerResponse> {
        let (pods, caller) = (self.pods.clone(), caller(&request));
        change(async move {
            if let Some(app) = pods.find_app(&request.get_ref().container_id)? {
                app.log_stop_request(&caller, Duration::ZERO);
                pods.remove_app(&app).await?;
            }
            Ok(RemoveContainerResponse {})
        })
        .await
    }

    async fn container_status(
        &self,
        request: Request<ContainerStatusRequest>,
    ) -> Answer<ContainerStatusResponse> {
        let request = request.into_inner();
        answer(
            self.pods
                .app(&request.container_id)
                .map(|app| ContainerStatusResponse {
                    status: Some(containers::status(&app)),
                    info: if request.verbose {
                        inspect::app(&self.pods, &app)
                    } else {
                        Default::default()
                    },
                }),
        )
    }

    async fn list_containers(
        &self,
        request: Request<ListContainersRequest>,
    ) -> Answer<ListContainersResponse> {
        answer(Ok(ListContainersResponse {
            containers: containers::list(&self.pods, request.into_inner().filter),
        }))
    }

    async fn stream_containers(
        &self,
        request: Request<StreamContainersRequest>,
    ) -> Answer<Self::StreamContainersStream> {
        let listed = containers::list(&self.pods, request.into_inner().filter);
        in_batches(Ok(listed), |containers| StreamContainersResponse {
            containers,
        })
    }

    async fn update_container_resources(
        &self,
        request: Request<UpdateContainerResourcesRequest>,
    ) -> Answer<UpdateContainerResourcesResponse> {
        let (pods, request) = (self.pods.clone(), request.into_inner());
        change(async move {
            let patch = requests::resources(request.linux.unwrap_or_default());
            pods.resize_app(&*pods.app(&request.container_id)?, &patch)
                .await?;
            Ok(UpdateContainerResourcesResponse {})
        })
        .await
    }

    async fn reopen_container_log(
        &self,
        request: Request<ReopenContainerLogRequest>,
    ) -> Answer<ReopenContainerLogResponse> {
        let reopen = async {
            self.pods
                .reopen_log(&*self.pods.app(&request.get_ref().container_id)?)
                .await
        };
        answer(reopen.await.map(|()| ReopenContainerLogResponse {}))
    }

    async fn exec_sync(&self, request: Request<ExecSyncRequest>) -> Answer<ExecSyncResponse> {
        let ExecSyncRequest {
            container_id,
            cmd,
            timeout,
        } = request.into_inner();
        let run = async {
            self.pods
                .run_command(
                    &*self.pods.app(&container_id)?,
                    cmd,
                    seconds(timeout),
                    self.exec_sync_awaits_output,
                )
                .await
        };
        answer(run.await.map(|it| ExecSyncResponse {
            stdout: it.stdout,
            stderr: it.stderr,
            exit_code: it.exit_code,
        }))
    }

    async fn container_stats(
        &self,
        request: Request<ContainerStatsRequest>,
    ) -> Answer<ContainerStatsResponse> {
        let read = async {
            stats::of_apps(
                &self.pods,
                vec![self.pods.app(&request.get_ref().container_id)?],
            )
            .await
        };
        answer(
            read.await
                .map(|mut stats| ContainerStatsResponse { stats: stats.pop() }),
        )
    }

    async fn list_container_stats(
        &self,
        request: Request<ListContainerStatsRequest>,
    ) -> Answer<ListContainerStatsResponse> {
        answer(
            stats::list(&self.pods, request.into_inner().filter)
                .await
                .map(|stats| ListContainerStatsResponse { stats }),
        )
    }

    async fn stream_container_stats(
        &self,
        request: Request<StreamContainerStatsRequest>,
    ) -> Answer<Self::StreamContainerStatsStream> {
        let listed = stats::list(&self.pods, request.into_inner().filter).await;
        in_batches(listed, |container_stats| StreamContainerStatsResponse {
            container_stats,
        })
    }

    async fn exec(&self, request: Request<ExecRequest>) -> Answer<ExecResponse> {
        let purpose = streams::exec(&self.pods, request.into_inner());
        answer(
            purpose
                .and_then(|purpose| self.streams.offer(purpose))
                .map(|url| ExecResponse { url }),
        )
    }

    async fn attach(&self, request: Request<AttachRequest>) -> Answer<AttachResponse> {
        let purpose = streams::attach(&self.pods, request.into_inner());
        answer(
            purpose
                .and_then(|purpose| self.streams.offer(purpose))
                .map(|url| AttachResponse { url }),
        )
    }

    async fn port_forward(
        &self,
        request: Request<PortForwardRequest>,
    ) -> Answer<PortForwardResponse> {
        let purpose = streams::forward(&self.pods, request.into_inner());
        answer(
            purpose
                .and_then(|purpose| self.streams.offer(purpose))
                .map(|url| PortForwardResponse { url }),
        )
    }

    async fn pod_sandbox_stats(
        &self,
        request: Request<PodSandboxStatsRequest>,
    ) -> Answer<PodSandboxStatsResponse> {
        let read = async {
            stats::of_pods(
                &self.pods,
                vec![self.pods.pod(&request.get_ref().pod_sandbox_id)?],
            )
            .await
        };
        answer(
            read.await
                .map(|mut stats| PodSandboxStatsResponse { stats: stats.pop() }),
        )
    }

    async fn list_pod_sandbox_stats(
        &self,
        request: Request<ListPodSandboxStatsRequest>,
    ) -> Answer<ListPodSandboxStatsResponse> {
        let listed = stats::list_pods(&self.pods, request.into_inner().filter).await;
        answer(listed.map(|stats| ListPodSandboxStatsResponse { stats }))
    }

    async fn stream_pod_sandbox_stats(
        &self,
        request: Request<StreamPodSandboxStatsRequest>,
    ) -> Answer<Self::StreamPodSandboxStatsStream> {
        let listed = stats::list_pods(&self.pods, request.into_inner().filter).await;
        in_batches(listed, |pod_sandbox_stats| StreamPodSandboxStatsResponse {
            pod_sandbox_stats,
        })
    }

    async fn list_metric_descriptors(
        &self,
        _: Request<ListMetricDescriptorsRequest>,
    ) -> Answer<ListMetricDescriptorsResponse> {
        answer(Ok(ListMetricDescriptorsResponse {
            descriptors: metrics::descriptors(),
        }))
    }

    async fn list_pod_sandbox_metrics(
        &self,
        _: Request<ListPodSandboxMetricsRequest>,
    ) -> Answer<ListPodSandboxMetricsResponse> {
        answer(
            metrics::list(&self.pods)
                .await
                .map(|pod_metrics| ListPodSandboxMetricsResponse { pod_metrics }),
        )
    }

    async fn stream_pod_sandbox_metrics(
        &self,
        _: Request<StreamPodSandboxMetricsRequest>,
    ) -> Answer<Self::StreamPodSandboxMetricsStream> {
        in_batches(metrics::list(&self.pods).await, |pod_sandbox_metrics| {
            StreamPodSandboxMetricsResponse {
                pod_sandbox_metrics,
            }
        })
    }

    async fn get_container_events(
        &self,
        _: Request<GetEventsRequest>,
    ) -> Answer<Self::GetContainerEventsStream> {
        answer(Ok(events::stream(&self.pods)))
    }

    async fn checkpoint_container(
        &self,
        _: Request<CheckpointContainerRequest>,
    ) -> Answer<CheckpointContainerResponse> {
        unsupported("checkpoints")
    }

    async fn checkpoint_pod(
        &self,
        _: Request<CheckpointPodRequest>,
    ) -> Answer<CheckpointPodResponse> {
        unsupported("checkpoints")
    }

    async fn restore_pod(&self, _: Request<RestorePodRequest>) -> Answer<RestorePodResponse> {
        unsupported("checkpoints")
    }
}

fn seconds(seconds: i64) -> Option<Duration> {
    u64::try_from(seconds)
        .ok()
        .filter(|seconds| *seconds > 0)
        .map(Duration::from_secs)
}

fn unsupported<T>(feature: &str) -> Answer<T> {
    Err(Status::unimplemented(format!(
        "nacelle does not support {feature}"
    )))
}
