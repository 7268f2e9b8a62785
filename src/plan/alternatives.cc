#include "plan/alternatives.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <functional>
#include <optional>

#include "base/text.h"
#include "hardware/cards.h"
#include "plan/baselines.h"

namespace shardfit {
namespace {

constexpr int64_t kShortestCutoff = 64;  // Also the step between the cutoffs that are tried.
constexpr int kCardsOfFullNode = 8;
constexpr int kMostSuggestedRanks = 4096;
constexpr Bytes kLargestSize = gib(int64_t{1} << 16);

// The job with some settings changed.
struct Variant {
  const ModelSpec* spec;
  const Tuning* tuning;
  Job job;
  Demand demand;
  Hardware hardware;
  std::vector<std::string> flags = {};
  std::vector<std::string> edits = {};  // Of the DeepSpeed file, whose literals no flag overrules.

  bool fits() const {
    const ModelLayout layout = lay_out(*spec, static_cast<int>(hardware.ranks.size()), *tuning);
    const Problem problem{job, *spec, *tuning, layout, demand};
    const Hardware divided = divide_pool(problem, hardware, job.resources.exact_placement);
    const Cluster cluster(problem, divided);
    return (job.resources.exact_placement ? literal_outcome(cluster) : leanest_outcome(cluster)).fits;
  }

  std::string text() const {
    if (edits.empty()) return join(flags, " ");
    return join(flags, " ") + (flags.empty() ? "" : ", with ") + join(edits, " and ") + " in the DeepSpeed file";
  }
};

// A change gives nothing where it does not apply.
using Change = std::optional<Variant> (*)(const Variant&);

// --- Changes that are either made or not.

std::optional<Variant> automatic_placement(const Variant& base) {
  if (!base.job.resources.exact_placement) return std::nullopt;
  Variant variant = base;
  variant.job.resources.exact_placement = false;
  variant.flags.emplace_back("--placement auto");
  return variant;
}

// Without an offload folder, the hardware describes the disk of the current one.
std::optional<Variant> use_disk(const Variant& base) {
  if (!base.job.resources.offload_dir.empty()) return std::nullopt;
  Variant variant = base;
  variant.job.resources.offload_dir = "offload";
  variant.flags.emplace_back("--offload-dir offload");
  return variant;
}

std::optional<Variant> stage_three(const Variant& base) {
  if (base.job.zero.stage.value_or(3) == 3) return std::nullopt;
  Variant variant = base;
  variant.job.zero.stage = 3;
  if (!base.job.given.contains("deepspeed preset")) {
    variant.edits.emplace_back(R"("stage": 3)");
  } else if (base.job.zero.optimizer_tier == Tier::kDevice) {
    variant.flags.emplace_back("--deepspeed zero3");
  } else {
    variant.job.zero.parameter_tier = Tier::kHost;
    variant.flags.emplace_back("--deepspeed zero3_offload");
  }
  return variant;
}

std::optional<Variant> use_bf16(const Variant& base) {
  const bool supported = base.hardware.kind == DeviceKind::kCpu ||
                         std::ranges::all_of(base.hardware.ranks, has_bf16, &RankHardware::compute_capability);
  if (!supported || base.job.compute == DType::kBFloat16) return std::nullopt;
  Variant variant = base;
  const auto& given = base.job.given;
  const bool is_fp16 = base.job.compute == DType::kFloat16;
  variant.flags.emplace_back(is_fp16 && given.contains("torch_dtype") ? "--torch_dtype bfloat16" : "--bf16 true");
  if (is_fp16 && given.contains("fp16")) variant.flags.emplace_back("--fp16 false");
  for (const std::string block : {"bf16", "bfloat16", "fp16"}) {
    if (!given.contains(block + ".enabled") || (block == "fp16" && !is_fp16)) continue;
    variant.edits.push_back(fmt::format(R"("{}": {{"enabled": "auto"}})", block));
  }
  if (base.job.zero.gradient_dtype == DType::kFloat16) {
    variant.job.zero.gradient_dtype = DType::kBFloat16;
    if (given.contains("data_types.grad_accum_dtype")) {
      variant.edits.emplace_back(R"("data_types": {"grad_accum_dtype": "bf16"})");
    } else {
      variant.flags.emplace_back("--grad_accum_dtype bf16");
    }
  }
  variant.job.compute = DType::kBFloat16;
  return variant;
}

// --- Changes by degrees. Each gives the smallest that fits.

// `changed(n)` for the least n in [1, most] at which it fits, given that a larger n only helps.
std::optional<Variant> least_change(int64_t most, const std::function<Variant(int64_t)>& changed) {
  if (most < 1) return std::nullopt;
  int64_t bad = 0;
  int64_t good = 1;
  while (!changed(good).fits()) {
    if (good == most) return std::nullopt;
    bad = good;
    good = std::min(2 * good, most);
  }
  while (good - bad > 1) {
    const int64_t middle = (good + bad) / 2;
    (changed(middle).fits() ? good : bad) = middle;
  }
  return changed(good);
}

// Round sizes, rising: multiples of 16 MiB up to 4 GiB, then of 1 GiB.
constexpr int64_t kFineSizes = 256;
constexpr Bytes round_size(int64_t n) { return n <= kFineSizes ? mib(16 * n) : gib(n - kFineSizes + 4); }
constexpr int64_t kRoundSizes = kFineSizes + kLargestSize.count / gib(1).count;

std::string size_text(Bytes size) {
  if (size.count % gib(1).count == 0) return fmt::format("{}GiB", size.count / gib(1).count);
  return fmt::format("{}MiB", size.count / mib(1).count);
}

Variant with_host(Variant variant, Bytes size) {
  variant.job.resources.host_memory = size;
  variant.hardware = with_budgets(std::move(variant.hardware), variant.job.resources);
  variant.flags.push_back("--host-memory " + size_text(size));
  return variant;
}

Variant with_device(Variant variant, Bytes size) {
  variant.job.resources.device_memory = {size};
  variant.hardware = with_budgets(std::move(variant.hardware), variant.job.resources);
  variant.flags.push_back("--device-memory " + size_text(size));
  return variant;
}

// Budgets are capped at what is really there, so these never suggest memory that the machine lacks.
std::optional<Variant> more_host_memory(const Variant& variant) {
  return least_change(kRoundSizes, [&](int64_t n) { return with_host(variant, round_size(n)); });
}

std::optional<Variant> more_device_memory(const Variant& variant) {
  return least_change(kRoundSizes, [&](int64_t n) { return with_device(variant, round_size(n)); });
}

std::optional<Variant> more_of_both(const Variant& variant) {
  const std::optional<Variant> roomy = more_device_memory(with_host(variant, kLargestSize));
  if (!roomy) return std::nullopt;
  return more_host_memory(with_device(variant, roomy->job.resources.device_memory[0]));
}

// Cutting a row never adds targets. An exact placement depends on more than the longest row, so it is left out.
std::optional<Variant> shorter_rows(const Variant& variant) {
  // A cutoff does not make an image smaller.
  if (variant.job.resources.exact_placement || variant.demand.most_patches > 0) return std::nullopt;
  const int64_t cutoffs = (variant.demand.longest_row - 1) / kShortestCutoff;
  return least_change(cutoffs, [&](int64_t n) {
    Variant cut = variant;
    const int64_t cutoff = (cutoffs + 1 - n) * kShortestCutoff;
    cut.demand.longest_row = cutoff;
    cut.demand.most_targets = std::min(cut.demand.most_targets, cutoff);
    cut.flags.push_back(fmt::format("--{} {}", cut.job.data.rules.cutoff_key, cutoff));
    return cut;
  });
}

// Only for described hardware: first a fuller node, where its cards are alike, then more nodes.
std::optional<Variant> more_gpus(const Variant& variant) {
  const ResourceSettings& resources = variant.job.resources;
  if (!variant.hardware.described || resources.gpus.empty() || resources.exact_placement) return std::nullopt;
  const auto redescribed = [&](const std::string& gpus, int nodes, std::string flag) {
    Variant more = variant;
    more.job.resources.gpus = gpus;
    more.job.resources.nodes = nodes;
    more.hardware = describe_hardware(more.job.resources);
    more.flags.push_back(std::move(flag));
    if (more.job.given.contains("train_batch_size")) more.edits.emplace_back(R"("train_batch_size": "auto")");
    return more;
  };

  const int cards = static_cast<int>(variant.hardware.ranks.size()) / resources.nodes;
  const std::string prefix = fmt::format("{}x", cards);
  if (resources.gpus.starts_with(prefix) && !resources.nproc && resources.device_memory.size() <= 1) {
    for (int count = cards + 1; count <= kCardsOfFullNode; ++count) {
      const std::string gpus = fmt::format("{}x{}", count, resources.gpus.substr(prefix.size()));
      if (Variant more = redescribed(gpus, resources.nodes, "--gpus " + gpus); more.fits()) return more;
    }
  }
  return least_change(kMostSuggestedRanks / cards - resources.nodes, [&](int64_t added) {
    const int nodes = resources.nodes + static_cast<int>(added);
    return redescribed(resources.gpus, nodes, fmt::format("--nodes {}", nodes));
  });
}

constexpr std::array<Change, 4> kSwitches = {automatic_placement, use_disk, stage_three, use_bf16};
constexpr std::array<Change, 4> kDegrees = {more_host_memory, more_device_memory, shorter_rows, more_gpus};

std::vector<std::string> one_change_from(const Variant& base) {
  std::vector<std::string> found;
  for (const auto& changes : {kSwitches, kDegrees}) {
    for (const Change change : changes) {
      if (const std::optional<Variant> variant = change(base); variant && variant->fits()) {
        found.push_back(variant->text());
      }
    }
  }
  return found;
}

}  // namespace

bool can_fit(const Job& job, const ModelSpec& spec, const Workload& workload, const Hardware& hardware,
             const Tuning& tuning) {
  const int ranks = static_cast<int>(hardware.ranks.size());
  return Variant{&spec, &tuning, job, measure_demand(job, lay_out(spec, ranks, tuning), workload, ranks), hardware}
      .fits();
}

std::vector<std::string> find_alternatives(const Problem& problem, const Hardware& hardware) {
  Variant base{&problem.spec, &problem.tuning, problem.job, problem.demand, hardware};
  std::vector<std::string> found = one_change_from(base);
  if (found.empty()) {
    if (const std::optional<Variant> both = more_of_both(base)) found.push_back(both->text());
  }
  // Where one change is not enough, the switches add up.
  for (const Change change : kSwitches) {
    if (!found.empty()) break;
    if (std::optional<Variant> changed = change(base)) {
      base = std::move(*changed);
      found = one_change_from(base);
    }
  }
  return found;
}

}  // namespace shardfit
