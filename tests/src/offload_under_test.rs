//! The `offload` command, built here because Cargo gives tests only their own package's binaries.

fn main() -> std::process::ExitCode {
    offload_cli::main()
}
