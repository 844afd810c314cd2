//! Implements the admin API, with one short method for each call.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures_util::future::try_join_all;
use tonic::{Request, Streaming};

use super::api::admin_server::Admin;
use super::api::*;
use super::history::History;
use super::{attempts, images, inspection, named_volumes, requests, session, view, volumes};
use crate::grpc::{self, Answer, Stream, answer, change};
use crate::services::Services;
use crate::support::{blocking, disk};

/// Answers the admin API's calls on behalf of the daemon's pods and images.
pub struct Service {
    pub services: Arc<Services>,
    pub history: Arc<History>,
}

impl Service {
    /// Gives `work` the services and the request, and runs it to its end even if the caller goes away.
    async fn change<R, T: Send + 'static, F>(
        &self,
        request: Request<R>,
        work: impl FnOnce(Arc<Services>, R) -> F,
    ) -> Answer<T>
    where
        F: Future<Output = anyhow::Result<T>> + Send + 'static,
    {
        change(work(self.services.clone(), request.into_inner())).await
    }
}

#[tonic::async_trait]
impl Admin for Service {
    type WatchStream = Stream<Event>;
    type WatchSinceStream = Stream<Event>;
    type ConnectStream = Stream<Output>;

    async fn list(&self, request: Request<ListRequest>) -> Answer<PodList> {
        self.change(request, |services, asked| {
            blocking(move || Ok(list_pods(&services, asked.with_usage)))
        })
        .await
    }

    async fn inspect(&self, request: Request<Id>) -> Answer<Json> {
        self.change(request, |services, Id { id }| {
            blocking(move || {
                let description = match services.index.find_app(&id)? {
                    Some(app) => app.inspect()?,
                    None => services.index.pod(&id)?.inspect(),
                };
                let text = description.to_string();
                Ok(Json { text })
            })
        })
        .await
    }

    async fn watch(&self, _: Request<Empty>) -> Answer<Self::WatchStream> {
        let events = grpc::events(&self.services.events, |event| Some(view::event(event)));
        answer(Ok(events))
    }

    async fn watch_since(&self, request: Request<Replay>) -> Answer<Self::WatchSinceStream> {
        let history = self.history.clone();
        self.change(request, |services, asked| {
            blocking(move || Ok(history.replay(&services, asked)))
        })
        .await
    }

    async fn measure_pod(&self, request: Request<Id>) -> Answer<PodDisk> {
        self.change(request, inspection::measure_pod).await
    }

    async fn copy(&self, request: Request<CopyRequest>) -> Answer<Copied> {
        let cancel = tokio_util::sync::CancellationToken::new();
        let _when_the_caller_goes = cancel.clone().drop_guard();
        self.change(request, |services, asked| {
            inspection::copy(services, asked, cancel)
        })
        .await
    }

    async fn add_debugger(&self, request: Request<NewDebugger>) -> Answer<Debugger> {
        self.change(request, inspection::add_debugger).await
    }

    async fn run_pod(&self, request: Request<NewPod>) -> Answer<Id> {
        self.change(request, |services, asked| async move {
            let pod = services.pods.run(requests::pod(asked)?).await?;
            Ok(Id { id: pod.id.clone() })
        })
        .await
    }

    async fn stop_pod(&self, request: Request<Stop>) -> Answer<Empty> {
        let caller = grpc::caller(&request);
        self.change(request, |services, Stop { id, grace_seconds }| async move {
            let pod = services.index.pod(&id)?;
            let grace = Duration::from_secs(grace_seconds.into());
            pod.note_stop_request(&caller, grace);

            // A failure is ignored, since stopping the pod also ends an app that would not stop.
            let _ = try_join_all(pod.apps().iter().map(|app| app.stop(grace))).await;
            services.pods.stop(&pod).await?;
            Ok(Empty {})
        })
        .await
    }

    async fn remove_pod(&self, request: Request<Removal>) -> Answer<Lines> {
        let caller = grpc::caller(&request);
        self.change(request, |services, asked| async move {
            let pod = services.index.pod(&asked.id)?;
            pod.note_stop_request(&caller, Duration::ZERO);

            let lines = if asked.abandon_network {
                services.pods.stop_abandoning_network(&pod).await?
            } else {
                Vec::new()
            };
            services.pods.remove(&pod).await?;
            Ok(Lines { lines })
        })
        .await
    }

    async fn shape(&self, request: Request<Shaping>) -> Answer<Empty> {
        self.change(request, |services, asked| {
            blocking(move || {
                let pod = services.index.pod(&asked.id)?;
                services.pods.shape(&pod, &requests::shape(&asked)?)?;
                Ok(Empty {})
            })
        })
        .await
    }

    async fn add_app(&self, request: Request<NewApp>) -> Answer<Id> {
        self.change(request, |services, asked| async move {
            let pod = services.index.pod(&asked.pod_id)?;
            let config = volumes::app_config(&services, &pod, asked).await?;
            let app = services.apps.create(pod, config).await?;
            Ok(Id { id: app.id.clone() })
        })
        .await
    }

    async fn start_app(&self, request: Request<Id>) -> Answer<Empty> {
        self.change(request, |services, Id { id }| async move {
            let app = services.index.app(&id)?;
            volumes::bind_sub_paths(&app).await?;
            services.apps.start(&app).await?;
            Ok(Empty {})
        })
        .await
    }

    async fn stop_app(&self, request: Request<Stop>) -> Answer<Empty> {
        let caller = grpc::caller(&request);
        self.change(request, |services, Stop { id, grace_seconds }| async move {
            let app = services.index.app(&id)?;
            let grace = Duration::from_secs(grace_seconds.into());
            app.note_stop_request(&caller, grace);
            services.apps.stop(&app, grace).await?;
            Ok(Empty {})
        })
        .await
    }

    async fn signal_app(&self, request: Request<Signal>) -> Answer<Empty> {
        let caller = grpc::caller(&request);
        self.change(request, |services, Signal { id, signal }| async move {
            let app = services.index.app(&id)?;
            let Some(number) = crate::bundle::signal::parse(&signal) else {
                protocol::bail_with_code!(InvalidArgument, "there is no signal {signal:?}");
            };
            let action = || format!("signal {app}");
            app.expect_running().with_context(action)?;
            app.note_signal(&caller, number);
            app.signal(number).await.with_context(action)?;
            Ok(Empty {})
        })
        .await
    }

    async fn remove_app(&self, request: Request<Id>) -> Answer<Empty> {
        let caller = grpc::caller(&request);
        self.change(request, |services, Id { id }| async move {
            let app = services.index.app(&id)?;
            app.note_stop_request(&caller, Duration::ZERO);
            services.apps.remove(&app).await?;
            Ok(Empty {})
        })
        .await
    }

    async fn get_pod(&self, request: Request<Id>) -> Answer<Pod> {
        self.change(request, |services, Id { id }| {
            blocking(move || Ok(view::live_pod(&services, &*services.index.pod(&id)?, false)))
        })
        .await
    }

    async fn locate_pod(&self, request: Request<Id>) -> Answer<Directory> {
        let pod = self.services.index.pod(&request.get_ref().id);
        answer(pod.map(|pod| Directory {
            path: disk::to_text(pod.directory()),
        }))
    }

    async fn resume_pod(&self, request: Request<Id>) -> Answer<Empty> {
        self.change(request, |services, Id { id }| async move {
            services.pods.resume(&services.index.pod(&id)?).await?;
            Ok(Empty {})
        })
        .await
    }

    async fn renew_app(&self, request: Request<Renewal>) -> Answer<Id> {
        self.change(request, attempts::renew).await
    }

    async fn make_pod_volume(&self, request: Request<PodVolume>) -> Answer<Empty> {
        self.change(request, |services, asked| {
            blocking(move || volumes::make(&services, &asked).map(|()| Empty {}))
        })
        .await
    }

    async fn list_volumes(&self, request: Request<Empty>) -> Answer<VolumeList> {
        self.change(request, |services, _| {
            blocking(move || named_volumes::list(&services))
        })
        .await
    }

    async fn remove_volume(&self, request: Request<VolumeName>) -> Answer<Empty> {
        self.change(request, |services, VolumeName { name }| {
            blocking(move || named_volumes::remove(&services, &name).map(|()| Empty {}))
        })
        .await
    }

    async fn connect(&self, request: Request<Streaming<Input>>) -> Answer<Self::ConnectStream> {
        self.change(request, session::open).await
    }

    async fn list_images(&self, request: Request<ImageName>) -> Answer<ImageList> {
        answer(images::list(&self.services, &request.get_ref().name))
    }

    /// Unlike other changes, a pull stops when its caller goes away.
    async fn pull(&self, request: Request<PullRequest>) -> Answer<Image> {
        answer(images::pull(&self.services, request.into_inner()).await)
    }

    async fn list_pulls(&self, _: Request<Empty>) -> Answer<PullList> {
        let under_way = self.services.images.pulls();
        let pulls = under_way
            .iter()
            .map(|pull| images::progress(pull))
            .collect();
        answer(Ok(PullList { pulls }))
    }

    async fn remove_image(&self, request: Request<ImageName>) -> Answer<Empty> {
        self.change(request, |services, ImageName { name }| async move {
            // Look the image up first, so that an unknown name is an error.
            services.images.get(&name)?;
            services.images.clone().remove(name).await?;
            Ok(Empty {})
        })
        .await
    }

    async fn tag_image(&self, request: Request<Tagging>) -> Answer<Empty> {
        self.change(request, |services, Tagging { image, tag }| {
            blocking(move || services.images.tag(&image, &tag).map(|()| Empty {}))
        })
        .await
    }

    async fn untag_image(&self, request: Request<ImageName>) -> Answer<Empty> {
        self.change(request, |services, ImageName { name }| {
            blocking(move || services.images.untag(&name).map(|()| Empty {}))
        })
        .await
    }

    async fn pin(&self, request: Request<Pinning>) -> Answer<Empty> {
        self.change(request, |services, Pinning { name, pinned }| {
            blocking(move || services.images.pin(&name, pinned).map(|()| Empty {}))
        })
        .await
    }

    async fn verify(&self, request: Request<Empty>) -> Answer<Lines> {
        self.change(request, |services, _| {
            blocking(move || services.images.verify().map(|lines| Lines { lines }))
        })
        .await
    }

    async fn import(&self, request: Request<Transfer>) -> Answer<ImageList> {
        self.change(request, images::import).await
    }

    async fn export(&self, request: Request<Transfer>) -> Answer<Empty> {
        self.change(request, images::export).await
    }
}

fn list_pods(services: &Services, with_usage: bool) -> PodList {
    let views = services
        .index
        .pods()
        .iter()
        .map(|pod| view::live_pod(services, pod, with_usage))
        .collect();
    let setbacks = services.setbacks.list();
    PodList {
        pods: views,
        setbacks: setbacks.into_iter().map(view::setback).collect(),
    }
}
