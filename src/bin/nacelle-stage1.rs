//! The supervisor of one pod, and the init of its virtual machine. The daemon starts it; it is not for use by hand.

use std::path::Path;
use std::process::ExitCode;

fn main() -> ExitCode {
    let Some(pod_dir) = std::env::args_os().nth(1) else {
        eprintln!("usage: nacelle-stage1 POD_DIRECTORY, with a listening socket as standard input");
        return ExitCode::from(2);
    };
    let outcome = if pod_dir == "--guest" && std::process::id() == 1 {
        stage1::run_guest().map(drop)
    } else if pod_dir == stage1::modprobe::PATH {
        stage1::modprobe::run(&std::env::args().next_back().unwrap_or_default())
    } else {
        stage1::run(Path::new(&pod_dir), stage1::builtin::create_engine)
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("nacelle-stage1: {error:#}");
            ExitCode::FAILURE
        }
    }
}
