name: Conformance

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  backend:
    name: ${{ matrix.job }}
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        # CUDA has no emulator, so its suite is in gpu.yml.
        job: [reference, cpu, triton, vulkan]
        include: [{job: kompute, own: true}, {job: arm, own: true}, {job: asan, own: true}]
    steps:
      - uses: actions/checkout@v7
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - run: python3 run.py conformance ${{ matrix.job }}
        if: ${{ !matrix.own }}
      - run: python3 run.py kompute
        if: matrix.job == 'kompute'
      - run: python3 run.py arm
        if: matrix.job == 'arm'
      - run: python3 run.py asan
        if: matrix.job == 'asan'
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: reports-${{ matrix.job }}
          path: build/conformance
