fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let compile = |file| protox::compile([file], ["proto"]);
    tonic_prost_build::configure()
        .build_client(false)
        .btree_map(".")
        .compile_fds(compile("cri.proto")?)?;
    let admin = tonic_prost_build::configure()
        .build_transport(false)
        .type_attribute(".", "#[derive(serde::Serialize)]");
    Ok(admin.compile_fds(compile("admin.proto")?)?)
}
