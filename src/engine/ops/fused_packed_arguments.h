// What the kernels of ops/fused_packed_kernels.h are given. See ops/fused_arguments.h.
#pragma once

#include "ops/fused_arguments.h"

namespace shardfit::ops::fused {

constexpr int kUnpackedAtOnce = 8;  // By one thread: a word of 4-bit codes.
constexpr int kMomentBlock = 256;   // A warp takes one.

// The records of base/format.h.
struct Unpack {
  static constexpr const char* kName = "Unpack";
  void* to;
  const unsigned char* records;
  const float* values;         // [16], by code. Null: the codes are int8.
  const float* nested_values;  // [256]. Null: the scales are plain.
  Index count;
  Index block;       // Elements.
  int record_shift;  // A record has 2 to this power blocks.
  Index header_bytes;
  Index block_bytes;
  float int8_step;
};

struct MomentCode {
  const float* values;           // [256], by code.
  const unsigned char* nearest;  // By level.
};

// The kernel's type is that of the gradient.
struct AdamW8Bit {
  static constexpr const char* kName = "AdamW8Bit";
  float* weights;
  unsigned char* codes;  // As in ops/packed.h.
  float* scales;
  MomentCode first;
  MomentCode second;
  const void* gradient;
  void* as_bf16;  // Each receives the new weights, unless it is null.
  void* as_fp16;
  Index count;
  AdamFactors factors;
  float half_span;  // Of the levels.
};

}  // namespace shardfit::ops::fused
