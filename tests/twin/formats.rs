//! Image documents, seccomp profiles and CDI specs.
