//! Generates the messages of `stage1.proto`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../proto/stage1.proto");
    let descriptors = protox::compile(["stage1.proto"], ["../../proto"])?;
    prost_build::Config::new()
        .btree_map(["."])
        .message_attribute(
            "AppStatus",
            "#[derive(serde::Serialize, serde::Deserialize)] #[serde(default)]",
        )
        .message_attribute(
            "SharedPaths",
            "#[derive(serde::Serialize, serde::Deserialize)] #[serde(default)]",
        )
        .compile_fds(descriptors)?;
    Ok(())
}
