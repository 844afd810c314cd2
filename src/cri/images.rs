//! CRI's image service.

use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};
use tonic::Request;

use super::api::image_service_server::ImageService;
use super::requests::non_empty;
use super::{Answer, OCI_PROFILES, Stream, answer, api, change, in_batches, stats, unsupported};
use crate::image::{Credentials, ImageEntry, Principal, Shares};
use crate::pod::Step;
use crate::request::PodName;
use crate::services::Services;

/// Answers CRI's image calls from the image store.
pub struct Service(pub Arc<Services>);

#[tonic::async_trait]
impl ImageService for Service {
    type StreamImagesStream = Stream<api::StreamImagesResponse>;

    async fn list_images(
        &self,
        request: Request<api::ListImagesRequest>,
    ) -> Answer<api::ListImagesResponse> {
        let listed = self.list(request.into_inner().filter);
        answer(listed.map(|images| api::ListImagesResponse { images }))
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
        answer(self.status(&name(request.image), request.verbose))
    }

    async fn pull_image(
        &self,
        request: Request<api::PullImageRequest>,
    ) -> Answer<api::PullImageResponse> {
        let request = request.into_inner();
        let name = name(request.image);
        let credentials = credentials(request.auth.unwrap_or_default());
        let pull = self.0.images.clone().pull(&name, credentials, None);
        let pulled = match request.sandbox_config.and_then(|config| config.metadata) {
            Some(api::PodSandboxMetadata {
                name: pod,
                namespace,
                ..
            }) => {
                let pod = PodName {
                    namespace,
                    name: pod,
                    ..PodName::default()
                };
                self.0
                    .setbacks
                    .track(&pod, Step::Pull(name.clone()), pull)
                    .await
            }
            None => pull.await,
        };
        answer(pulled.map(|image| api::PullImageResponse {
            image_ref: image.id.to_string(),
        }))
    }

    async fn pull_security_profile(
        &self,
        _: Request<api::PullSecurityProfileRequest>,
    ) -> Answer<api::PullSecurityProfileResponse> {
        unsupported(OCI_PROFILES)
    }

    async fn list_security_profiles(
        &self,
        _: Request<api::ListSecurityProfilesRequest>,
    ) -> Answer<api::ListSecurityProfilesResponse> {
        unsupported(OCI_PROFILES)
    }

    async fn remove_security_profile(
        &self,
        _: Request<api::RemoveSecurityProfileRequest>,
    ) -> Answer<api::RemoveSecurityProfileResponse> {
        unsupported(OCI_PROFILES)
    }

    async fn remove_image(
        &self,
        request: Request<api::RemoveImageRequest>,
    ) -> Answer<api::RemoveImageResponse> {
        let remove = self
            .0
            .images
            .clone()
            .remove(name(request.into_inner().image));
        change(async { remove.await.map(|()| api::RemoveImageResponse {}) }).await
    }

    async fn image_fs_info(
        &self,
        _: Request<api::ImageFsInfoRequest>,
    ) -> Answer<api::ImageFsInfoResponse> {
        let usage = self.0.images.usage();
        let usage = stats::filesystem(self.0.images.layer_dir(), usage, protocol::now());
        answer(Ok(api::ImageFsInfoResponse {
            image_filesystems: vec![usage],
            container_filesystems: Vec::new(),
        }))
    }
}

impl Service {
    /// Describes an image. An image that is absent gives an empty response, not an error.
    fn status(&self, name: &str, verbose: bool) -> Result<api::ImageStatusResponse> {
        let mut response = api::ImageStatusResponse::default();
        if let Some(entry) = self.0.images.find(name)? {
            response.image = Some(describe(&entry, &self.0.images.shares()));
            if verbose {
                response.info.insert("info".into(), info(&entry));
            }
        }
        Ok(response)
    }

    fn list(&self, filter: Option<api::ImageFilter>) -> Result<Vec<api::Image>> {
        let found = match name(filter.unwrap_or_default().image).as_str() {
            "" => self.0.images.list(),
            name => Vec::from_iter(self.0.images.find(name)?),
        };
        let shares = self.0.images.shares();
        Ok(found.iter().map(|entry| describe(entry, &shares)).collect())
    }
}

fn name(spec: Option<api::ImageSpec>) -> String {
    spec.unwrap_or_default().image
}

fn describe(entry: &ImageEntry, shares: &Shares) -> api::Image {
    let user = entry.image.run.user.split(':').next().unwrap_or_default();
    // A number that is out of range is reported as a name. kubelet then cannot mistake it for a
    // user other than root, and a start fails.
    let (uid, username) = match Principal::parse(user) {
        Ok(Principal::Id(uid)) => (Some(api::Int64Value { value: uid.into() }), String::new()),
        _ => (None, user.into()),
    };

    let mut repo_digests = entry.digests.clone();
    repo_digests.sort();

    api::Image {
        id: entry.image.id.to_string(),
        repo_tags: entry.tags().cloned().collect(),
        repo_digests,
        size: shares.size_of(&entry.image),
        uid,
        username,
        spec: None,
        pinned: entry.pinned,
    }
}

fn info(entry: &ImageEntry) -> String {
    let config: Value = entry.image.raw_config().unwrap_or_default();
    let chain_id = entry.image.layers.last().map(|layer| &layer.chain_id);
    json!({"chainID": chain_id, "imageSpec": config}).to_string()
}

/// Converts a pull's credentials. If the request has several kinds, a user with a password comes
/// first, then the identity token, then `auth`.
fn credentials(auth: api::AuthConfig) -> Credentials {
    let mut credentials = Credentials {
        server: auth.server_address,
        identity_token: non_empty(auth.identity_token),
        registry_token: non_empty(auth.registry_token),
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
