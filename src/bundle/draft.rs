//! An app's spec while NRI plugins may still change it.

use anyhow::{Context, Result};
use oci_spec::runtime::{Mount, Spec};
use protocol::oci;

use super::base::{self, Extras};
use super::{Builder, PreparedBundle, Request, adjust, check_flavour, derive, validate};
use crate::nri::{Plugin, api};
use crate::request::{AppConfig, Resources};

/// A spec that has all that the request and the node's files ask for, and is not checked yet.
#[derive(Clone)]
pub struct Draft<'a> {
    pub(super) builder: &'a Builder,
    pub(super) request: Request<'a>,
    /// The request's app, as its flavour has adapted it.
    app: AppConfig,
    pub(super) spec: Spec,
    /// The limits that the spec has, in the form in which they are reported and resized.
    pub(super) resources: Resources,
    /// The bind mounts that plugins have added, each with its plugin's name.
    pub(super) plugins_mounts: Vec<(String, Mount)>,
    extras: Extras,
}

impl Builder {
    /// Checks a request, and builds the app's spec up to the point where plugins see it.
    pub fn draft<'a>(&'a self, request: Request<'a>) -> Result<Draft<'a>> {
        let app = check_flavour::app(request.app, request.flavour)?;
        let adapted = &Request {
            app: &app,
            ..request
        };

        let (mut spec, extras) = base::build(self, adapted)?;
        adjust::cdi::inject(self, adapted, &mut spec)?;
        adjust::hooks::inject(self, adapted, &mut spec)?;
        Ok(Draft {
            builder: self,
            request,
            resources: app.resources.clone(),
            app,
            spec,
            plugins_mounts: Vec::new(),
            extras,
        })
    }
}

impl Draft<'_> {
    /// Returns the spec as it is now.
    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// Returns the app's limits as they are now.
    pub fn resources(&self) -> &Resources {
        &self.resources
    }

    /// Fails if the draft could not be finished as it is.
    pub fn check(&self) -> Result<()> {
        self.clone().finish().map(drop)
    }

    /// Applies a plugin's adjustment. The result is checked at once, so that an error can name the
    /// plugin. After an error, the draft must be dropped.
    pub fn adjust(&mut self, adjustment: &api::ContainerAdjustment, plugin: &Plugin) -> Result<()> {
        adjust::plugin::apply(self, adjustment, plugin)
            .and_then(|()| self.check())
            .with_context(|| plugin.to_string())
    }

    /// Fails if a plugin has mounted something that does not exist. A dead volume blocks this, so the
    /// caller must not hold up other apps.
    pub fn expect_plugins_mounts(&self) -> Result<()> {
        adjust::plugin::expect_sources(self)
    }

    /// Completes and checks the spec, and derives the start message. The caller writes the bundle.
    pub fn finish(mut self) -> Result<PreparedBundle> {
        let request = &Request {
            app: &self.app,
            ..self.request
        };
        adjust::unprivileged::adapt(self.builder, request, &mut self.spec)?;

        let spec = self.spec;
        validate::check(&spec, request)?;
        Ok(PreparedBundle {
            start: derive::start_message(self.builder, request, &spec, self.extras)?,
            identity: derive::identity(request, &spec)?,
            files_label: oci::mount_label(&spec).map(String::from),
            resources: self.resources,
            spec,
        })
    }
}
