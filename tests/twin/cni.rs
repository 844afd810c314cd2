//! The calls that CNI plugins get.
