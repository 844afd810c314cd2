//! Generates the gRPC code for CRI and for the admin API, and the messages of NRI and containerd.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");

    let cri = protox::compile(["cri.proto"], ["proto"])?;
    tonic_prost_build::configure()
        .build_client(false)
        .btree_map(".")
        .compile_fds(cri)?;

    let messages = protox::compile(["containerd.proto", "nri.proto", "ttrpc.proto"], ["proto"])?;
    tonic_prost_build::configure()
        .btree_map(".")
        .compile_fds(messages)?;

    // The admin API's messages derive `Serialize`, so that the command line can print them as JSON.
    let admin = protox::compile(["admin.proto"], ["proto"])?;
    tonic_prost_build::configure()
        .build_transport(false)
        .btree_map(".")
        .type_attribute(".", "#[derive(serde::Serialize)]")
        .compile_fds(admin)?;
    Ok(())
}
