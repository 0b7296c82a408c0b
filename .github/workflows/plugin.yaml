name: Plugin

# Leaves the artifact `plugin`: kubectl-weir's four archives, and the krew manifest that names them.
on:
  pull_request:
    paths: [plugin/**, xtask/**, Cargo.*, .github/workflows/plugin.yaml]
  workflow_dispatch:
  workflow_call:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    container:
      image: rust:1.95-bookworm
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: cargo xtask plugin
      - uses: actions/upload-artifact@v4
        with:
          name: archives-linux
          path: dist/plugin

  darwin:
    runs-on: macos-15
    timeout-minutes: 45
    env:
      RUSTUP_TOOLCHAIN: "1.95"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: cargo test --locked --package kubectl-weir
      - run: cargo xtask plugin
      - name: Run the packaged program
        run: |
          tar -xzf dist/plugin/kubectl-weir-*-darwin-arm64.tar.gz -C "$RUNNER_TEMP"
          "$RUNNER_TEMP/kubectl-weir" --version
      - uses: actions/upload-artifact@v4
        with:
          name: archives-darwin
          path: dist/plugin

  manifest:
    needs: [linux, darwin]
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    container:
      image: rust:1.95-bookworm
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v5
        with:
          pattern: archives-*
          merge-multiple: true
          path: dist/plugin
      - name: Write the krew manifest
        run: |
          home="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
          cargo xtask krew --homepage "$home" --url "$home/releases/download/$GITHUB_REF_NAME"
      - uses: actions/upload-artifact@v4
        with:
          name: plugin
          path: dist/plugin
