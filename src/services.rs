//! The parts of the daemon that its APIs answer with.

use std::sync::Arc;

use crate::flavour::Flavours;
use crate::image::Images;
use crate::launch::Launcher;
use crate::network::Cni;
use crate::pod::{AppLifecycle, EventBus, Index, PodLifecycle, Setbacks};

/// A handle on each part of a running daemon.
pub struct Services {
    /// Finds pods and apps.
    pub index: Arc<Index>,
    /// Tells of their changes.
    pub events: EventBus,
    /// Says what keeps kubelet's pods from running.
    pub setbacks: Setbacks,
    /// Starts, stops and removes pods.
    pub pods: Arc<PodLifecycle>,
    /// Creates and removes apps.
    pub apps: Arc<AppLifecycle>,
    /// Pulls and keeps images.
    pub images: Arc<Images>,
    /// Runs the network's plugins.
    pub cni: Arc<Cni>,
    /// Starts supervisors.
    pub launcher: Arc<Launcher>,
    /// Reads the manifests of flavours.
    pub flavours: Arc<Flavours>,
}
