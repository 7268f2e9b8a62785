#include "plan/cards.h"

#include <algorithm>
#include <cctype>

#include "base/text.h"

namespace shardfit {
namespace {

// Measured on an AMD EPYC with AVX2, for one core. bf16 is widened to fp32, so it runs at the same rate.
constexpr double kCoreFlops = 78e9;
constexpr double kCoreMemoryRate = 10e9;
constexpr double kCoreAttentionFlops = 40e9;
constexpr double kCpuLinkRate = 4e9;

// NOT MEASURED: rules of thumb. They rank placements and scale the estimated time; no size depends on them.
constexpr double kProductShare = 0.65;  // Of a card's peak, in large matrix products.
constexpr double kAttentionShare = 0.35;
constexpr double kCollectiveSeconds = 5e-5;
constexpr double kTransferShare = 0.75;    // Of the peak of a card's memory or link.
constexpr double kNodeMemoryRate = 200e9;  // Where more cores stop helping.
constexpr double kCardNetworkRate = 20e9;  // One 200 Gbit/s adapter for each card.
constexpr double kCpuNetworkRate = 1.1e9;  // 10 Gbit/s Ethernet for a node.
constexpr double kNodeDiskRate = 2e9;      // One NVMe drive, reading and writing in turn.

double host_memory_rate(int threads, int local_ranks) {
  return std::min(kCoreMemoryRate * threads, kNodeMemoryRate / local_ranks);
}

// "NVIDIA A100-SXM4-80GB" holds the word "a100", but not "a10".
bool holds_word(std::string_view name, std::string_view word) {
  std::string text = lower(name);
  std::ranges::replace_if(
      text, [](unsigned char c) { return std::isalnum(c) == 0; }, ' ');
  return (" " + text + " ").find(" " + lower(word) + " ") != std::string::npos;
}

}  // namespace

const std::vector<Card>& known_cards() {
  // NOT MEASURED: the figures that NVIDIA publishes for each card (its SXM form where it has one), and the memory that
  // nvidia-smi commonly shows. Within a family, the smallest comes first.
  static const std::vector<Card> cards = {
      {"T4", "T4", mib(15360), 75, 8.1, 65, 320, 0, 3},
      {"V100-16GB", "V100", mib(16384), 70, 15.7, 125, 900, 150, 3},
      {"V100-32GB", "V100", mib(32768), 70, 15.7, 125, 900, 150, 3},
      {"A10", "A10", mib(23028), 86, 31.2, 125, 600, 0, 4},
      {"A100-40GB", "A100", mib(40960), 80, 19.5, 312, 1555, 300, 4},
      {"A100-80GB", "A100", mib(81920), 80, 19.5, 312, 2039, 300, 4},
      {"L4", "L4", mib(23034), 89, 30.3, 121, 300, 0, 4},
      {"L40S", "L40S", mib(46068), 89, 91.6, 362, 864, 0, 4},
      {"RTX3090", "3090", mib(24576), 86, 35.6, 71, 936, 0, 4},
      {"RTX4090", "4090", mib(24564), 89, 82.6, 165, 1008, 0, 4},
      {"RTX5090", "5090", mib(32607), 120, 104.8, 209.5, 1792, 0, 5},
      {"H20", "H20", mib(97871), 90, 44, 148, 4000, 450, 5},
      {"H100-80GB", "H100", mib(81559), 90, 67, 989, 3350, 450, 5},
      {"H200", "H200", mib(143771), 90, 67, 989, 4800, 450, 5},
      {"B200", "B200", mib(183359), 100, 75, 2250, 7700, 900, 5},
  };
  return cards;
}

const Card* find_card(std::string_view name) {
  const std::string wanted = lower(name);
  for (const Card& card : known_cards()) {
    if (lower(card.name) == wanted || lower(card.family) == wanted) return &card;
  }
  return nullptr;
}

bool is_of_family(std::string_view driver_name, const Card& card) { return holds_word(driver_name, card.family); }

const Card& nearest_card(std::string_view driver_name, Bytes memory) {
  const auto distance = [&](const Card& card) { return std::max(card.memory - memory, memory - card.memory); };
  const Card* best = nullptr;
  for (const Card& card : known_cards()) {
    if (is_of_family(driver_name, card) && (best == nullptr || distance(card) < distance(*best))) best = &card;
  }
  return best != nullptr ? *best : *find_card(memory < gib(36) ? "A10" : "A100-80GB");
}

Rates gpu_rates(const Card& card, int threads, int local_ranks) {
  const double pcie = 16e9 * (1 << (card.pcie_generation - 3)) * kTransferShare;  // 16 lanes.
  // Without NVLink, what one card sends to another crosses the bus twice.
  const double link = card.link_gb_per_second > 0 ? card.link_gb_per_second * 1e9 * kTransferShare : pcie / 2;
  return {.fp32_flops = card.fp32_tflops * 1e12 * kProductShare,
          .half_flops = card.half_tflops * 1e12 * kProductShare,
          .memory = card.memory_gb_per_second * 1e9 * kTransferShare,
          .link = link,
          .network = std::min(link, kCardNetworkRate * local_ranks),
          .host_copy = std::min(pcie, kNodeMemoryRate / local_ranks),
          .host_memory = host_memory_rate(threads, local_ranks),
          .disk = kNodeDiskRate / local_ranks,
          .fp32_attention_flops = card.fp32_tflops * 1e12 * kAttentionShare,
          .half_attention_flops = card.half_tflops * 1e12 * kAttentionShare,
          .collective_seconds = kCollectiveSeconds,
          .fp32_peak_flops = card.fp32_tflops * 1e12,
          .half_peak_flops = card.half_tflops * 1e12};
}

Rates cpu_rates(int threads, int local_ranks) {
  const double memory = host_memory_rate(threads, local_ranks);
  return {.fp32_flops = kCoreFlops * threads,
          .half_flops = kCoreFlops * threads,
          .memory = memory,
          .link = kCpuLinkRate,
          .network = kCpuNetworkRate / local_ranks,
          .host_copy = memory / 2,  // Each byte is read and written.
          .host_memory = memory,
          .disk = kNodeDiskRate / local_ranks,
          .fp32_attention_flops = kCoreAttentionFlops * threads,
          .half_attention_flops = kCoreAttentionFlops * threads,
          .collective_seconds = kCollectiveSeconds};
}

}  // namespace shardfit
