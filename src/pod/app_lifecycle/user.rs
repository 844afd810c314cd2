//! Finds the user for a command that is not to run as its app's own.

use anyhow::Result;

use super::AppLifecycle;
use crate::bundle;
use crate::pod::App;
use crate::request::Security;

impl AppLifecycle {
    /// Looks up `USER[:GROUP]` in the app's image. It blocks.
    pub fn look_up_user(&self, app: &App, name: String) -> Result<protocol::User> {
        let security = Security {
            user: Some(name),
            ..Security::default()
        };
        let identity = bundle::resolve_user(&security, "", &*self.image_of(app)?.accounts()?)?;
        Ok(protocol::User {
            uid: identity.uid,
            gid: identity.gid,
            groups: identity.groups,
        })
    }
}
