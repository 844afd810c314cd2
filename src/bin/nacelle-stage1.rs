//! The supervisor of one pod. The daemon starts it; it is not for use by hand.

use std::path::Path;
use std::process::ExitCode;

fn main() -> ExitCode {
    let Some(pod_dir) = std::env::args_os().nth(1) else {
        eprintln!("usage: nacelle-stage1 POD_DIRECTORY, with a listening socket as standard input");
        return ExitCode::from(2);
    };
    match stage1::run(Path::new(&pod_dir)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("nacelle-stage1: {error:#}");
            ExitCode::FAILURE
        }
    }
}
