//! Generates the messages of `guest.proto`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=src/kvm/guest.proto");
    println!("cargo::rerun-if-changed=../proto/stage1.proto");
    let descriptors = protox::compile(["guest.proto"], ["src/kvm", "../proto"])?;
    prost_build::Config::new()
        .btree_map(["."])
        .extern_path(".nacelle.stage1", "::protocol")
        .compile_fds(descriptors)?;
    Ok(())
}
