#include "hardware/assumed_rates.h"

#include <algorithm>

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

}  // namespace

Rates gpu_rates(const Card& card, int threads, int local_ranks) {
  const double pcie = card.pcie_gb_per_second * 1e9 * kTransferShare;
  // Without NVLink, what one card sends to another crosses the bus twice.
  const double link = card.link_gb_per_second > 0 ? card.link_gb_per_second * 1e9 * kTransferShare : pcie / 2;
  return {.fp32_flops = card.fp32_tflops * 1e12 * kProductShare,
          .half_flops = card.half_tflops * 1e12 * kProductShare,
          .memory = card.memory_gb_per_second * 1e9 * kTransferShare,
          .link = link,
          .network = std::min(link, kCardNetworkRate * local_ranks),
          .network_share = std::min(pcie, kCardNetworkRate),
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
          .network_share = kCpuNetworkRate / local_ranks,
          .host_copy = memory / 2,  // Each byte is read and written.
          .host_memory = memory,
          .disk = kNodeDiskRate / local_ranks,
          .fp32_attention_flops = kCoreAttentionFlops * threads,
          .half_attention_flops = kCoreAttentionFlops * threads,
          .collective_seconds = kCollectiveSeconds};
}

}  // namespace shardfit
