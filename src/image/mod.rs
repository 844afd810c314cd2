//! Images: their names, the registries that they come from, and the store of unpacked layers.

mod accounts;
mod digest;
mod document;
pub mod fuzzing;
mod layers;
mod platform;
mod progress;
mod pull;
mod queue;
mod reference;
mod registry;
#[cfg(test)]
mod sample;
mod stack;
mod store;
mod transfer;
mod trust;
mod unpack;
pub mod unpacker;
mod view;
mod walk;

pub use accounts::{Accounts, Principal};
pub use digest::Digest;
pub use document::RunConfig;
pub use layers::{CollectionPause, Layer};
pub use platform::Platform;
pub use progress::{LayerProgress, Progress};
pub use reference::Reference;
pub use registry::{Credentials, Settings as PullSettings, docker_config};
pub use store::{Image, ImageEntry, Images, Shares};
pub use transfer::Changes;
pub use trust::{SignaturePolicy, Untrusted};
pub use unpack::Stacking;
pub use view::{Merged, Node};
pub use walk::Walk;
