#!/usr/bin/env bash
# Prints how many compilers to run at once: one for each core, as far as each gets 2 GiB.
set -euo pipefail

free_kib=$(awk '/^MemAvailable:/ {print $2}' /proc/meminfo)
for file in /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes; do
  limit=$(cat "$file" 2>/dev/null || true)
  if [[ $limit =~ ^[0-9]+$ ]] && ((limit / 1024 < free_kib)); then free_kib=$((limit / 1024)); fi
done

cores=$(env -u OMP_NUM_THREADS nproc)
jobs=$((free_kib / (2 * 1024 * 1024)))
echo $((jobs < 1 ? 1 : jobs > cores ? cores : jobs))
