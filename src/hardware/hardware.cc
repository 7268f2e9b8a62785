#include "hardware/hardware.h"

#include <fmt/core.h>
#include <sched.h>

#include <algorithm>
#include <cmath>
#include <thread>

#include "base/error.h"
#include "base/text.h"
#include "hardware/assumed_rates.h"
#include "hardware/calibration.h"
#include "hardware/cards.h"
#include "hardware/described_cards.h"
#include "hardware/gpu_probe.h"
#include "hardware/machine.h"

namespace shardfit {
namespace {

constexpr int kMostRanks = 65536;

// Of the available RAM, where the user gives no limit. The rest is for the page cache and for other programs.
constexpr int64_t kCpuPercent = 80;
constexpr int64_t kGpuHostPercent = 90;

// What a CPU rank needs outside its arena, its rows aside: the staging slots at their largest, and the indices.
constexpr Bytes kCpuHostPerRank = mib(64);

constexpr int kDescribedThreads = 8;  // Cores for each card, as is usual in a GPU server.

// Of the Python processes that run beside rank 0: one for each tracker, and one that draws.
Bytes companion_memory(const OutputSettings& output) {
  return mib(256) * std::ssize(output.trackers) + mib(output.plot_loss ? 128 : 0);
}

std::optional<Bytes> asked_device_memory(const ResourceSettings& resources, std::size_t local_rank) {
  if (resources.device_memory.empty()) return std::nullopt;
  return resources.device_memory[resources.device_memory.size() == 1 ? 0 : local_rank];
}

// On a CPU both tiers are the same RAM. A tier without a limit gets what the other leaves.
void divide_ram(Bytes available, const ResourceSettings& resources, const std::vector<int>& ranks, NodeHardware& node,
                Hardware& hardware) {
  const Bytes pool = available / 100 * kCpuPercent;
  const Bytes least_host = std::min(launcher_memory({}) + kCpuHostPerRank * std::ssize(ranks), pool / 2);
  if (resources.device_memory.empty()) {
    // A host limit that covers the whole pool limits nothing.
    node.pooled = resources.host_memory.value_or(pool) >= pool;
    const Bytes host = node.pooled ? least_host : resources.host_memory.value_or(pool);
    for (const int rank : ranks) hardware.ranks[rank].budget = (pool - host) / std::ssize(ranks);
    node.host = host;
    return;
  }

  const Bytes room = available - std::min(least_host, resources.host_memory.value_or(least_host));
  const auto asked = [&](std::size_t local) {
    return std::min(asked_device_memory(resources, local).value_or(room), room);
  };
  double all_asked = 0;
  for (std::size_t local = 0; local < ranks.size(); ++local) all_asked += static_cast<double>(asked(local).count);
  const double scale = all_asked > room.count ? room.count / all_asked : 1;
  Bytes granted;
  for (std::size_t local = 0; local < ranks.size(); ++local) {
    granted += hardware.ranks[ranks[local]].budget = {static_cast<int64_t>(asked(local).count * scale)};
  }
  node.pooled = false;
  node.host = std::min(resources.host_memory.value_or(std::max(pool - granted, least_host)), available - granted);
}

}  // namespace

int usable_cores() {
  cpu_set_t mask;
  int cores = sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask)
                                                            : static_cast<int>(std::thread::hardware_concurrency());
  if (const std::optional<double> quota = core_quota()) cores = std::min<double>(cores, std::ceil(*quota));
  return std::max(cores, 1);
}

DeviceKind choose_device(const ResourceSettings& resources) {
  if (resources.device == DeviceKind::kCpu) return DeviceKind::kCpu;
  const GpuProbe& probe = visible_gpus();
  if (!probe.gpus.empty()) return DeviceKind::kCuda;
  if (resources.device == DeviceKind::kCuda) {
    throw UserError(
        fmt::format("--device cuda: {}. Use --device cpu, or plan for other hardware with --gpus.", probe.problem));
  }
  return DeviceKind::kCpu;
}

int local_rank_count(const ResourceSettings& resources) {
  const auto checked = [](std::optional<int64_t> count, const std::string& source) {
    if (!count || *count < 1 || *count > kMostLocalRanks) {
      throw UserError(fmt::format("{}: give a number of ranks from 1 to {}.", source, with_commas(kMostLocalRanks)));
    }
    return static_cast<int>(*count);
  };
  if (resources.nproc) return checked(*resources.nproc, fmt::format("--nproc {}", *resources.nproc));
  const auto one_for_each_gpu = [&resources] {
    return choose_device(resources) == DeviceKind::kCuda ? static_cast<int>(visible_gpus().gpus.size()) : 1;
  };
  for (const char* name : {"NPROC_PER_NODE", "PET_NPROC_PER_NODE"}) {  // The second is Kubeflow's, for torchrun.
    const std::optional<std::string> text = environment(name);
    if (!text) continue;
    const std::string word = lower(trim(*text));
    if (word == "auto" || word == "gpu") return one_for_each_gpu();
    if (word == "cpu") return usable_cores();
    return checked(parse_integer(word), fmt::format("{} is {}", name, in_quotes(*text)));
  }
  return resources.one_rank_by_default ? 1 : one_for_each_gpu();
}

Hardware probe_hardware(const Job& job, int local_ranks) {
  Hardware hardware;
  hardware.kind = choose_device(job.resources);
  const int threads = std::max(usable_cores() / local_ranks, 1);
  RankHardware rank;
  rank.name = "CPU";
  rank.threads = threads;
  rank.rates = cpu_rates(threads, local_ranks);
  hardware.ranks.assign(local_ranks, rank);

  if (hardware.kind == DeviceKind::kCuda) {
    const std::vector<Gpu>& gpus = visible_gpus().gpus;
    if (local_ranks > std::ssize(gpus)) {
      throw UserError(
          fmt::format("{} need a GPU each, but this node shows {}. Start fewer (--nproc), or use --device cpu. Every "
                      "rank must see all of its node's GPUs: under srun, give --gpus-per-node, not --gpus-per-task.",
                      counted(local_ranks, "rank"), counted(std::ssize(gpus), "GPU")));
    }
    for (int local = 0; local < local_ranks; ++local) {
      const Gpu& gpu = gpus[local];
      RankHardware& card = hardware.ranks[local];
      card.name = gpu.name.substr(gpu.name.starts_with("NVIDIA ") ? 7 : 0);
      card.compute_capability = gpu.compute_capability;
      const Card& nearest = nearest_card(gpu.name, gpu.total);
      card.rates = gpu_rates(nearest, threads, local_ranks);
      if (find_card(gpu.name) == nullptr) card.rates.fp32_peak_flops = card.rates.half_peak_flops = 0;
      card.capacity = gpu.free;
      card.taken_by_others = gpu.total - gpu.free;
    }
  }

  calibrate(hardware, calibration_folder(), job.resources.offload_dir);

  NodeHardware& node = hardware.nodes.emplace_back();
  const Bytes available = available_memory();
  node.memory = std::max(available - companion_memory(job.output), available / 2);
  const std::optional<DiskSpace> offload = disk_space(job.resources.offload_dir);
  const std::optional<DiskSpace> output = disk_space(job.output.dir);
  if (offload) node.offload_disk = offload->free;
  if (output) node.output_disk = output->free;
  node.one_disk = offload && output && offload->file_system == output->file_system;
  return with_budgets(std::move(hardware), job.resources);
}

Hardware describe_hardware(const ResourceSettings& resources) {
  if (resources.gpus.empty()) throw UserError("--nodes needs --gpus, which describes one node: --gpus 8xH200.");
  if (resources.device == DeviceKind::kCpu) throw UserError("--gpus contradicts --device cpu. Leave one of them out.");
  std::vector<DescribedCard> cards = parse_gpus(resources.gpus);
  const int local_ranks = resources.nproc.value_or(cards.size());
  if (local_ranks < 1 || local_ranks > std::ssize(cards)) {
    throw UserError(fmt::format("--nproc {} does not suit the {} of --gpus. Leave --nproc out.", local_ranks,
                                counted(std::ssize(cards), "card")));
  }
  cards.resize(local_ranks);
  if (resources.nodes < 1 || resources.nodes > kMostRanks / local_ranks) {
    throw UserError(fmt::format("--nodes {}: give a number from 1 to {}, for at most {} ranks.", resources.nodes,
                                with_commas(kMostRanks / local_ranks), with_commas(kMostRanks)));
  }

  Hardware hardware;
  hardware.kind = DeviceKind::kCuda;
  hardware.described = true;
  hardware.nodes.resize(resources.nodes);
  for (int node = 0; node < resources.nodes; ++node) {
    for (const DescribedCard& card : cards) {
      hardware.ranks.push_back({card.name, node, card.memory, card.like->compute_capability, kDescribedThreads,
                                gpu_rates(*card.like, kDescribedThreads, local_ranks), card.memory});
    }
  }
  return with_budgets(std::move(hardware), resources);
}

Hardware with_budgets(Hardware hardware, const ResourceSettings& resources) {
  const std::vector<std::vector<int>> nodes = ranks_by_node(hardware);
  for (std::size_t index = 0; index < nodes.size(); ++index) {
    const std::vector<int>& ranks = nodes[index];
    NodeHardware& node = hardware.nodes[index];
    if (resources.device_memory.size() > 1 && resources.device_memory.size() != ranks.size()) {
      throw UserError(fmt::format("--device-memory lists {} sizes, but a node has {}. Give one size, or one for each.",
                                  resources.device_memory.size(), counted(std::ssize(ranks), "rank")));
    }
    if (hardware.kind == DeviceKind::kCpu && node.memory) {
      divide_ram(*node.memory, resources, ranks, node, hardware);
      continue;
    }
    for (std::size_t local = 0; local < ranks.size(); ++local) {
      RankHardware& rank = hardware.ranks[ranks[local]];
      rank.budget = asked_device_memory(resources, local).value_or(rank.capacity.value_or(rank.budget));
      rank.budget = std::min(rank.budget, rank.capacity.value_or(rank.budget));
    }
    if (node.memory) {
      node.host = std::min(resources.host_memory.value_or(*node.memory / 100 * kGpuHostPercent), *node.memory);
    } else if (resources.host_memory) {
      node.host = resources.host_memory;
    }
  }
  return hardware;
}

std::vector<std::vector<int>> ranks_by_node(const Hardware& hardware) {
  std::vector<std::vector<int>> nodes(hardware.nodes.size());
  for (int rank = 0; rank < std::ssize(hardware.ranks); ++rank) nodes.at(hardware.ranks[rank].node).push_back(rank);
  return nodes;
}

}  // namespace shardfit
