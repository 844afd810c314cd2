fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../proto");
    prost_build::Config::new()
        .btree_map(["."])
        .message_attribute("AppStatus", "#[derive(serde::Serialize, serde::Deserialize)] #[serde(default)]")
        .compile_fds(protox::compile(["stage1.proto", "guest.proto"], ["../proto"])?)?;
    Ok(())
}
