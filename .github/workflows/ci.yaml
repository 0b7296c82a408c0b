name: CI

on:
  push:
    branches: [main]
  pull_request:
  # An advisory can appear without a commit.
  schedule:
    - cron: "43 4 * * *"
  workflow_call:

permissions:
  contents: read

jobs:
  # `.ci/run` has cargo deny's other checks. This one fetches the RustSec database.
  advisories:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: EmbarkStudios/cargo-deny-action@v2
        with:
          rust-version: "1.95.0"
          arguments: --workspace --locked
          command: check
          command-arguments: advisories

  test:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    # Debian 12 has the kernels for the VM. The tests make namespaces and load BPF programs.
    container:
      image: rust:1.95-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          # The upgrade test builds the last release from its commit.
          fetch-depth: 0
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/weir
            /usr/local/cargo/registry
          key: downloads-${{ hashFiles('Cargo.lock', 'xtask/src/setup/*.rs') }}
      - run: .ci/run
