//! The requests that registries get.
