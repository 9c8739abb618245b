//! The entry point of the `offload` binary.

fn main() -> std::process::ExitCode {
    offload_cli::main()
}
