//! The supervisor of one pod, and the init of its virtual machine. The daemon starts it, and it is
//! not for use by hand.

use std::path::Path;
use std::process::ExitCode;

fn main() -> ExitCode {
    let Some(argument) = std::env::args_os().nth(1) else {
        eprintln!("usage: nacelle-stage1 POD_DIRECTORY, with a listening socket as standard input");
        return ExitCode::from(2);
    };

    let outcome = if argument == "--guest" && std::process::id() == 1 {
        stage1::run_guest().map(|never| match never {})
    } else if argument == stage1::modprobe::PATH {
        let module = std::env::args().next_back().unwrap_or_default();
        stage1::modprobe::run(&module)
    } else {
        stage1::run(
            Path::new(&argument),
            stage1::builtin::create_engine,
            protocol::capability::ALL,
        )
    };

    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("nacelle-stage1: {error:#}");
            ExitCode::FAILURE
        }
    }
}
