#!/usr/bin/env python3
"""Write tests/fixtures: small random models, their logits from transformers, and their GGUF twins.

Needs torch, transformers 5, sentencepiece and a llama.cpp source tree, whose converter writes the GGUF files.
Some multi-token heads take their logits from llama.cpp. Those need a C++ compiler, and llama.cpp's static libraries in
a folder `build` inside the tree or beside it.
"""

import argparse
import shutil
import sys
from pathlib import Path

from fixtures.families import all_models
from fixtures.writing import FIXTURES, write


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="the folder that holds convert_hf_to_gguf.py")
    parser.add_argument("names", nargs="*", help="the models to write [default: all]")
    arguments = parser.parse_args()
    llama_cpp = arguments.llama_cpp
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    models = all_models()
    for name in arguments.names or models:
        shutil.rmtree(FIXTURES / name, ignore_errors=True)
        write(name, models[name], llama_cpp)


if __name__ == "__main__":
    main()
