// The buffer list: everything that a rank holds. `plan` prints it, and `train` allocates exactly it, once.
#pragma once

#include <string_view>
#include <vector>

#include "arch/model_spec.h"
#include "hardware/hardware.h"
#include "plan/layout.h"
#include "shard/placement.h"

namespace shardfit {

enum class Category { kWeights, kGradients, kMoments, kActivations, kCommunication, kReserve };

// For how long a buffer's content matters. The memory itself is held from start to end.
enum class Lifetime { kRun, kStep, kSweep, kLayer, kPass };

std::string_view name_of(Category category);
std::string_view name_of(Lifetime lifetime);

// Known by name and tier together. A reserve is not allocated: it is what libraries take on their own.
struct Buffer {
  std::string_view name;  // A literal.
  Category category = Category::kReserve;
  Tier tier = Tier::kDevice;
  Lifetime lifetime = Lifetime::kRun;
  Bytes size;  // Positive; a multiple of 4096 unless a reserve.
};

// Every buffer, and every equal part of one, starts on a disk block.
constexpr int64_t kBufferAlignment = 4096;

// An offloaded layer input is on its way, or read, or written.
constexpr int64_t kInputRingSlots = 3;
// The host update holds up to four slots, while one set fills and another drains.
constexpr int64_t kStagingSlots = 12;
// The fp64 sums that each rank shares at the end of a step.
constexpr int64_t kSumsPerRank = 40;
// fp32 values that the head and the loss exchange for each target. See model/head.h.
constexpr int64_t kSumsPerTarget = 5;

// The int32 indices of a sweep: each token's position, second position, dropout key, and place and id in its tile.
constexpr int64_t kIndicesPerToken = 5;
// Rows that are dealt at a time outside a step, for each rank.
constexpr int64_t kRowsDealtAtOnce = 256;

// How many of the head's outputs the host holds at most, for a loss that it works out.
struct VectorCounts {
  int64_t with_gradient = 0;  // Those of a step.
  int64_t all = 0;            // Those of a step or of the evaluation set.
};

// What the sizes follow from, besides the placement. Holds references.
struct BufferInputs {
  const ModelSpec& spec;
  const ModelLayout& layout;
  DeviceKind kind;
  const RankHardware& hardware;
  int64_t longest_row;  // Tokens.
  Bytes data;           // The tokenised rows, which every process holds.
  VectorCounts vectors;
  bool shares_prompts = false;  // Rows may fork after a prompt that they hold once.
  Bytes decoding = {};          // Of images, ahead of their use.
  int64_t most_patches = 0;     // Of one row.
};

// Takes microseconds, so a search may call it freely.
std::vector<Buffer> list_buffers(const BufferInputs& inputs, const Placement& placement, const RankPlacement& rank);

// The fp32 sums that the ranks share about their routers: picks by layer and expert, and scores by expert.
int64_t router_sums(const ModelLayout& layout, int ranks);

// The layers that have a backward, which are the last ones. Only they keep activations or save their inputs.
int64_t backward_layers(const ModelLayout& layout);

// The equal parts of "layer_inputs": one for each layer that has a backward, one for the last layer's output, and a
// spare one if some layers have none.
int64_t layer_input_slots(const ModelLayout& layout);

Bytes total(const std::vector<Buffer>& buffers, Tier tier);
Bytes total(const std::vector<Buffer>& buffers, Tier tier, Category category);

}  // namespace shardfit
