#!/usr/bin/env bash
# Configures build/, or SHARDFIT_BUILD, against the torch of .venv. Arguments, and the words of CMAKE_ARGS, go to CMake.
set -euo pipefail
shopt -s nullglob
cd "$(dirname "$0")/.."

build=${SHARDFIT_BUILD:-build}
options=("-DSHARDFIT_PYTHON=$PWD/.venv/bin/python3")
# The program alone needs no test libraries.
[[ -f $build/build.ninja ]] || options+=(-DSHARDFIT_TESTS=OFF)
# CMake looks for these headers beside torch, which may be the user's own and live elsewhere.
for header in "$PWD"/.venv/lib/python*/site-packages/nvidia/*/include/crt/host_config.h*; do
  options+=("-DSHARDFIT_CUDA_CRT=${header%/crt/*}")
done
[[ -z ${CONDA_PREFIX:-} ]] || options+=("-DCMAKE_PREFIX_PATH=$CONDA_PREFIX")
read -ra extra <<<"${CMAKE_ARGS:-}"

cmake -S . -B "$build" -G Ninja "${options[@]}" "${extra[@]}" "$@" >/dev/null
