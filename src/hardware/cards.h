// The cards that the planner knows, and the names that they go by.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "base/units.h"

namespace shardfit {

struct Card {
  std::string_view name;  // As plans print it.
  int nominal_gb = 0;     // What it is sold as.
  Bytes memory;           // What CUDA offers, which is less than nvidia-smi shows.
  int compute_capability = 0;
  double fp32_tflops = 0;  // Peak, without TF32.
  double half_tflops = 0;  // Peak, dense, summed in fp32.
  double memory_gb_per_second = 0;
  double link_gb_per_second = 0;  // NVLink, one way. 0: the ranks talk over PCIe.
  double pcie_gb_per_second = 0;  // One way.
};

constexpr bool has_bf16(int compute_capability) { return compute_capability >= 80; }

const std::vector<Card>& known_cards();

// By a name as people type it, or as the driver gives it: "4090", "rtx 6000 ada", "a100_80g", "NVIDIA A100-SXM4-80GB".
// Without a size, a model that comes in several means its smallest. Null if there is none.
const Card* find_card(std::string_view name);

// A known model with another size of memory, as in "RTX 4090 48GB". It keeps the known one's name.
std::optional<Card> find_resized_card(std::string_view name);

// The card whose rates stand for a GPU that its driver calls `driver_name`: that model, else the one that it is a
// variant of, else a common one of about that size.
const Card& nearest_card(std::string_view driver_name, Bytes memory);

}  // namespace shardfit
