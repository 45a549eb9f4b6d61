name: Packages

on:
  push:
    branches: [main]
  pull_request:
    paths: ["**/pyproject.toml", "**/hatch_build.py", "tools/installs.py"]
  workflow_call:

permissions:
  contents: read

jobs:
  install:
    name: ${{ matrix.backend }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        backend: [cpu, vulkan, cuda12, cuda13, triton]
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - run: python3 run.py packages ${{ matrix.backend }}
