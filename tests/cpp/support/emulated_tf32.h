// The tensor cores' product of TF32, for support/emulated_gpu.h. Lane 4g + t of a warp holds, as in CUTLASS's traits of
// m16n8k8:  a = A[g][t], A[g+8][t], A[g][t+4], A[g+8][t+4];  b = B[t][g], B[t+4][g];  and the sums of rows g and g + 8
// in columns 2t and 2t + 1.
#pragma once

#include "support/emulated_tensor_cores.h"

namespace shardfit::ops::fused {

inline void multiply_tf32(float (&sums)[4][4], const float (&a)[4], const float (&b)[4][2]) {
  union Fragments {
    float values[12];  // a, then b
    unsigned bits[12];
  } own{{a[0], a[1], a[2], a[3], b[0][0], b[0][1], b[1][0], b[1][1], b[2][0], b[2][1], b[3][0], b[3][1]}};
  for (unsigned& bits : own.bits) bits &= ~0x1fffU;
  const Fragments* lanes = pooled_in_warp(own);
  const unsigned g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  for (unsigned k = 0; k < 8; ++k) {
    const float* left = lanes[4 * g + k % 4].values + k / 4 * 2;
    const float* even = lanes[8 * t + k % 4].values + 4 + k / 4;
    const float* odd = lanes[8 * t + 4 + k % 4].values + 4 + k / 4;
    for (float* four : sums) {
      four[0] += left[0] * *even;
      four[1] += left[0] * *odd;
      four[2] += left[1] * *even;
      four[3] += left[1] * *odd;
      even += 2;
      odd += 2;
    }
  }
}

}  // namespace shardfit::ops::fused
