//! One short method for each call.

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

pub struct Service {
    pub pods: Arc<Pods>,
}

impl Service {
    /// `work` gets the pods and the request, and runs to its end whatever becomes of the caller.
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
            blocking(move || {
                Ok(PodList {
                    pods: pods
                        .pods()
                        .iter()
                        .map(|pod| view::live_pod(&pods, pod, asked.with_usage))
                        .collect(),
                })
            })
        })
        .await
    }

    async fn inspect(&self, request: Request<Id>) -> Answer<Json> {
        self.change(request, |pods, Id { id }| {
            blocking(move || {
                Ok(Json {
                    text: pods.inspect(&id)?.to_string(),
                })
            })
        })
        .await
    }

    async fn watch(&self, _: Request<Empty>) -> Answer<Self::WatchStream> {
        answer(Ok(grpc::events(&self.pods, |event| {
            Some(view::event(event))
        })))
    }

    async fn run_pod(&self, request: Request<NewPod>) -> Answer<Id> {
        self.change(request, |pods, asked| async move {
            Ok(Id {
                id: pods.run(requests::pod(asked)?).await?.id.clone(),
            })
        })
        .await
    }

    async fn stop_pod(&self, request: Request<Stop>) -> Answer<Empty> {
        let caller = grpc::caller(&request);
        self.change(request, |pods, Stop { id, grace_seconds }| async move {
            let (pod, grace) = (pods.pod(&id)?, Duration::from_secs(grace_seconds.into()));
            pod.log_stop_request(&caller, grace);
            // An app that will not stop goes with the pod.
            let _ = try_join_all(pod.apps().iter().map(|app| pods.stop_app(app, grace))).await;
            pods.stop_pod(&pod).await.map(|()| Empty {})
        })
        .await
    }

    async fn remove_pod(&self, request: Request<Removal>) -> Answer<Lines> {
        let caller = grpc::caller(&request);
        self.change(
            request,
            |pods,
             Removal {
                 id,
                 abandon_network,
             }| async move {
                let pod = pods.pod(&id)?;
                pod.log_stop_request(&caller, Duration::ZERO);
                let lines = if abandon_network {
                    pods.stop_pod_regardless(&pod).await?
                } else {
                    Vec::new()
                };
                pods.remove_pod(&pod).await.map(|()| Lines { lines })
            },
        )
        .await
    }

    async fn shape(&self, request: Request<Shaping>) -> Answer<Empty> {
        self.change(request, |pods, asked| {
            blocking(move || {
                pods.shape(&*pods.pod(&asked.id)?, &requests::shape(&asked)?)
                    .map(|()| Empty {})
            })
        })
        .await
    }

    async fn add_app(&self, request: Request<NewApp>) -> Answer<Id> {
        self.change(request, |pods, asked| async move {
            let pod = pods.pod(&asked.pod_id)?;
            let config = requests::app(asked, &pod.config)?;
            Ok(Id {
                id: pods.add_app(pod, config).await?.id.clone(),
            })
        })
        .await
    }

    async fn start_app(&self, request: Request<Id>) -> Answer<Empty> {
        self.change(request, |pods, Id { id }| async move {
            pods.start_app(&pods.app(&id)?).await.map(|()| Empty {})
        })
        .await
    }

    async fn stop_app(&self, request: Request<Stop>) -> Answer<Empty> {
        let caller = grpc::caller(&request);
        self.change(request, |pods, Stop { id, grace_seconds }| async move {
            let (app, grace) = (pods.app(&id)?, Duration::from_secs(grace_seconds.into()));
            app.log_stop_request(&caller, grace);
            pods.stop_app(&app, grace).await.map(|()| Empty {})
        })
        .await
    }

    async fn remove_app(&self, request: Request<Id>) -> Answer<Empty> {
        let caller = grpc::caller(&request);
        self.change(request, |pods, Id { id }| async move {
            let app = pods.app(&id)?;
            app.log_stop_request(&caller, Duration::ZERO);
            pods.remove_app(&app).await.map(|()| Empty {})
        })
        .await
    }

    async fn connect(&self, request: Request<Streaming<Input>>) -> Answer<Self::ConnectStream> {
        self.change(request, session::open).await
    }

    async fn list_images(&self, request: Request<ImageName>) -> Answer<ImageList> {
        answer(images::list(&self.pods, &request.get_ref().name))
    }

    /// Unlike other changes, it stops when its caller goes.
    async fn pull(&self, request: Request<PullRequest>) -> Answer<Image> {
        answer(images::pull(&self.pods, request.into_inner()).await)
    }

    async fn list_pulls(&self, _: Request<Empty>) -> Answer<PullList> {
        answer(Ok(PullList {
            pulls: self
                .pods
                .images
                .pulls()
                .iter()
                .map(|pull| images::progress(pull))
                .collect(),
        }))
    }

    async fn remove_image(&self, request: Request<ImageName>) -> Answer<Empty> {
        self.change(request, |pods, ImageName { name }| async move {
            pods.images.get(&name)?;
            pods.images.clone().remove(name).await.map(|()| Empty {})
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
