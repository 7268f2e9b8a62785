#!/usr/bin/env bash
# Builds the wheel into dist/, with the torch and the options of build/. What build/ has compiled comes from ccache.
set -euo pipefail
cd "$(dirname "$0")/.."

options=()
while IFS='=' read -r name value; do
  options+=("--config-settings=cmake.define.${name%:*}=$value")
done < <(grep -E '^(SHARDFIT_(CUDA_CRT|FUSED_KERNELS|GLOO_INCLUDE|UNITY|WERROR)|CMAKE_(CXX_COMPILER|PREFIX_PATH)):' build/CMakeCache.txt)

rm -f dist/shardfit-*.whl
CCACHE_BASEDIR=$PWD CMAKE_BUILD_PARALLEL_LEVEL=${JOBS:-$(scripts/jobs.sh)} \
  .venv/bin/python -m pip wheel --quiet --no-build-isolation --no-deps --wheel-dir dist "${options[@]}" .
ls dist/shardfit-*.whl
