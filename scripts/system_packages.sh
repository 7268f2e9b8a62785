#!/usr/bin/env bash
# Installs the tools and libraries that are missing; with --dev, also those of the tests and linters, and with --fuzz,
# clang and libFuzzer. With --check it installs nothing, and fails if a build by pip would lack something.
# It looks for the things themselves, so it makes no difference where they came from.
set -euo pipefail

# Debian's package, then a command or a <header> that shows its presence.
needs=(
  "g++ ${CXX:-c++}"
  "pkg-config pkg-config"
  "libfmt-dev <fmt/core.h>"
  "libgloo-dev <gloo/algorithm.h>"
  "libhwy-dev <hwy/highway.h>"
  "libonig-dev <oniguruma.h>"
  "libsentencepiece-dev <sentencepiece_processor.h>"
  "libssl-dev <openssl/evp.h>"
  "libutf8proc-dev <utf8proc.h>"
  "libxxhash-dev <xxhash.h>"
  "libyaml-cpp-dev <yaml-cpp/yaml.h>"
  "nlohmann-json3-dev <nlohmann/json.hpp>"
)
dev_needs=(
  "ccache ccache" # The wheel is tested without compiling everything again.
  "clang-format clang-format"
  "clang-tidy-22 clang-tidy-22"
  "iproute2 ip"
  "libgmock-dev <gmock/gmock.h>"
  "libgtest-dev <gtest/gtest.h>"
  "librapidcheck-dev <rapidcheck.h>"
  "openmpi-bin mpirun"
)
# These only shorten a build. They come along with other packages, but are no reason to call apt.
extras=(ccache mold)

# Looks among clang's own files. For one, clang-tidy cannot parse the omp.h of g++.
clang_has() {
  local tool
  tool=$(command -v clang-tidy-22 || command -v clang++-22) || return 1
  compgen -G "$(dirname "$(readlink -f "$tool")")/../lib*/clang/*/$1" >/dev/null
}

# Prints a package a line. One run of the preprocessor looks for all the headers.
find_missing() {
  local need package sign probe="" libraries=() compiler
  for need in "${needs[@]}"; do
    read -r package sign _ <<<"$need"
    if [[ $sign == "<"* ]]; then
      probe+="#if !__has_include($sign)"$'\n'"$package"$'\n#endif\n'
      libraries+=("$package")
    else
      command -v "$sign" >/dev/null || echo "$package"
    fi
  done
  read -ra compiler <<<"${CXX:-c++} ${CPPFLAGS:-} ${CXXFLAGS:-}"
  "${compiler[@]}" -E -P -x c++ - <<<"$probe" 2>/dev/null || printf '%s\n' "${libraries[@]}"
  [[ $mode == --check || -x .venv/bin/pip ]] || "${PYTHON:-python3}" -c 'import ensurepip' 2>/dev/null || echo python3-venv
  [[ $mode != --dev ]] || clang_has "include/omp.h" || echo libomp-22-dev
  [[ $mode != --fuzz ]] || clang_has "lib/*/libclang_rt.fuzzer*.a" || echo libclang-rt-22-dev
}

cd "$(dirname "$0")/.."
mode=${1:-}
[[ $mode == --check ]] || needs+=("cmake cmake" "ninja-build ninja") # pip brings its own.
[[ $mode != --dev ]] || needs+=("${dev_needs[@]}")
[[ $mode != --fuzz ]] || needs+=("clang-22 clang++-22")
read -ra missing <<<"$(find_missing | xargs)"
((${#missing[@]} > 0)) || exit 0

if [[ -n ${CONDA_PREFIX:-} ]]; then
  echo "note: a conda environment is active, so apt is not used. Not found, by Debian's names: ${missing[*]}." >&2
  echo "If the build fails, see environment.yml and docs/install.md." >&2
  exit 0
fi

if [[ $mode == --check ]]; then
  echo "Building shardfit takes some system packages. On Debian or Ubuntu, run" >&2
  echo "  sudo apt-get install ${missing[*]}" >&2
  echo "and then pip again. For other systems, see docs/install.md." >&2
  exit 1
fi

as_root=()
((EUID == 0)) || as_root=(sudo -n)
if ! command -v apt-get >/dev/null || ! "${as_root[@]}" true 2>/dev/null; then
  cat >&2 <<END
error: some packages are missing, and installing them takes apt and root. On Debian or Ubuntu, run
  sudo apt-get install ${missing[*]} ${extras[*]}
Elsewhere, or without root, use the conda environment in environment.yml. See docs/install.md.
END
  exit 1
fi

echo "Installing ${missing[*]} ${extras[*]}" >&2
apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
"${apt[@]}" update || echo "warning: some package lists could not be updated" >&2
"${apt[@]}" install -y --no-install-recommends "${missing[@]}" "${extras[@]}"
