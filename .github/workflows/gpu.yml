# The runner needs Python 3.11 or later, an NVIDIA driver from 580 on with its Vulkan library, and
# compute-sanitizer. It is started by hand, so that no pull request runs code on that machine.
name: GPU

on:
  workflow_dispatch:

permissions:
  contents: read

concurrency: gpu

jobs:
  gpu:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
      - run: python3 run.py gpu
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: reports-gpu
          path: build/gpu
