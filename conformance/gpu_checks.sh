#!/usr/bin/env bash
# Makes the reports under conformance/reports/ for one backend, from the source tree alone.
# Usage: gpu_checks.sh BACKEND FOLDER CHECK...   where a check is suite, memcheck or racecheck.
set -euo pipefail
backend=$1 folder=$2
shift 2
root=$(cd "$(dirname "$0")/.." && pwd)
PYTHONPATH=$(printf '%s:' "$root"/packages/*/src)$root/conformance/src${PYTHONPATH:+:$PYTHONPATH}
# Processes take turns on the GPU, so more of them only pay while kernels are still being compiled.
jobs=${JOBS:-4}
export PYTHONPATH OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
suite=(python3 -m samebits_conformance --backend "$backend" --gpu --complete)

# The sanitizer knows a buffer's extent only if each is an allocation of its own, without guards,
# and torch cannot capture a graph without its caching allocator, as a model on Triton does. API errors
# are off, since cuda-bindings probes the driver for functions that it may lack. Each shard has a
# sanitizer of its own.
sanitize() {
    local log=$folder/$backend-$1.log shards=() status=0 skip=(--skip '*:stream:*' --skip '*:huge:*')
    if [ "$backend" = triton ]; then skip+=(--skip 'model:*'); fi
    for shard in $(seq -w "$jobs"); do
        PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$1" --error-exitcode 1 \
            --report-api-errors no --show-backtrace no "${suite[@]}" --shard "$shard/$jobs" \
            --no-guards "${skip[@]}" >"$log.$shard" 2>&1 &
        shards+=($!)
    done
    for shard in "${shards[@]}"; do wait "$shard" || status=1; done
    grep -hv ' cases in ' "$log".* >"$log"
    rm "$log".*
    sort "$log" | uniq -c
    return $status
}

for check in "$@"; do
    if [ "$check" = suite ]; then
        "${suite[@]}" --jobs "$jobs" --report "$folder/$backend.json"
    else
        sanitize "$check"
    fi
done
