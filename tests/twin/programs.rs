//! Real programs under a real kubelet.
