//! The messages of `guest.proto`, which the host's side and the guest's init send each other.

include!(concat!(env!("OUT_DIR"), "/nacelle.guest.rs"));
