#!/usr/bin/env bash
# What `make demo` runs once the program is built.
set -euo pipefail
cd "$(dirname "$0")/../.."

if [[ -v CUDA_VISIBLE_DEVICES ]]; then
  gpus=$(tr , ' ' <<<"$CUDA_VISIBLE_DEVICES" | wc -w)
else
  gpus=$(nvidia-smi -L 2>/dev/null | grep -c '^GPU' || true)
fi
# Two ranks cannot share a GPU. A single one takes two micro-batches a step, so that the steps hold the same rows.
ranks=(--nproc 2)
((gpus != 1)) || ranks=(--nproc 1 --gradient_accumulation_steps 2)

echo "build/shardfit train examples/demo/job.yaml ${ranks[*]}"
build/shardfit train examples/demo/job.yaml "${ranks[@]}"
.venv/bin/python examples/demo/ask.py
