//! The calls that pull, inspect and remove images.

use tonic::Status;

use super::Cri;
use crate::api::*;
use crate::{call, request};

impl Cri {
    /// Tries to pull an image, and returns its ID.
    pub fn try_pull(&self, name: &str, auth: Option<AuthConfig>) -> Result<String, Status> {
        let request = PullImageRequest {
            image: request::image(name),
            auth,
            sandbox_config: None,
        };
        let response = call!(self.images.pull_image(request))?;
        Ok(response.image_ref)
    }

    /// Pulls an image without credentials, and returns its ID.
    #[track_caller]
    pub fn pull(&self, name: &str) -> String {
        self.try_pull(name, None).unwrap()
    }

    /// Returns an image's status, or `None` if the runtime does not have the image.
    pub fn image(&self, name: &str) -> Option<Image> {
        let request = ImageStatusRequest {
            image: request::image(name),
            verbose: false,
        };
        call!(self.images.image_status(request)).unwrap().image
    }

    /// Tries to remove an image.
    pub fn try_remove_image(&self, name: &str) -> Result<(), Status> {
        let request = RemoveImageRequest {
            image: request::image(name),
        };
        call!(self.images.remove_image(request))?;
        Ok(())
    }

    /// Removes an image.
    #[track_caller]
    pub fn remove_image(&self, name: &str) {
        self.try_remove_image(name).unwrap();
    }
}
