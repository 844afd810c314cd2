//! How readily the kernel's OOM killer picks this process.

use std::fs;
use std::io::ErrorKind;

use anyhow::Result;
use protocol::error::{Code, ContextWithCode};

/// Without CAP_SYS_RESOURCE the score cannot be lowered, and stays. The daemon says so when it starts.
pub fn set_score(score: i32) -> Result<()> {
    match fs::write("/proc/self/oom_score_adj", score.to_string()) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(()),
        set => set.context_with_code(Code::InvalidArgument, || {
            format!("set the OOM score adjustment to {score}")
        }),
    }
}
