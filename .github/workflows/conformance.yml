name: Conformance

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  backend:
    name: ${{ matrix.backend }}
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        # CUDA has no emulator, so its suite is in gpu.yml.
        backend: [reference, triton, vulkan, kompute]
    steps:
      - uses: actions/checkout@v7
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - run: python3 run.py conformance ${{ matrix.backend }}
        if: matrix.backend != 'kompute'
      - run: python3 run.py kompute
        if: matrix.backend == 'kompute'
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: reports-${{ matrix.backend }}
          path: build/conformance
