// What a job may use: found on this machine, or described.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "config/job.h"

namespace shardfit {

// For the time model. FLOP and bytes, per second, for one rank.
struct Rates {
  double fp32_flops = 0;  // Large matrix products.
  double half_flops = 0;
  double memory = 0;         // The device's own memory.
  double link = 0;           // To the other ranks of its node, one way.
  double network = 0;        // In a collective of whole nodes, whose ranks pool their adapters. One way.
  double network_share = 0;  // To another node, while every rank of this one sends for itself. One way.
  double host_copy = 0;      // Between device and pinned host memory, one way.
  double host_memory = 0;    // What this rank's cores stream.
  double disk = 0;
  double fp32_attention_flops = 0;  // Counting the causal half only.
  double half_attention_flops = 0;
  double collective_seconds = 0;  // What the smallest one takes.
  double fp32_peak_flops = 0;     // A card's as published, a CPU's as measured. If 0, the rate of products stands in.
  double half_peak_flops = 0;
  bool measured = false;  // By `shardfit doctor`, on this hardware.

  friend bool operator==(const Rates&, const Rates&) = default;
};

struct RankHardware {
  std::string name;  // "H200", "CPU"
  int node = 0;
  Bytes budget;                // Free device memory, or --device-memory.
  int compute_capability = 0;  // 90 for sm90; 0 on a CPU.
  int threads = 1;             // This rank's share of the cores.
  Rates rates;
  std::optional<Bytes> capacity;  // What the card has free, whatever --device-memory says. Empty on a CPU.
  Bytes taken_by_others;          // What was in use on the card before the run.
  Bytes taken_at_start;  // What the card lost while CUDA's context and NCCL came up. 0 until a rank has measured it.

  friend bool operator==(const RankHardware&, const RankHardware&) = default;
};

struct NodeHardware {
  std::optional<Bytes> host;          // For all ranks of the node, the device tier left out. Empty: unlimited.
  std::optional<Bytes> offload_disk;  // Free in the offload folder. Empty: unlimited. Unused without such a folder.
  std::optional<Bytes> output_disk;   // Free where the results go. Empty: unlimited.
  bool one_disk = false;              // Both folders are on one file system.
  std::optional<Bytes> memory;        // The RAM that is really available. Empty if the node is only described.
  bool pooled = false;                // A CPU whose RAM the user has not divided: the host may take from the ranks.

  friend bool operator==(const NodeHardware&, const NodeHardware&) = default;
};

struct Hardware {
  DeviceKind kind = DeviceKind::kCpu;
  std::vector<RankHardware> ranks;  // By global rank.
  std::vector<NodeHardware> nodes;
  bool described = false;
};

// Cores that this process may use, within its affinity mask and its cgroup's quota.
int usable_cores();

// --device, else CUDA if a driver reports a GPU. Throws UserError if CUDA is asked for and there is none.
DeviceKind choose_device(const ResourceSettings& resources);

// Ranks on this node: --nproc, else NPROC_PER_NODE, else one for each visible GPU, or one on a CPU.
int local_rank_count(const ResourceSettings& resources);

// This machine as one node of `local_ranks` ranks. Makes no CUDA call in this process, which may therefore fork.
Hardware probe_hardware(const Job& job, int local_ranks);

// From --gpus and --nodes. Throws UserError.
Hardware describe_hardware(const ResourceSettings& resources);

// Sets the ranks' and the hosts' budgets from --device-memory and --host-memory, within `capacity` and `memory`.
// The two functions above end with this. Throws UserError.
Hardware with_budgets(Hardware hardware, const ResourceSettings& resources);

// For each node, its global ranks.
std::vector<std::vector<int>> ranks_by_node(const Hardware& hardware);

// For ranks that an outside launcher started: each sends what it found for itself, and all join the same reports,
// given in rank order.
std::string hardware_report(const Hardware& node, int local_rank, int node_index);
Hardware join_hardware_reports(const std::vector<std::string>& reports);

// Host memory of the process that starts a node's ranks and waits for them. There is none with a single rank.
constexpr Bytes launcher_memory(Bytes data) { return mib(8) + data; }

}  // namespace shardfit
