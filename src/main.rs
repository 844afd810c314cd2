//! The `nacelle` program, which is both the daemon and the command line.

fn main() -> std::process::ExitCode {
    nacelle::cli::main()
}
