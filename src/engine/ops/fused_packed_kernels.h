// The fused kernels for packed state. See ops/fused_kernels.h. The tables of the codes are read through the L1 cache.
#pragma once

#include "ops/fused_kernels.h"
#include "ops/fused_packed_arguments.h"

namespace shardfit::ops::fused {

// Neighbouring threads read neighbouring words and write neighbouring packs.
template <class T>
void run(const Unpack& a) {
  constexpr int N = kUnpackedAtOnce;
  const Index blocks = (a.count + a.block - 1) / a.block;
  const Index record_bytes = a.header_bytes + (a.block_bytes << a.record_shift);
  for_each_pack<N>(blocks, a.block, [&](Index block, Index column, Index left_in_block) {
    const Index first = block * a.block + column;
    const Index left = a.count - first < left_in_block ? a.count - first : left_in_block;
    if (left <= 0) return;
    const Index in_record = block - (block >> a.record_shift << a.record_shift);
    const unsigned char* record = a.records + (block >> a.record_shift) * record_bytes;
    const auto* header = reinterpret_cast<const float*>(record);
    const float scale =
        a.nested_values == nullptr ? header[0] : a.nested_values[record[8 + in_record]] * header[0] + header[1];
    const auto* words = reinterpret_cast<const unsigned*>(record + a.header_bytes + in_record * a.block_bytes);
    Floats<N> values;
    if (a.values != nullptr) {
      const unsigned word = words[column / N];
      SHARDFIT_EACH_LANE(i, N) values[i] = a.values[(word >> (4 * (i ^ 1))) & 15U] * scale;
    } else {
      const unsigned low = words[column / 4];
      const unsigned high = left > 4 ? words[column / 4 + 1] : 0;
      SHARDFIT_EACH_LANE(i, N) {
        values[i] =
            static_cast<float>(static_cast<signed char>((i < 4 ? low : high) >> (8 * (i % 4)))) * scale * a.int8_step;
      }
    }
    store(static_cast<T*>(a.to) + first, left, values);
  });
}

// A thread's part of a block of moments.
constexpr int kMomentPack = kMomentBlock / kWarp;
using MomentCodes = Pack<unsigned char, 2 * kMomentPack>;

// Sets every second code, from `which` on, and returns the block's scale. Every thread of the warp must call this.
inline float narrow_moment(MomentCodes& codes, int which, const Floats<kMomentPack>& values, const MomentCode& code,
                           float half_span) {
  float scale = 0;
  SHARDFIT_EACH_LANE(i, kMomentPack) scale = fmaxf(scale, fabsf(values[i]));
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    scale = fmaxf(scale, __shfl_xor_sync(0xffffffffU, scale, distance));
  }
  const float inverse = 1 / fmaxf(scale, __uint_as_float(0x00800000U));  // The least normal number.
  SHARDFIT_EACH_LANE(i, kMomentPack) {
    const float level = (fminf(fmaxf(values[i] * inverse, -1.0F), 1.0F) + 1) * half_span + 0.5F;
    codes.lanes[2 * i + which] = code.nearest[static_cast<int>(level)];
  }
  return scale;
}

template <class T>
void run(const AdamW8Bit& a) {
  constexpr int N = kMomentPack;
  const Index at_once = static_cast<Index>(blockDim.x) * N;  // All threads of a block take as many turns.
  for_each_item((a.count + at_once - 1) / at_once * blockDim.x, [&](Index item) {
    const Index first = item * N;
    const Index left = a.count - first;
    unsigned char* stored = a.codes + 2 * first;
    float* scales = a.scales + 2 * (first / kMomentBlock);
    const bool whole = moves_at_once<2 * N>(stored, 2 * left);
    MomentCodes codes;
    if (whole) {
      codes = *reinterpret_cast<const MomentCodes*>(stored);
    } else {
      SHARDFIT_EACH_LANE(i, 2 * N) codes.lanes[i] = i < 2 * left ? stored[i] : 0;
    }
    Floats<N> w = load<N>(a.weights + first, left);
    const Floats<N> gradient = load<N>(static_cast<const T*>(a.gradient) + first, left);
    Floats<N> m;
    Floats<N> v;
    SHARDFIT_EACH_LANE(i, N) {
      m[i] = i < left ? a.first.values[codes.lanes[2 * i]] * scales[0] : 0;
      v[i] = i < left ? a.second.values[codes.lanes[2 * i + 1]] * scales[1] : 0;
      adam_element(w[i], m[i], v[i], gradient[i], a.factors);
    }
    store(a.weights + first, left, w);
    if (a.as_bf16 != nullptr) store(static_cast<BFloat16*>(a.as_bf16) + first, left, w);
    if (a.as_fp16 != nullptr) store(static_cast<Float16*>(a.as_fp16) + first, left, w);

    // The new scales depend on what every thread of the warp has read of the old ones, so those reads are over.
    const float first_scale = narrow_moment(codes, 0, m, a.first, a.half_span);
    const float second_scale = narrow_moment(codes, 1, v, a.second, a.half_span);
    if (left > 0 && first % kMomentBlock == 0) {
      scales[0] = first_scale;
      scales[1] = second_scale;
    }
    if (whole) {
      *reinterpret_cast<MomentCodes*>(stored) = codes;
    } else {
      SHARDFIT_EACH_LANE(i, 2 * N) {
        if (i < 2 * left) stored[i] = codes.lanes[i];
      }
    }
  });
}

}  // namespace shardfit::ops::fused
