//! What layers unpack to.
