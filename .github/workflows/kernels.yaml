name: Kernels

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        kernel: ["6.1", "6.12", 6.1-hardened, 6.12-hardened, 6.1-arm64, 6.12-arm64]
    runs-on: ubuntu-24.04
    timeout-minutes: 210
    # Debian 12 has the kernels. Only the guest needs privileges.
    container:
      image: rust:1.95-bookworm
      options: --init
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          fetch-depth: 0
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/weir
            /usr/local/cargo/registry
          key: kernel-${{ matrix.kernel }}-${{ hashFiles('Cargo.lock', 'xtask/src/setup/*.rs') }}
      - run: cargo xtask kernels ${{ matrix.kernel }}
