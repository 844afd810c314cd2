fn main() -> std::process::ExitCode {
    nacelle::cli::main()
}
