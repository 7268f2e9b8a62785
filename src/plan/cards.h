// The devices that the planner knows, and the rates that its time model assumes for them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "plan/hardware.h"

namespace shardfit {

struct Card {
  std::string_view name;    // As --gpus takes it.
  std::string_view family;  // The word in the name that its driver reports.
  Bytes memory;             // As nvidia-smi reports it.
  int compute_capability = 0;
  double fp32_tflops = 0;  // Peak, without TF32.
  double half_tflops = 0;  // Peak, dense, summed in fp32.
  double memory_gb_per_second = 0;
  double link_gb_per_second = 0;  // NVLink, one way. 0: the ranks talk over PCIe.
  int pcie_generation = 0;
};

constexpr bool has_bf16(int compute_capability) { return compute_capability >= 80; }

const std::vector<Card>& known_cards();

// By name or family, in any case; a family such as "A100" means its smallest card. Null if there is none.
const Card* find_card(std::string_view name);

bool is_of_family(std::string_view driver_name, const Card& card);

// The card whose rates stand for a GPU that its driver calls `driver_name`: of that family if it is known, otherwise a
// common one of about that size.
const Card& nearest_card(std::string_view driver_name, Bytes memory);

// For one of a node's `local_ranks` ranks, with `threads` cores of its own.
Rates gpu_rates(const Card& card, int threads, int local_ranks);
Rates cpu_rates(int threads, int local_ranks);

}  // namespace shardfit
