#!/usr/bin/env bash
# Makes the reports under conformance/reports/ for one backend, from the source tree alone.
# Usage: gpu_checks.sh BACKEND FOLDER [SANITIZER_TOOL...]
set -euo pipefail
backend=$1 folder=$2
shift 2
root=$(cd "$(dirname "$0")/.." && pwd)
PYTHONPATH=$(printf '%s:' "$root"/packages/*/src)$root/conformance/src${PYTHONPATH:+:$PYTHONPATH}
export PYTHONPATH
suite=(python3 -m samebits_conformance --backend "$backend" --gpu --complete --jobs "$(nproc)")

"${suite[@]}" --report "$folder/$backend.json"

# The sanitizer knows a buffer's extent only if each is an allocation of its own, without guards.
# A graph cannot be captured without the caching allocator.
for tool in "$@"; do
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$tool" --target-processes all \
        --show-backtrace no --error-exitcode 1 "${suite[@]}" --no-guards --skip '*:stream:*' --skip '*:huge:*' \
        --report "$folder/$backend-$tool.json" | tee "$folder/$backend-$tool.log"
done
