// The reduction of gradients among CPU ranks whose rings and stored gradients lie in one memory (shared_buffers.h).
//
// It is one pass: each term is read where it lies, and the sum is stored and measured while it is in the cache. Any
// rank can make any shard's sum, so the one that has waited longest makes that of the last to arrive, which has the
// most work left. The bits do not depend on who does it.
#pragma once

#include <cstdint>

#include "zero/sharding.h"

namespace shardfit {

class SharedSums {
 public:
  // What a rank tells the others in a reduction. The shared buffer "gradient_notes" has one for each rank.
  struct Note {
    double arrival;   // Seconds of the host's steady clock.
    int64_t threads;  // They decide the order in which squares are added.
    std::uint64_t rounding_seed;
    double squares;  // Of its shard's sum. Written by the rank that made that.
  };

  struct Request {
    Tensor whole;  // This rank's terms, in its ring. All ranks use the same slot.
    Range stored;  // Where each rank stores its shard.
    bool replace;
    std::uint64_t rounding_seed;
    Tensor squares;  // fp64 [1], to which the squares of this rank's shard are added. May be undefined.
  };

  static bool possible(const Memory& memory) { return memory.is_shared("gradient_notes"); }
  SharedSums(const Memory& memory, at::ScalarType stored, Collectives& shard_group);

  // A collective, for the exchange stream.
  void reduce(const Request& request) const;

 private:
  void make_sum(int owner, const Request& request, Note& note) const;

  Collectives& ranks_;
  Tensor rings_;   // fp32 [ranks, elements]
  Tensor stored_;  // [ranks, elements]
  Tensor notes_;   // Bytes.
  Tensor scratch_;
};

}  // namespace shardfit
