//! The `nacelle` program, which is both the daemon and the command line.

fn main() -> std::process::ExitCode {
    // This is decided here, because a static build gives its flag only to this file's crate.
    if cfg!(target_feature = "crt-static")
        && let Err(error) = linux::sys::name_service::use_built_in_services()
    {
        eprintln!("nacelle: choose the name services: {error}");
        return std::process::ExitCode::FAILURE;
    }
    nacelle::cli::main()
}
