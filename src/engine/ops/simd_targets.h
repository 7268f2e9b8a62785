// The instruction sets that the kernels are compiled for: plain C++, AVX2, AVX-512 and NEON. Each further one would
// compile every kernel once more. Include this before any Highway header.
#pragma once

#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
