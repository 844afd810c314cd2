//! Generates the CRI client, and compiles the twin suite's probe.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../proto/cri.proto");
    let descriptors = protox::compile(["cri.proto"], ["../../proto"])?;
    tonic_prost_build::configure()
        .build_server(false)
        .build_transport(false)
        .compile_fds(descriptors)?;
    compile_probe()
}

/// Compiles the program with which the twin suite looks at an app from the inside. The tests do not
/// compile it themselves, because that takes minutes in the emulated test VM.
fn compile_probe() -> Result<(), Box<dyn std::error::Error>> {
    let source = "src/twin/probe.c";
    let program = format!("{}/probe", std::env::var("OUT_DIR")?);
    println!("cargo::rerun-if-changed={source}");
    let mut compiler = std::process::Command::new("cc");
    compiler.args([
        "-static", "-pthread", "-Os", "-s", "-Wall", "-Wextra", "-o", &program, source,
    ]);
    if !compiler.status()?.success() {
        return Err(format!("cannot compile {source}").into());
    }
    Ok(())
}
