//! Implements the admin API, with one short method for each call.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use tonic::{Request, Streaming};

use super::api::admin_server::Admin;
use super::api::*;
use super::{images, requests, session, view};
use crate::grpc::{self, Answer, Stream, answer, change};
use crate::pod::Pods;
use crate::support::blocking;

/// Answers the admin API's calls on behalf of the daemon's pods and images.
pub struct Service {
    pub pods: Arc<Pods>,
}

impl Service {
    /// Gives `work` the pods and the request, and runs it to its end even if the caller goes away.
    async fn change<R, T: Send + 'static, F>(
        &self,
        request: Request<R>,
        work: impl FnOnce(Arc<Pods>, R) -> F,
    ) -> Answer<T>
    where
        F: Future<Output = anyhow::Result<T>> + Send + 'static,
    {
        change(work(self.pods.clone(), request.into_inner())).await
    }
}

#[tonic::async_trait]
impl Admin for Service {
    type WatchStream = Stream<Event>;
    type ConnectStream = Stream<Output>;

    async fn list(&self, request: Request<ListRequest>) -> Answer<PodList> {
        self.change(request, |pods, asked| {
            blocking(move || Ok(list_pods(&pods, asked.with_usage)))
        })
        .await
    }

    async fn inspect(&self, request: Request<Id>) -> Answer<Json> {
        self.change(request, |pods, Id { id }| {
            blocking(move || {
                let text = pods.inspect(&id)?.to_string();
                Ok(Json { text })
            })
        })
        .await
    }

    async fn watch(&self, _: Request<Empty>) -> Answer<Self::WatchStream> {
        let events = grpc::events(&self.pods, |event| Some(view::event(event)));
        answer(Ok(events))
    }

    async fn run_pod(&self, request: Request<NewPod>) -> Answer<Id> {
        self.change(request, |pods, asked| async move {
            let pod = pods.run(requests::pod(asked)?).await?;
            Ok(Id { id: pod.id.clone() })
        })
        .await
    }

    async fn stop_pod(&self, request: Request<Stop>) -> Answer<Empty> {
        let caller = grpc::caller(&request);
        self.change(request, |pods, Stop { id, grace_seconds }| async move {
            let pod = pods.pod(&id)?;
            let grace = Duration::from_secs(grace_seconds.into());
            pod.log_stop_request(&caller, grace);

            // A failure is ignored, since stopping the pod also ends an app that would not stop.
            let _ = try_join_all(pod.apps().iter().map(|app| pods.stop_app(app, grace))).await;
            pods.stop_pod(&pod).await?;
            Ok(Empty {})
        })
        .await
    }

    async fn remove_pod(&self, request: Request<Removal>) -> Answer<Lines> {
        let caller = grpc::caller(&request);
        self.change(request, |pods, asked| async move {
            let pod = pods.pod(&asked.id)?;
            pod.log_stop_request(&caller, Duration::ZERO);

            let lines = if asked.abandon_network {
                pods.stop_pod_regardless(&pod).await?
            } else {
                Vec::new()
            };
            pods.remove_pod(&pod).await?;
            Ok(Lines { lines })
        })
        .await
    }

    async fn shape(&self, request: Request<Shaping>) -> Answer<Empty> {
        self.change(request, |pods, asked| {
            blocking(move || {
                let pod = pods.pod(&asked.id)?;
                pods.shape(&pod, &requests::shape(&asked)?)?;
                Ok(Empty {})
            })
        })
        .await
    }

    async fn add_app(&self, request: Request<NewApp>) -> Answer<Id> {
        self.change(request, |pods, asked| async move {
            let pod = pods.pod(&asked.pod_id)?;
            let config = requests::app(asked, &pod.config)?;
            let app = pods.add_app(pod, config).await?;
            Ok(Id { id: app.id.clone() })
        })
        .await
    }

    async fn start_app(&self, request: Request<Id>) -> Answer<Empty> {
        self.change(request, |pods, Id { id }| async move {
            let app = pods.app(&id)?;
            pods.start_app(&app).await?;
            Ok(Empty {})
        })
        .await
    }

    async fn stop_app(&self, request: Request<Stop>) -> Answer<Empty> {
        let caller = grpc::caller(&request);
        self.change(request, |pods, Stop { id, grace_seconds }| async move {
            let app = pods.app(&id)?;
            let grace = Duration::from_secs(grace_seconds.into());
            app.log_stop_request(&caller, grace);
            pods.stop_app(&app, grace).await?;
            Ok(Empty {})
        })
        .await
    }

    async fn remove_app(&self, request: Request<Id>) -> Answer<Empty> {
        let caller = grpc::caller(&request);
        self.change(request, |pods, Id { id }| async move {
            let app = pods.app(&id)?;
            app.log_stop_request(&caller, Duration::ZERO);
            pods.remove_app(&app).await?;
            Ok(Empty {})
        })
        .await
    }

    async fn connect(&self, request: Request<Streaming<Input>>) -> Answer<Self::ConnectStream> {
        self.change(request, session::open).await
    }

    async fn list_images(&self, request: Request<ImageName>) -> Answer<ImageList> {
        answer(images::list(&self.pods, &request.get_ref().name))
    }

    /// Unlike other changes, a pull stops when its caller goes away.
    async fn pull(&self, request: Request<PullRequest>) -> Answer<Image> {
        answer(images::pull(&self.pods, request.into_inner()).await)
    }

    async fn list_pulls(&self, _: Request<Empty>) -> Answer<PullList> {
        let under_way = self.pods.images.pulls();
        let pulls = under_way
            .iter()
            .map(|pull| images::progress(pull))
            .collect();
        answer(Ok(PullList { pulls }))
    }

    async fn remove_image(&self, request: Request<ImageName>) -> Answer<Empty> {
        self.change(request, |pods, ImageName { name }| async move {
            // Look the image up first, so that an unknown name is an error.
            pods.images.get(&name)?;
            pods.images.clone().remove(name).await?;
            Ok(Empty {})
        })
        .await
    }

    async fn pin(&self, request: Request<Pinning>) -> Answer<Empty> {
        self.change(request, |pods, Pinning { name, pinned }| {
            blocking(move || pods.images.pin(&name, pinned).map(|()| Empty {}))
        })
        .await
    }

    async fn verify(&self, request: Request<Empty>) -> Answer<Lines> {
        self.change(request, |pods, _| {
            blocking(move || pods.images.verify().map(|lines| Lines { lines }))
        })
        .await
    }

    async fn import(&self, request: Request<Transfer>) -> Answer<ImageList> {
        self.change(request, |pods, asked| {
            blocking(move || images::import(&pods, &asked))
        })
        .await
    }

    async fn export(&self, request: Request<Transfer>) -> Answer<Empty> {
        self.change(request, |pods, asked| {
            blocking(move || images::export(&pods, &asked).map(|()| Empty {}))
        })
        .await
    }
}

fn list_pods(pods: &Pods, with_usage: bool) -> PodList {
    let views = pods
        .pods()
        .iter()
        .map(|pod| view::live_pod(pods, pod, with_usage))
        .collect();
    PodList { pods: views }
}
