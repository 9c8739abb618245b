"""What stands in for the models and files that the manual names, and which of its commands CI runs elsewhere."""

import json

# The hub's repositories. Each is a folder in tests/fixtures, or one GGUF file there, which gets the tag Q4_K_M.
REPOSITORIES = {
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": "llama",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
    "HuggingFaceTB/SmolVLM-256M-Instruct": "vision/smolvlm",
    "Qwen/Qwen3-8B": "llama",
    "Qwen/Qwen3-8B-GGUF": "llama.gguf",
    "ibm-granite/granite-3.1-1b-a400m-instruct": "llama",
    "unsloth/Qwen3-30B-A3B-GGUF": "llama.gguf",
}

# Files in the folder where a page's commands run, which is also their home. These are copied from tests/fixtures.
FIXTURE_FILES = {
    "DeepSeek-V3.json": "deepseek_v3/config.json",
    "Qwen3-30B-A3B.json": "qwen3_moe/config.json",
    "Qwen3-8B.json": "qwen3/config.json",
    "Qwen3.5-35B-A3B.json": "vision/qwen3_5_moe/config.json",
    "circles.png": "vision/wide.png",
    "gemma-4-E2B.gguf": "gemma4.gguf",
    "granite-Q4_K_M.gguf": "llama.gguf",
    "model.gguf": "llama.gguf",
    "models/first.gguf": "llama.gguf",
    "models/second.gguf": "llama-q8_0.gguf",
    "stories260K.bin": "llama2c.bin",
    "tok512.bin": "text/tokenizer.bin",
}

# These have the text that is given.
TEXT_FILES = {
    "ids.json": json.dumps(list(range(8))),
    "notes.txt": "Air scatters blue light more than red light.\n",
    "prompts.jsonl": json.dumps({"category": "qa", "turns": ["Why is the sky blue?"]}),
}

# Patterns that are replaced in a command, in this order. {build} is the binary's folder, and {port} is a free port.
SUBSTITUTIONS = {
    # tests/suite/cluster runs offload under mpirun. Here it runs alone.
    r"mpirun (--host \S+|-n \d+) |taskset -c \d+ ": "",
    # The fixture's own context of 256 tokens has no room for a tool's description.
    r"^offload serve ": "offload serve --port {port} --context 1024 ",
    r"--host 0\.0\.0\.0": "--host 127.0.0.1",
    r"^curl (.*)http://127\.0\.0\.1:8080": r"curl --fail --show-error \1http://127.0.0.1:{port}",
    # `cargo test` has built the simulators and the examples.
    r"^(offload .*--gpu cuda)": r"CUDA_SIM_MIB=64,32 LD_LIBRARY_PATH={build}/deps LD_PRELOAD=libcuda_sim.so \1",
    r"target/debug/deps/": "{build}/deps/",
    r"^cargo run --release -p offload --example (\w+) --": r"{build}/examples/\1",
    # `source` would hide a failure.
    r"^source <\((.*)\)$": r"\1 >completions && source completions",
    r"measure_cluster\.py ": "measure_cluster.py --rounds 1 ",
}

# The commands that are run. A model or a file that is missing from the tables above makes them fail.
RUN = [
    r"offload ",
    r"cat \S+ \| offload ",
    r"source <\(offload ",
    r"mpirun --host \S+ offload ",
    r"curl -s http://127\.0\.0\.1:8080/",
    r"export \w+=",
    r"cargo run --release -p offload --example ",
    r"python tools/scripts/measure_(answers|cluster)\.py ",
]

# The commands that compile, each with the step of CI that runs it. There the profile is an unoptimised one.
RUN_BY_CI = {
    r"cargo test --workspace( --test suite NAME -- --ignored)?$": ".ci/run, where NAME is smollm2",
    r"cargo doc --workspace --no-deps$": ".ci/run",
    r"cargo bench -p offload-kernels ": ".ci/run, through `cargo test --bench`",
    r"cargo install --locked (--path tools|--git URL offload-cli)$": ".ci/archives, from a git URL",
    r"cargo install --locked --path tools --features mpi$": ".ci/run builds and tests that feature",
    r"python3 tools/scripts/release\.py$": ".ci/archives",
    r"python tools/scripts/ptx\.py build$": ".ci/run, as `ptx.py check`, which compiles the same and compares it",
}
