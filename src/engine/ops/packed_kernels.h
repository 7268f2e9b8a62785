// The CPU's SIMD loops for ops/packed.h. The conventions are those of ops/kernels.h.
#pragma once

#include <cstdint>

#include "base/codes.h"

namespace shardfit::ops::kernels {

struct PackedKernels {
  void (*unpack)(void* to, const std::uint8_t* records, int64_t n, const Format& format);
  float (*largest_magnitude)(const float* values, int64_t n);
  // The codes of values * factor. With 4 bits, n is even.
  void (*pack_nibbles)(std::uint8_t* codes, const float* values, int64_t n, float factor, const FourBitBorders& code);
  void (*pack_bytes)(std::uint8_t* codes, const float* values, int64_t n, float factor);
  // One block of a moment, of at most kByteBlock elements, whose codes are every second byte. The second returns its
  // scale.
  void (*widen_moment)(float* to, const std::uint8_t* codes, int64_t n, float scale, const ByteCode& code);
  float (*narrow_moment)(std::uint8_t* codes, const float* from, int64_t n, const ByteCode& code);
};

PackedKernels packed_kernels(DType unpacked = DType::kFloat32);

}  // namespace shardfit::ops::kernels
