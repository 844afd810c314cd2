//! Sets how readily the kernel's OOM killer picks this process.

use std::fs;
use std::io::ErrorKind;

use anyhow::Result;
use protocol::error::{Code, ContextWithCode};

/// Sets this process's OOM score adjustment. Without CAP_SYS_RESOURCE it cannot be lowered, and is
/// left as it is. The daemon reports that when it starts.
pub fn set_score(score: i32) -> Result<()> {
    match fs::write("/proc/self/oom_score_adj", score.to_string()) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(()),
        set => set.context_with_code(Code::InvalidArgument, || {
            format!("set the OOM score adjustment to {score}")
        }),
    }
}
