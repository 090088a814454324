name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      # The tests need Debian and root. They start containers beside this one, so paths must be the host's.
      - name: Run .ci/run
        run: >-
          docker run --rm --privileged --network host --pid host --cgroupns host
          --volume /var/run/docker.sock:/var/run/docker.sock --volume /tmp:/tmp
          --volume "$(command -v micromamba):/usr/local/bin/micromamba"
          --volume "$PWD:$PWD" --workdir "$PWD" rust:1.95-bookworm
          sh -c 'apt-get update && apt-get install --yes docker.io python3-venv
          && rustup component add clippy rustfmt && .ci/run'
