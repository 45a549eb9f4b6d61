name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    # Debian 12 has the older of the two software Vulkan drivers, and conda-forge the newer.
    container: python:3.11-bookworm
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      # Each entry is keyed by its own source, so an old cache is never wrong.
      - uses: actions/cache@v5
        with:
          path: |
            ~/.triton/cache
            ~/.cache/samebits
          key: compiled-${{ github.sha }}
          restore-keys: compiled-
      - run: python3 run.py tests
