# Builds the archives for a version tag, and attaches them to a draft release.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          - runner: ubuntu-24.04
            targets: aarch64-unknown-linux-gnu x86_64-pc-windows-gnu
            native: x86_64-unknown-linux-gnu
          - runner: macos-15
            targets: aarch64-apple-darwin
            native: aarch64-apple-darwin
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install the targets
        run: rustup update stable && rustup target add ${{ matrix.targets }}
      - name: Install the cross compilers
        if: runner.os == 'Linux'
        run: |
          sudo apt-get update
          sudo apt-get install -y gcc-mingw-w64-x86-64
          pip install -r tools/scripts/release-requirements.txt
      - run: python tools/scripts/release.py
      - name: Answer a question
        run: target/${{ matrix.native }}/release/offload run tests/fixtures/llama "Hello" -n 8 </dev/null
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: target/dist/offload-*

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum offload-* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes offload-* SHA256SUMS
