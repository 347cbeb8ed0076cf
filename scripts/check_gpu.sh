#!/usr/bin/env bash
# Runs every GPU test and benchmark. Needs the dependencies, pytest and Hypothesis, but no install or network.
# A failed step does not stop the others. The total timeout is 570 seconds; a step that exceeds it fails.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="src:kernels${PYTHONPATH:+:$PYTHONPATH}" HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1

run_step() {
    local start=$SECONDS remaining_seconds=$((570 - SECONDS)) status=124
    echo "== $*"
    if ((remaining_seconds > 0)); then
        timeout --foreground --kill-after=10 "$remaining_seconds" python "$@"
        status=$?
    fi
    echo "== exit status $status after $((SECONDS - start)) s"
    return "$status"
}

python -c 'import torch; print(torch.cuda.get_device_name())' || exit
failed=0

# The tests spend their time compiling on the CPU, so they run in parallel.
logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT
pids=()
for file in $(grep -rlE --include='test_*.py' 'mark\.gpu|from triton_device' tests); do
    run_step -m pytest -q -m gpu -p no:cacheprovider "$file" >"$logs/$(basename "$file")" 2>&1 &
    pids+=($!)
done
for pid in "${pids[@]}"; do wait "$pid" || failed=1; done
cat "$logs"/*

run_step -m scripts.benchmark_linear --device cuda --threads 1 --bits 2 4 --tokens 1 16 2048 || failed=1
run_step -m scripts.benchmark_gpu generate || failed=1
run_step -m scripts.benchmark_gpu quantize || failed=1
exit "$failed"
