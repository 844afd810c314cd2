//! CRI's runtime service: one short method for each call.

use std::sync::Arc;
use std::time::Duration;

use tonic::Request;

use super::api::runtime_service_server::RuntimeService;
use super::api::*;
use super::{
    Answer, Stream, answer, change, containers, events, in_batches, inspect, metrics, node,
    requests, sandboxes, stats, streams, unsupported,
};
use crate::grpc::{caller, to_status};
use crate::pod::PodLimits;
use crate::pod::Step;
use crate::services::Services;
use crate::support::blocking;

/// Answers CRI's calls about pods and apps.
pub struct Service {
    pub services: Arc<Services>,
    pub streams: Arc<crate::stream::Server>,
    /// Whether `ExecSync` lasts until the command's background children have closed its output.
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
        answer(node::status(self.services.clone()).await)
    }

    async fn runtime_config(
        &self,
        _: Request<RuntimeConfigRequest>,
    ) -> Answer<RuntimeConfigResponse> {
        answer(Ok(node::config(&self.services)))
    }

    async fn update_runtime_config(
        &self,
        request: Request<UpdateRuntimeConfigRequest>,
    ) -> Answer<UpdateRuntimeConfigResponse> {
        let services = self.services.clone();
        let config = request.into_inner().runtime_config.unwrap_or_default();
        let cidrs = config.network_config.unwrap_or_default().pod_cidr;
        change(blocking(move || {
            if !cidrs.is_empty() {
                services.cni.set_pod_cidrs(&cidrs)?;
            }
            Ok(UpdateRuntimeConfigResponse {})
        }))
        .await
    }

    async fn run_pod_sandbox(
        &self,
        request: Request<RunPodSandboxRequest>,
    ) -> Answer<RunPodSandboxResponse> {
        let services = self.services.clone();
        change(async move {
            let config = requests::pod_config(request.into_inner())?;
            let name = config.name.clone();
            let start = services.pods.run(config);
            let pod = services
                .setbacks
                .track(&name, Step::StartPod, start)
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
        let services = self.services.clone();
        let caller = caller(&request);
        change(async move {
            if let Some(pod) = services.index.find_pod(&request.get_ref().pod_sandbox_id)? {
                pod.note_stop_request(&caller, Duration::ZERO);
                services.pods.stop(&pod).await?;
            }
            Ok(StopPodSandboxResponse {})
        })
        .await
    }

    async fn remove_pod_sandbox(
        &self,
        request: Request<RemovePodSandboxRequest>,
    ) -> Answer<RemovePodSandboxResponse> {
        let services = self.services.clone();
        let caller = caller(&request);
        change(async move {
            if let Some(pod) = services.index.find_pod(&request.get_ref().pod_sandbox_id)? {
                pod.note_stop_request(&caller, Duration::ZERO);
                services.pods.remove(&pod).await?;
                services.setbacks.forget(&pod.config.name);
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
        let pod = self
            .services
            .index
            .pod(&request.pod_sandbox_id)
            .map_err(to_status)?;
        let mut response = PodSandboxStatusResponse {
            status: Some(sandboxes::status(&pod)),
            ..Default::default()
        };
        if request.verbose {
            let info = blocking(move || Ok(inspect::pod(&pod)));
            response.info = info.await.map_err(to_status)?;
        }
        answer(Ok(response))
    }

    async fn list_pod_sandbox(
        &self,
        request: Request<ListPodSandboxRequest>,
    ) -> Answer<ListPodSandboxResponse> {
        answer(Ok(ListPodSandboxResponse {
            items: sandboxes::list(&self.services.index, request.into_inner().filter),
        }))
    }

    async fn stream_pod_sandboxes(
        &self,
        request: Request<StreamPodSandboxesRequest>,
    ) -> Answer<Self::StreamPodSandboxesStream> {
        let listed = sandboxes::list(&self.services.index, request.into_inner().filter);
        in_batches(Ok(listed), |pod_sandboxes| StreamPodSandboxesResponse {
            pod_sandboxes,
        })
    }

    async fn update_pod_sandbox_resources(
        &self,
        request: Request<UpdatePodSandboxResourcesRequest>,
    ) -> Answer<UpdatePodSandboxResourcesResponse> {
        let services = self.services.clone();
        let request = request.into_inner();
        change(async move {
            let pod = services.index.pod(&request.pod_sandbox_id)?;
            let limits = PodLimits {
                resources: requests::new_resources(request.resources.unwrap_or_default())?,
                overhead: requests::new_resources(request.overhead.unwrap_or_default())?,
            };
            services.pods.resize(&pod, limits).await?;
            Ok(UpdatePodSandboxResourcesResponse {})
        })
        .await
    }

    async fn create_container(
        &self,
        request: Request<CreateContainerRequest>,
    ) -> Answer<CreateContainerResponse> {
        let services = self.services.clone();
        let request = request.into_inner();
        change(async move {
            let pod = services.index.pod(&request.pod_sandbox_id)?;
            let config = requests::app_config(request)?;
            let (name, step) = (
                pod.config.name.clone(),
                Step::CreateApp(config.name.name.clone()),
            );
            let creation = services.apps.create(pod, config);
            let app = services.setbacks.track(&name, step, creation).await?;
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
        let services = self.services.clone();
        change(async move {
            let app = services.index.app(&request.get_ref().container_id)?;
            services.apps.start(&app).await?;
            Ok(StartContainerResponse {})
        })
        .await
    }

    async fn stop_container(
        &self,
        request: Request<StopContainerRequest>,
    ) -> Answer<StopContainerResponse> {
        let services = self.services.clone();
        let caller = caller(&request);
        let request = request.into_inner();
        change(async move {
            if let Some(app) = services.index.find_app(&request.container_id)? {
                let grace = seconds(request.timeout).unwrap_or_default();
                app.note_stop_request(&caller, grace);
                services.apps.stop(&app, grace).await?;
            }
            Ok(StopContainerResponse {})
        })
        .await
    }

    async fn remove_container(
        &self,
        request: Request<RemoveContainerRequest>,
    ) -> Answer<RemoveContainerResponse> {
        let services = self.services.clone();
        let caller = caller(&request);
        change(async move {
            if let Some(app) = services.index.find_app(&request.get_ref().container_id)? {
                app.note_stop_request(&caller, Duration::ZERO);
                services.apps.remove(&app).await?;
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
        let app = self
            .services
            .index
            .app(&request.container_id)
            .map_err(to_status)?;
        let mut response = ContainerStatusResponse {
            status: Some(containers::status(&app)),
            ..Default::default()
        };
        if request.verbose {
            let services = self.services.clone();
            let info = blocking(move || Ok(inspect::app(&services, &app)));
            response.info = info.await.map_err(to_status)?;
        }
        answer(Ok(response))
    }

    async fn list_containers(
        &self,
        request: Request<ListContainersRequest>,
    ) -> Answer<ListContainersResponse> {
        answer(Ok(ListContainersResponse {
            containers: containers::list(&self.services.index, request.into_inner().filter),
        }))
    }

    async fn stream_containers(
        &self,
        request: Request<StreamContainersRequest>,
    ) -> Answer<Self::StreamContainersStream> {
        let listed = containers::list(&self.services.index, request.into_inner().filter);
        in_batches(Ok(listed), |containers| StreamContainersResponse {
            containers,
        })
    }

    async fn update_container_resources(
        &self,
        request: Request<UpdateContainerResourcesRequest>,
    ) -> Answer<UpdateContainerResourcesResponse> {
        let services = self.services.clone();
        let request = request.into_inner();
        change(async move {
            let patch = requests::new_resources(request.linux.unwrap_or_default())?;
            let app = services.index.app(&request.container_id)?;
            services.apps.resize(&app, &patch).await?;
            Ok(UpdateContainerResourcesResponse {})
        })
        .await
    }

    async fn reopen_container_log(
        &self,
        request: Request<ReopenContainerLogRequest>,
    ) -> Answer<ReopenContainerLogResponse> {
        let id = &request.get_ref().container_id;
        let app = self.services.index.app(id).map_err(to_status)?;
        let reopened = app.reopen_log().await;
        answer(reopened.map(|()| ReopenContainerLogResponse {}))
    }

    async fn exec_sync(&self, request: Request<ExecSyncRequest>) -> Answer<ExecSyncResponse> {
        let ExecSyncRequest {
            container_id,
            cmd,
            timeout,
        } = request.into_inner();
        let app = self.services.index.app(&container_id).map_err(to_status)?;
        let outcome = app
            .run_command(cmd, seconds(timeout), self.exec_sync_awaits_output)
            .await;
        answer(outcome.map(|output| ExecSyncResponse {
            stdout: output.stdout,
            stderr: output.stderr,
            exit_code: output.exit_code,
        }))
    }

    async fn container_stats(
        &self,
        request: Request<ContainerStatsRequest>,
    ) -> Answer<ContainerStatsResponse> {
        let id = &request.get_ref().container_id;
        let app = self.services.index.app(id).map_err(to_status)?;
        let listed = stats::of_apps(&self.services, vec![app]).await;
        answer(listed.map(|mut stats| ContainerStatsResponse { stats: stats.pop() }))
    }

    async fn list_container_stats(
        &self,
        request: Request<ListContainerStatsRequest>,
    ) -> Answer<ListContainerStatsResponse> {
        let listed = stats::list(&self.services, request.into_inner().filter).await;
        answer(listed.map(|stats| ListContainerStatsResponse { stats }))
    }

    async fn stream_container_stats(
        &self,
        request: Request<StreamContainerStatsRequest>,
    ) -> Answer<Self::StreamContainerStatsStream> {
        let listed = stats::list(&self.services, request.into_inner().filter).await;
        in_batches(listed, |container_stats| StreamContainerStatsResponse {
            container_stats,
        })
    }

    async fn exec(&self, request: Request<ExecRequest>) -> Answer<ExecResponse> {
        let asked = streams::exec(&self.services, request.into_inner()).map_err(to_status)?;
        let url = self.streams.url_for(asked);
        answer(url.map(|url| ExecResponse { url }))
    }

    async fn attach(&self, request: Request<AttachRequest>) -> Answer<AttachResponse> {
        let asked = streams::attach(&self.services, request.into_inner()).map_err(to_status)?;
        let url = self.streams.url_for(asked);
        answer(url.map(|url| AttachResponse { url }))
    }

    async fn port_forward(
        &self,
        request: Request<PortForwardRequest>,
    ) -> Answer<PortForwardResponse> {
        let asked = streams::forward(&self.services, request.into_inner()).map_err(to_status)?;
        let url = self.streams.url_for(asked);
        answer(url.map(|url| PortForwardResponse { url }))
    }

    async fn pod_sandbox_stats(
        &self,
        request: Request<PodSandboxStatsRequest>,
    ) -> Answer<PodSandboxStatsResponse> {
        let id = &request.get_ref().pod_sandbox_id;
        let pod = self.services.index.pod(id).map_err(to_status)?;
        let listed = stats::of_pods(&self.services, vec![pod]).await;
        answer(listed.map(|mut stats| PodSandboxStatsResponse { stats: stats.pop() }))
    }

    async fn list_pod_sandbox_stats(
        &self,
        request: Request<ListPodSandboxStatsRequest>,
    ) -> Answer<ListPodSandboxStatsResponse> {
        let listed = stats::list_pods(&self.services, request.into_inner().filter).await;
        answer(listed.map(|stats| ListPodSandboxStatsResponse { stats }))
    }

    async fn stream_pod_sandbox_stats(
        &self,
        request: Request<StreamPodSandboxStatsRequest>,
    ) -> Answer<Self::StreamPodSandboxStatsStream> {
        let listed = stats::list_pods(&self.services, request.into_inner().filter).await;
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
        let listed = metrics::list(&self.services).await;
        answer(listed.map(|pod_metrics| ListPodSandboxMetricsResponse { pod_metrics }))
    }

    async fn stream_pod_sandbox_metrics(
        &self,
        _: Request<StreamPodSandboxMetricsRequest>,
    ) -> Answer<Self::StreamPodSandboxMetricsStream> {
        in_batches(metrics::list(&self.services).await, |pod_sandbox_metrics| {
            StreamPodSandboxMetricsResponse {
                pod_sandbox_metrics,
            }
        })
    }

    async fn get_container_events(
        &self,
        _: Request<GetEventsRequest>,
    ) -> Answer<Self::GetContainerEventsStream> {
        answer(Ok(events::stream(&self.services.events)))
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

/// Converts one of CRI's timeouts. Returns `None` if it is zero or negative.
fn seconds(seconds: i64) -> Option<Duration> {
    if seconds > 0 {
        Some(Duration::from_secs(seconds.unsigned_abs()))
    } else {
        None
    }
}
