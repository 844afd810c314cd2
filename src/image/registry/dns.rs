//! Looks up the addresses of registries.

use std::net::ToSocketAddrs;

use reqwest::dns::{Addrs, Name, Resolve, Resolving};

use crate::support::thread::outside_pool;

/// Asks the C library, as reqwest's own resolver does. That one waits in the pool of blocking
/// threads, which a silent name server could fill.
pub struct Resolver;

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            // reqwest replaces the port with the URL's.
            let addresses = outside_pool(move || Ok((name.as_str(), 0).to_socket_addrs())).await?;
            Ok(Box::new(addresses?) as Addrs)
        })
    }
}
