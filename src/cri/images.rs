//! CRI's image service.

use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};
use tonic::Request;

use super::api::image_service_server::ImageService;
use super::{Answer, Stream, answer, api, change, in_batches, stats};
use crate::image::{Credentials, Images, Listed, Principal, Shares};

pub struct Service(pub Arc<Images>);

#[tonic::async_trait]
impl ImageService for Service {
    type StreamImagesStream = Stream<api::StreamImagesResponse>;

    async fn list_images(
        &self,
        request: Request<api::ListImagesRequest>,
    ) -> Answer<api::ListImagesResponse> {
        answer(
            self.list(request.into_inner().filter)
                .map(|images| api::ListImagesResponse { images }),
        )
    }

    async fn stream_images(
        &self,
        request: Request<api::StreamImagesRequest>,
    ) -> Answer<Self::StreamImagesStream> {
        in_batches(self.list(request.into_inner().filter), |images| {
            api::StreamImagesResponse { images }
        })
    }

    async fn image_status(
        &self,
        request: Request<api::ImageStatusRequest>,
    ) -> Answer<api::ImageStatusResponse> {
        let request = request.into_inner();
        answer(self.0.find(&name(request.image)).map(|found| {
            api::ImageStatusResponse {
                image: found
                    .as_ref()
                    .map(|listed| describe(listed, &self.0.shares())),
                info: found
                    .iter()
                    .filter(|_| request.verbose)
                    .map(|listed| ("info".into(), info(listed)))
                    .collect(),
            }
        }))
    }

    async fn pull_image(
        &self,
        request: Request<api::PullImageRequest>,
    ) -> Answer<api::PullImageResponse> {
        let request = request.into_inner();
        let pulled = self
            .0
            .clone()
            .pull(
                &name(request.image),
                credentials(request.auth.unwrap_or_default()),
            )
            .await;
        answer(pulled.map(|image| api::PullImageResponse {
            image_ref: image.id.to_string(),
        }))
    }

    async fn remove_image(
        &self,
        request: Request<api::RemoveImageRequest>,
    ) -> Answer<api::RemoveImageResponse> {
        let remove = self.0.clone().remove(name(request.into_inner().image));
        change(async { remove.await.map(|()| api::RemoveImageResponse {}) }).await
    }

    async fn image_fs_info(
        &self,
        _: Request<api::ImageFsInfoRequest>,
    ) -> Answer<api::ImageFsInfoResponse> {
        let usage = stats::filesystem(self.0.layer_dir(), self.0.usage(), protocol::now());
        answer(Ok(api::ImageFsInfoResponse {
            image_filesystems: vec![usage],
            container_filesystems: Vec::new(),
        }))
    }
}

impl Service {
    fn list(&self, filter: Option<api::ImageFilter>) -> Result<Vec<api::Image>> {
        let found = match name(filter.unwrap_or_default().image).as_str() {
            "" => self.0.list(),
            name => Vec::from_iter(self.0.find(name)?),
        };
        let shares = self.0.shares();
        Ok(found
            .iter()
            .map(|listed| describe(listed, &shares))
            .collect())
    }
}

fn name(spec: Option<api::ImageSpec>) -> String {
    spec.unwrap_or_default().image
}

fn describe(listed: &Listed, shares: &Shares) -> api::Image {
    let user = listed.image.run.user.split(':').next().unwrap_or_default();
    // A number out of range goes as a name: kubelet then cannot take it for a user other than root, and a start fails.
    let (uid, username) = match Principal::parse(user) {
        Ok(Principal::Id(uid)) => (Some(api::Int64Value { value: uid.into() }), String::new()),
        _ => (None, user.into()),
    };
    let mut repo_digests = listed.digests.clone();
    repo_digests.sort();
    api::Image {
        id: listed.image.id.to_string(),
        repo_tags: listed.tags().cloned().collect(),
        repo_digests,
        size: shares.size_of(&listed.image),
        uid,
        username,
        spec: None,
        pinned: listed.pinned,
    }
}

fn info(listed: &Listed) -> String {
    let config: Value = listed.image.raw_config().unwrap_or_default();
    json!({"chainID": listed.image.layers.last().map(|layer| &layer.chain_id), "imageSpec": config})
        .to_string()
}

/// Where a request has several kinds, a user with a password comes first, then the identity token, then `auth`.
fn credentials(auth: api::AuthConfig) -> Credentials {
    let present = |text: String| (!text.is_empty()).then_some(text);
    let mut credentials = Credentials {
        server: auth.server_address,
        identity_token: present(auth.identity_token),
        registry_token: present(auth.registry_token),
        ..Credentials::default()
    };
    if !auth.username.is_empty() {
        credentials.login = Some(format!("{}:{}", auth.username, auth.password));
        if !auth.password.is_empty() {
            credentials.identity_token = None;
        }
    } else if !auth.auth.is_empty() {
        credentials.login = Credentials::decode_login(&auth.auth);
        credentials.is_unreadable = credentials.is_empty();
    }
    credentials
}
