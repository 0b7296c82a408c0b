    - selector:
        matchLabels:
          os: {system}
          arch: {architecture}
      uri: {uri}
      sha256: {sha256}
      bin: kubectl-weir
