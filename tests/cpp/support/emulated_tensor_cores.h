// The instructions that ops/fused_grouped_kernels.h takes from a card, as the PTX manual defines them. A part of
// support/emulated_gpu.h.
//
// An asynchronous copy happens as late as it may, so a missing wait gives a wrong result.
#pragma once

#include <cstring>
#include <deque>

namespace shardfit::ops::fused {

constexpr int kArchitecture = 900;

// ---- cp.async

struct PendingCopies {
  struct Copy {
    void* to;
    const void* from;
    int bytes;
  };
  std::vector<Copy> open;
  std::deque<std::vector<Copy>> batches;

  static PendingCopies& own() {
    static std::array<PendingCopies, kMostThreads> all;
    return all.at(threadIdx.x);
  }
};

inline void start_copy(void* to, const void* from, int bytes) {
  SHARDFIT_ASSERT((reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from)) % kPackBytes == 0);
  std::memset(to, 0xff, kPackBytes);  // NaNs, for whoever still reads what was there.
  PendingCopies::own().open.push_back({to, from, bytes});
}

inline void end_batch_of_copies() {
  PendingCopies::own().batches.push_back(std::exchange(PendingCopies::own().open, {}));
}

template <int kLeft>
void wait_for_copies() {
  for (auto& batches = PendingCopies::own().batches; std::ssize(batches) > kLeft; batches.pop_front()) {
    for (const PendingCopies::Copy& copy : batches.front()) {
      std::memset(copy.to, 0, kPackBytes);
      std::memcpy(copy.to, copy.from, copy.bytes);
    }
  }
}

// ---- Instructions of a whole warp

// Gives `own` to the warp, and returns what each of its lanes gave. Two copies take turns, since a lane may get to the
// next such instruction before the others have read this one's.
template <class Value>
const Value* pooled_in_warp(const Value& own) {
  static Value given[2][kMostThreads];
  static unsigned turns[kMostThreads];
  Value* pool = given[turns[threadIdx.x]++ % 2];
  pool[threadIdx.x] = own;
  EmulatedBlock::current().shuffle(0, 0);
  return pool + threadIdx.x / kWarp * kWarp;
}

// ldmatrix.m8n8.x4: of each matrix, a lane gets two neighbours in row lane / 4, or in that column if transposed.
template <bool kTransposed>
void load_matrices(unsigned (&to)[4], const void* row) {
  struct Row {
    unsigned short elements[8];
  } own{};
  std::memcpy(&own, row, sizeof(own));
  const Row* rows = pooled_in_warp(own);
  const unsigned line = threadIdx.x % kWarp / 4;
  const unsigned pair = threadIdx.x % 4 * 2;
  for (int matrix = 0; matrix < 4; ++matrix, rows += 8) {
    const unsigned low = kTransposed ? rows[pair].elements[line] : rows[line].elements[pair];
    const unsigned high = kTransposed ? rows[pair + 1].elements[line] : rows[line].elements[pair + 1];
    to[matrix] = low | high << 16;
  }
}

// mma.m16n8k16. Lane 4g + t holds depths 2t, 2t + 1, 2t + 8 and 2t + 9 of a's rows g and g + 8 and of b's column g, and
// the sums of those rows in columns 2t and 2t + 1.
template <bool kBFloat16>
void multiply_fragments(float (&sums)[4], const unsigned (&a)[4], unsigned b_first, unsigned b_second) {
  struct Lines {
    float rows[2][4];
    float column[4];
  } own{};
  const auto unpack = [](float* to, unsigned pair) {
    to[0] = kBFloat16 ? __uint_as_float(pair << 16) : fp16_to_float(pair & 0xffffU);
    to[1] = kBFloat16 ? __uint_as_float(pair & 0xffff0000U) : fp16_to_float(pair >> 16);
  };
  for (int i = 0; i < 4; ++i) unpack(&own.rows[i % 2][i / 2 * 2], a[i]);
  unpack(&own.column[0], b_first);
  unpack(&own.column[2], b_second);
  const Lines* lanes = pooled_in_warp(own);
  for (unsigned i = 0; i < 4; ++i) {
    for (unsigned t = 0; t < 4; ++t) {
      const float* row = lanes[threadIdx.x % kWarp / 4 * 4 + t].rows[i / 2];
      const float* column = lanes[(threadIdx.x % 4 * 2 + i % 2) * 4 + t].column;
      sums[i] += row[0] * column[0] + row[1] * column[1] + row[2] * column[2] + row[3] * column[3];
    }
  }
}

}  // namespace shardfit::ops::fused
