//! Generates the service's code. It needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=ledger.proto");
    Ok(tonic_prost_build::compile_fds(protox::compile(
        ["ledger.proto"],
        ["."],
    )?)?)
}
