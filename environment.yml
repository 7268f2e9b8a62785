# The compiler and libraries, for machines without root or apt:
#   conda env create -f environment.yml && conda activate shardfit && make demo
# torch is not listed: `make` installs its wheel into .venv.
name: shardfit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - gcc_linux-64=12
  - gxx_linux-64=12
  - make
  - cmake>=3.22
  - ninja
  - pkg-config
  - ccache
  - mold
  - fmt=9
  - nlohmann_json>=3.11
  - openssl
  - yaml-cpp
  - oniguruma
  - libutf8proc
  - xxhash
  - libsentencepiece
  - libhwy
  - gtest
  - gmock
  - rapidcheck
  - clang-format=14
  - clang-tools=22
  - llvm-openmp
