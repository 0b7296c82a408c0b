name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/ci.yaml

  kernels:
    uses: ./.github/workflows/kernels.yaml

  plugin:
    uses: ./.github/workflows/plugin.yaml

  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    container:
      image: rust:1.95-bookworm
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: cargo xtask dist
      - name: Check that the tag is the version
        run: test -f "dist/weir-${GITHUB_REF_NAME#v}.oci.tar"
      - run: cargo xtask e2e
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  # Apart from `publish`, so that the scanner runs without the right to sign.
  sbom:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: anchore/sbom-action/download-syft@v0.24.3
        id: syft
        with:
          syft-version: v1.44.0
      # The image holds one static binary, whose crates only the lock file names.
      - name: List the crates
        run: |
          version=${GITHUB_REF_NAME#v}
          "$SYFT" scan file:Cargo.lock --source-name weir --source-version "$version" \
            --output "spdx-json=weir-$version.spdx.json"
          jq --exit-status 'any(.packages[]; .name == "aya")' "weir-$version.spdx.json"
        env:
          SYFT: ${{ steps.syft.outputs.cmd }}
      - uses: actions/upload-artifact@v4
        with:
          name: dist-sbom
          path: weir-*.spdx.json
          if-no-files-found: error

  publish:
    needs: [test, kernels, plugin, build, sbom]
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: write
      # Sigstore certifies this workflow's identity, so there is no key to keep.
      id-token: write
    steps:
      - uses: sigstore/cosign-installer@v4.1.2
      - uses: actions/download-artifact@v5
        with:
          pattern: dist*
          merge-multiple: true
      - uses: actions/download-artifact@v5
        with:
          name: plugin
      - name: Sum every asset
        run: |
          sha256sum --check SHA256SUMS
          rm SHA256SUMS
          assets=(*)
          sha256sum -- "${assets[@]}" > SHA256SUMS
      - name: Sign every asset, and verify it as a user would
        run: |
          for asset in *; do
            cosign sign-blob --yes --bundle "$asset.sigstore.json" "$asset"
            cosign verify-blob --bundle "$asset.sigstore.json" "$asset" \
              --certificate-identity "$GITHUB_SERVER_URL/$GITHUB_WORKFLOW_REF" \
              --certificate-oidc-issuer https://token.actions.githubusercontent.com
          done
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes ./*
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
