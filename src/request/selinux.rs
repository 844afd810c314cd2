//! The SELinux label that a pod or an app asks for.

/// The parts of a label. An empty part stands for the default.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SeLinuxOptions {
    pub user: String,
    pub role: String,
    /// The label's type.
    pub kind: String,
    pub level: String,
}
