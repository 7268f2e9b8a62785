#include "plan/explain.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/text.h"
#include "hardware/cards.h"
#include "plan/group_formats.h"
#include "plan/tower.h"

namespace shardfit {
namespace {

constexpr std::array kCategories = {Category::kWeights,     Category::kGradients,     Category::kMoments,
                                    Category::kActivations, Category::kCommunication, Category::kReserve};

// "12", or "8 to 12" where the ranks differ.
template <class Count>
std::string across_ranks(const Plan& plan, const Count& count) {
  const auto [least, most] = std::ranges::minmax_element(plan.ranks, {}, count);
  if (count(*least) == count(*most)) return with_commas(count(*most));
  return fmt::format("{} to {}", with_commas(count(*least)), with_commas(count(*most)));
}

std::string stage_reason(const Job& job, const Placement& placement) {
  if (placement.ranks == 1) return "One rank: nothing is sharded, and no time goes into communication.";
  constexpr std::array kShards = {"every rank holds all of the state", "the optimizer state is sharded",
                                  "gradients and optimizer state are sharded",
                                  "weights, gradients and optimizer state are sharded"};
  const char* source = job.zero.stage                  ? "as the DeepSpeed file says"
                       : job.resources.exact_placement ? "since there is no DeepSpeed file"
                                                       : "the fastest that fits";
  return fmt::format("Stage {}, {}: {}.", placement.stage, source, kShards.at(placement.stage));
}

std::string group_reason(const Job& job, const Placement& placement) {
  return fmt::format(
      "State is sharded within {} groups of {} ranks, {}. The groups sum their gradients once a step.",
      with_commas(placement.replicas), with_commas(placement.shard_ranks()),
      placement.shard_ranks() == job.zero.shard_ranks ? "as the job asks" : "which is faster than over all nodes");
}

std::string offload_reason(const Job& job, const Plan& plan) {
  if (plan.offloaded_fraction == 0) {
    if (job.resources.exact_placement) return "No state is offloaded, as the files say (--placement exact).";
    const Bytes least = std::ranges::min(plan.hardware.ranks, {}, &RankHardware::budget).budget;
    return fmt::format("No state is offloaded{}: it takes {} of a rank's {}.",
                       file_offloads(job.zero) ? ", although the file allows it" : "",
                       format_bytes(state_bytes(plan.placement, plan.ranks[0].placement).all), format_bytes(least));
  }
  const bool host = std::ranges::any_of(plan.ranks, [](const RankPlan& rank) {
    return std::ranges::any_of(rank.placement.state(), [](const Spread& spread) { return spread.host > 0; });
  });
  const char* tiers = plan.offload_disk.count == 0 ? "the host" : host ? "the host and disk" : "disk";
  std::string why = job.resources.exact_placement ? "as the file says (--placement exact)"
                    : file_offloads(job.zero)     ? "only what the devices cannot hold"
                                                  : "since the job cannot run otherwise";
  if (plan.seconds_with_least_offload) {
    why = fmt::format("more than must be: the file allows it, and the room for activations saves {:.0f}% of a step",
                      100 * (1 - plan.step_seconds / *plan.seconds_with_least_offload));
  }
  return fmt::format("{:.1f}% of the state is offloaded to {}, {}.", std::max(100 * plan.offloaded_fraction, 0.1),
                     tiers, why);
}

std::string sweep_reason(const Demand& demand, const Plan& plan) {
  const SweepLimits& limits = plan.placement.limits;
  const std::string batches =
      plan.sweeps > 1 ? fmt::format("up to {} micro-batches", with_commas(plan.sweeps)) : "1 micro-batch";
  return fmt::format(
      "A step of {} runs as {} of at most {} a rank{}.", counted(demand.rows_per_step, "sample"), batches,
      counted(limits.tokens, "token"),
      limits.pass_tokens < limits.tokens ? fmt::format(", {} at a time", with_commas(limits.pass_tokens)) : "");
}

std::string recompute_reason(const Problem& problem, const Plan& plan) {
  const int64_t layers = backward_layers(problem.layout);
  const int64_t tiles = problem.layout.output_tiles;
  const std::string again =
      across_ranks(plan, [&](const RankPlan& rank) { return layers - rank.placement.kept_layers; });
  const std::string logits =
      across_ranks(plan, [&](const RankPlan& rank) { return tiles - rank.placement.kept_tiles; });
  const bool exact = problem.job.resources.exact_placement;
  if (again == "0" && logits == "0") {
    return exact ? "No activation checkpointing, as the job says."
                 : "No activation checkpointing: all activations fit.";
  }
  return fmt::format("Activation checkpointing recomputes {} of {}{}, {}.", again, counted(layers, "layer"),
                     logits == "0" ? "" : fmt::format(" and {} of {} of the logits", logits, counted(tiles, "chunk")),
                     exact ? "as the job says" : "for lack of memory");
}

std::string tower_reason(const Problem& problem, const Plan& plan) {
  const int64_t layers = backward_layers(problem.layout.tower->stack);
  const std::string again = across_ranks(
      plan, [&](const RankPlan& rank) { return layers - tower_placement(problem.layout, rank.placement).kept_layers; });
  const SweepLimits& limits = plan.placement.limits;
  return fmt::format(
      "The vision tower takes {} patches at a time, and the largest image has {}. {}.", with_commas(limits.patches),
      with_commas(limits.largest_image),
      layers == 0 ? "Its blocks are frozen" : fmt::format("It recomputes {} of {}", again, counted(layers, "block")));
}

// "weights 1.00 GiB, optimizer 2.00 GiB"
std::string itemise(const Cluster& cluster, const Outcome& outcome, const std::vector<int>& ranks, Tier tier,
                    Bytes sum) {
  std::vector<std::string> items;
  for (const Category category : kCategories) {
    Bytes size;
    for (const int rank : ranks) size += total(cluster.plan_of(outcome, rank).buffers, tier, category);
    if (size.count > 0) items.push_back(fmt::format("{} {}", label_of(category), format_bytes(size)));
    sum -= size;
  }
  if (sum.count > 0) items.push_back("launcher " + format_bytes(sum));
  return join(items);
}

// The rank or node that is furthest over its limit.
struct Worst {
  int index = -1;
  Bytes need;
  Bytes limit;

  void consider(int candidate, Bytes its_need, std::optional<Bytes> its_limit) {
    if (its_limit && its_need - *its_limit > need - limit) *this = {candidate, its_need, *its_limit};
  }
  std::string text(std::string_view tier, std::string_view who, std::string_view items) const {
    return fmt::format("{} is {} short: {} needs {} and has {} ({}).", tier, format_bytes(need - limit), who,
                       format_bytes(need), format_bytes(limit), items);
  }
};

void add_group_warning(const Job& job, const Plan& plan, std::vector<std::string>& warnings) {
  const Placement& placement = plan.placement;
  const int asked = job.zero.shard_ranks;
  if (!plan.fits || placement.stage == 0 || asked <= 1 || asked > placement.ranks || asked == placement.shard_ranks()) {
    return;
  }
  warnings.push_back(fmt::format(
      "State is sharded over {} ranks, not the {} that zero_hpz_partition_size or mics_shard_size asks for: {}.",
      with_commas(placement.shard_ranks()), with_commas(asked),
      placement.ranks % asked != 0
          ? fmt::format("{} ranks do not divide into such groups", with_commas(placement.ranks))
          : "so few could not hold it without more offload. --placement exact insists"));
}

void add_budget_warnings(const ResourceSettings& resources, const Hardware& hardware,
                         std::vector<std::string>& warnings) {
  const std::vector<int> ranks = ranks_by_node(hardware)[0];
  const std::vector<Bytes>& asked = resources.device_memory;
  for (std::size_t local = 0; local < ranks.size() && !asked.empty(); ++local) {
    const Bytes budget = hardware.ranks[ranks[local]].budget;
    if (const Bytes size = asked[std::min(local, asked.size() - 1)]; size > budget) {
      warnings.push_back(fmt::format("--device-memory allows {}, but rank {} can have only {}. The plan keeps to that.",
                                     format_bytes(size), ranks[local], format_bytes(budget)));
      break;
    }
  }
  const NodeHardware& node = hardware.nodes[0];
  if (resources.host_memory && node.host && *resources.host_memory > *node.host && !node.pooled) {
    warnings.push_back(fmt::format("--host-memory allows {}, but only {} is available. The plan keeps to that.",
                                   format_bytes(*resources.host_memory), format_bytes(*node.host)));
  }
}

}  // namespace

std::string_view label_of(Category category) {
  return category == Category::kMoments ? "optimizer" : name_of(category);
}

std::vector<std::string> list_reasons(const Problem& problem, const Plan& plan, bool rows_assumed) {
  const Job& job = problem.job;
  std::vector<std::string> reasons;
  if (!plan.fits) {
    reasons.emplace_back(job.resources.exact_placement
                             ? "This is what the files say to the letter (--placement exact)."
                             : "This is the leanest plan: one sample at a time, and offload wherever it is needed.");
  } else {
    reasons.push_back(stage_reason(job, plan.placement));
    if (plan.placement.replicas > 1) reasons.push_back(group_reason(job, plan.placement));
    reasons.push_back(offload_reason(job, plan));
    if (std::ranges::any_of(plan.ranks, [](const RankPlan& rank) { return rank.placement.streamed_update; })) {
      reasons.emplace_back("The device updates the offloaded state too, which is faster here than the host's cores.");
    }
    if (plan.placement.gradient == DType::kBFloat16) {
      reasons.emplace_back(job.zero.gradient_dtype == DType::kBFloat16
                               ? "Gradients are stored as bf16, as grad_accum_dtype asks."
                               : "Gradients are stored as bf16, since fp32 ones do not fit. --grad_accum_dtype fp32 "
                                 "forbids that.");
    }
    reasons.push_back(sweep_reason(problem.demand, plan));
    if (const int64_t tile = plan.placement.limits.tile_tokens; tile > 0) {
      reasons.push_back(
          fmt::format("Long samples go through all but attention in chunks of {}.", counted(tile, "token")));
    }
    if (problem.demand.vectors.with_gradient > 0 && plan.sweeps > problem.demand.batches) {
      reasons.emplace_back("Gradient caching: a batch takes several micro-batches, whose forwards run twice.");
    }
    reasons.push_back(recompute_reason(problem, plan));
    if (problem.layout.tower) reasons.push_back(tower_reason(problem, plan));
    const std::string inputs =
        across_ranks(plan, [](const RankPlan& rank) { return rank.placement.offloaded_inputs(); });
    if (inputs != "0") reasons.push_back(fmt::format("The activation checkpoints of {} layers are offloaded.", inputs));
  }
  if (job.preference.has_reference) {
    reasons.emplace_back("The reference model takes no memory: it scores each sample once, before step 1.");
  }
  if (!packed_formats(problem.tuning).empty()) {
    reasons.push_back(fmt::format("The layers' frozen matrices are held as {}, so all frozen weights take {}.",
                                  packed_formats(problem.tuning),
                                  format_bytes(size_of(kPackedWord) * problem.layout.frozen.stored)));
  }
  if (problem.tuning.narrow_moments) {
    reasons.emplace_back(
        "The optimizer state has 8 bits, as optim asks. That of embeddings and small tensors stays fp32.");
  }
  if (rows_assumed) {
    reasons.push_back(fmt::format("Nothing was tokenised, so every sample is taken to have {}, the most allowed.",
                                  counted(plan.longest_row, "token")));
  }
  return reasons;
}

std::vector<std::string> list_warnings(const Problem& problem, const Plan& plan) {
  const Job& job = problem.job;
  const Hardware& hardware = plan.hardware;
  std::vector<std::string> warnings;
  if (!problem.spec.cannot_train.empty()) warnings.push_back(problem.spec.cannot_train);

  if (hardware.kind == DeviceKind::kCuda) {
    const RankHardware oldest = std::ranges::min(hardware.ranks, {}, &RankHardware::compute_capability);
    if (job.compute == DType::kBFloat16 && !has_bf16(oldest.compute_capability)) {
      warnings.push_back(fmt::format("The {} has no bf16 arithmetic. Use fp16 or fp32 on it.", oldest.name));
    }
    if (oldest.compute_capability < 75) {
      warnings.push_back(fmt::format("The {} needs torch's CUDA 12.6 build: the CUDA 13 one has no code for sm{}.",
                                     oldest.name, oldest.compute_capability));
    }
  }
  if (job.zero.gradient_dtype.value_or(plan.placement.gradient) != plan.placement.gradient) {
    warnings.emplace_back(
        "Gradients stay fp32 despite grad_accum_dtype: only a bf16 job can narrow them, from stage 2 or on one rank.");
  }
  add_group_warning(job, plan, warnings);
  add_budget_warnings(job.resources, hardware, warnings);

  const NodeHardware& node = hardware.nodes[0];
  if (plan.fits && node.output_disk) {
    const Bytes free = *node.output_disk - (node.one_disk ? plan.offload_disk : Bytes{});
    if (plan.output_disk > free) {
      warnings.push_back(
          fmt::format("The model and its checkpoints will take {}, but the output folder's disk has {} for them, so "
                      "`train` will not start unless it resumes or overwrites enough. Lower save_total_limit, raise "
                      "save_steps, set save_only_model, or set save_strategy to \"no\".",
                      format_bytes(plan.output_disk), format_bytes(free)));
    }
  }
  return warnings;
}

std::vector<std::string> list_shortfalls(const Cluster& cluster, const Outcome& outcome) {
  const Hardware& hardware = cluster.hardware();
  const Path& folder = cluster.problem().job.resources.offload_dir;
  Worst device;
  Worst host;
  Worst disk;
  for (int rank = 0; rank < std::ssize(hardware.ranks); ++rank) {
    device.consider(rank, cluster.plan_of(outcome, rank).device, hardware.ranks[rank].budget);
  }
  for (int node = 0; node < std::ssize(hardware.nodes); ++node) {
    const NodeUse use = cluster.use_of(outcome, node);
    host.consider(node, use.host, hardware.nodes[node].host);
    disk.consider(node, use.disk, folder.empty() ? Bytes{} : hardware.nodes[node].offload_disk);
  }

  std::vector<std::string> shortfalls;
  if (device.index >= 0) {
    shortfalls.push_back(device.text("Device memory", fmt::format("rank {}", device.index),
                                     itemise(cluster, outcome, {device.index}, Tier::kDevice, device.need)));
  }
  const std::vector<std::vector<int>> nodes = ranks_by_node(hardware);
  const auto add_node = [&](const Worst& worst, std::string_view name, Tier tier) {
    if (worst.index < 0) return;
    shortfalls.push_back(worst.text(name, nodes.size() == 1 ? "the node" : fmt::format("node {}", worst.index),
                                    itemise(cluster, outcome, nodes[worst.index], tier, worst.need)));
  };
  add_node(host, "Host memory", Tier::kHost);
  add_node(disk, folder.empty() ? "With no offload folder, disk" : "The offload folder's disk", Tier::kDisk);

  const NodeHardware& first = hardware.nodes[0];
  const Bytes model = saved_model_bytes(cluster.problem());
  const Bytes beside = first.one_disk ? cluster.use_of(outcome, 0).disk : Bytes{};
  Worst output;
  output.consider(0, model + beside, first.output_disk);
  if (output.index >= 0) {
    const std::string state = beside.count > 0 ? ", offloaded state " + format_bytes(beside) : "";
    shortfalls.push_back(
        output.text("The output folder's disk", "the run", "saved model " + format_bytes(model) + state) +
        " Free some space, or choose another output_dir.");
  }
  return shortfalls;
}

}  // namespace shardfit
