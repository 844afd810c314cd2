//! CRI's image service.

use std::sync::Arc;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use stage1::failure;
use tonic::Request;

use super::api::image_service_server::ImageService;
use super::{Answer, Stream, answer, api, change, in_batches, stats};
use crate::image::{Credentials, Images, Listed, Principal};

pub struct Service(pub Arc<Images>);

#[tonic::async_trait]
impl ImageService for Service {
    type StreamImagesStream = Stream<api::StreamImagesResponse>;

    async fn list_images(&self, request: Request<api::ListImagesRequest>) -> Answer<api::ListImagesResponse> {
        answer(self.list(request.into_inner().filter).map(|images| api::ListImagesResponse { images }))
    }

    async fn stream_images(&self, request: Request<api::StreamImagesRequest>) -> Answer<Self::StreamImagesStream> {
        in_batches(self.list(request.into_inner().filter), |images| api::StreamImagesResponse { images })
    }

    async fn image_status(&self, request: Request<api::ImageStatusRequest>) -> Answer<api::ImageStatusResponse> {
        let request = request.into_inner();
        answer(self.0.find(&name(request.image)).map(|found| api::ImageStatusResponse {
            image: found.as_ref().map(describe),
            info: found.iter().filter(|_| request.verbose).map(|listed| ("info".into(), info(listed))).collect(),
        }))
    }

    async fn pull_image(&self, request: Request<api::PullImageRequest>) -> Answer<api::PullImageResponse> {
        let request = request.into_inner();
        let pull =
            async { self.0.clone().pull(&name(request.image), credentials(request.auth.unwrap_or_default())?).await };
        answer(pull.await.map(|image| api::PullImageResponse { image_ref: image.id.to_string() }))
    }

    async fn remove_image(&self, request: Request<api::RemoveImageRequest>) -> Answer<api::RemoveImageResponse> {
        let remove = self.0.clone().remove(name(request.into_inner().image));
        change(async { remove.await.map(|()| api::RemoveImageResponse {}) }).await
    }

    async fn image_fs_info(&self, _: Request<api::ImageFsInfoRequest>) -> Answer<api::ImageFsInfoResponse> {
        let usage = stats::filesystem(self.0.layer_dir(), self.0.usage(), stage1::protocol::now());
        answer(Ok(api::ImageFsInfoResponse { image_filesystems: vec![usage], container_filesystems: Vec::new() }))
    }
}

impl Service {
    fn list(&self, filter: Option<api::ImageFilter>) -> Result<Vec<api::Image>> {
        let found = match name(filter.unwrap_or_default().image).as_str() {
            "" => self.0.list(),
            name => Vec::from_iter(self.0.find(name)?),
        };
        Ok(found.iter().map(describe).collect())
    }
}

fn name(spec: Option<api::ImageSpec>) -> String {
    spec.unwrap_or_default().image
}

fn describe(listed: &Listed) -> api::Image {
    let user = listed.image.run.user.split(':').next().unwrap_or_default();
    // A number out of range goes as a name: kubelet then cannot take it for a user other than root, and a start fails.
    let (uid, username) = match Principal::parse(user) {
        Ok(Principal::Id(uid)) => (Some(api::Int64Value { value: uid.into() }), String::new()),
        _ => (None, user.into()),
    };
    api::Image {
        id: listed.image.id.to_string(),
        repo_tags: listed.tags().cloned().collect(),
        repo_digests: listed.digests.clone(),
        size: listed.image.size(),
        uid,
        username,
        spec: None,
        pinned: listed.pinned,
    }
}

fn info(listed: &Listed) -> String {
    let config: Value = serde_json::from_str(&listed.image.config_json).unwrap_or_default();
    json!({"chainID": listed.image.layers.last().map(|layer| &layer.chain_id), "imageSpec": config}).to_string()
}

fn credentials(auth: api::AuthConfig) -> Result<Credentials> {
    let present = |text: String| (!text.is_empty()).then_some(text);
    let decode = |encoded: String| {
        let login = BASE64_STANDARD.decode(encoded.trim()).ok().and_then(|bytes| String::from_utf8(bytes).ok());
        login
            .filter(|login| login.contains(':'))
            .ok_or_else(|| failure!(InvalidArgument, "auth is not user:password in base64"))
    };
    let login = match present(auth.username) {
        Some(user) => Some(format!("{user}:{}", auth.password)),
        None => present(auth.auth).map(decode).transpose()?,
    };
    let (identity_token, registry_token) = (present(auth.identity_token), present(auth.registry_token));
    Ok(Credentials { server: auth.server_address, login, identity_token, registry_token })
}
