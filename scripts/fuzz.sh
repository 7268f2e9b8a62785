#!/usr/bin/env bash
# fuzz.sh SECONDS [TARGET...]: runs the fuzzers that `make fuzz` has built, one after another; by default all.
# A finding ends the run, and is left in build/fuzz/findings. What is learned stays in build/fuzz/corpus.
set -euo pipefail
cd "$(dirname "$0")/../build/fuzz"

seconds=$1
shift
targets=("$@")
((${#targets[@]} > 0)) || mapfile -t targets < <(ls corpus)
[[ ! -w /dev/shm ]] || export TMPDIR=/dev/shm # Each input is written to a file.
mkdir -p findings logs

for target in "${targets[@]}"; do
  if ! "fuzz/fuzz_$target" "corpus/$target" -max_total_time="$seconds" -max_len=16384 -timeout=60 \
    -artifact_prefix="findings/$target-" 2>"logs/$target"; then
    tail -n 60 "logs/$target" >&2
    echo "error: $target has a finding. The whole log is build/fuzz/logs/$target." >&2
    exit 1
  fi
  echo "$target: $(tail -n 1 "logs/$target")"
done
