#include "report/plan_report.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>
#include <tuple>

#include "base/json.h"
#include "base/text.h"
#include "plan/explain.h"
#include "report/plan_words.h"

namespace shardfit {
namespace {

constexpr std::size_t kMostEntries = 8;
constexpr int64_t kBarWidth = 64;

constexpr std::array kCategories = {Category::kWeights,     Category::kGradients,     Category::kMoments,
                                    Category::kActivations, Category::kCommunication, Category::kReserve};

// A line of the table: some alike ranks, or one tier of a node.
struct Entry {
  std::string label;
  std::array<Bytes, kCategories.size()> parts{};
  std::optional<Bytes> limit = {};

  Bytes sum() const { return std::accumulate(parts.begin(), parts.end(), Bytes{}); }
  double fullness() const {
    return static_cast<double>(sum().count) / std::max<int64_t>(limit.value_or(sum()).count, 1);
  }
  void add(const RankPlan& rank, Tier tier) {
    for (std::size_t i = 0; i < parts.size(); ++i) parts[i] += total(rank.buffers, tier, kCategories[i]);
  }
};

// "rank 3", "ranks 0-2,4", or "96 ranks" where the list would be long.
std::string rank_label(const std::vector<int>& ranks) {
  std::vector<std::string> runs;
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    runs.push_back(first == last ? std::to_string(ranks[first]) : fmt::format("{}-{}", ranks[first], ranks[last]));
  }
  const std::string list = join(runs, ",");
  if (list.size() > 6) return counted(std::ssize(ranks), "rank");
  return (ranks.size() == 1 ? "rank " : "ranks ") + list;
}

std::vector<Entry> device_entries(const Plan& plan) {
  std::vector<Entry> entries;
  std::vector<std::vector<int>> members;
  for (int rank = 0; rank < std::ssize(plan.ranks); ++rank) {
    Entry entry{.label = "", .limit = plan.hardware.ranks[rank].budget};
    entry.add(plan.ranks[rank], Tier::kDevice);
    const auto alike = [&](const Entry& other) { return other.parts == entry.parts && other.limit == entry.limit; };
    const std::size_t index = std::ranges::find_if(entries, alike) - entries.begin();
    if (index == entries.size()) {
      entries.push_back(entry);
      members.emplace_back();
    }
    members[index].push_back(rank);
  }
  for (std::size_t i = 0; i < entries.size(); ++i) entries[i].label = rank_label(members[i]);
  return entries;
}

// Of the node that has the most in `tier`. What its ranks do not account for is the launcher's.
Entry node_entry(const Plan& plan, Tier tier) {
  Entry fullest;
  const std::vector<std::vector<int>> nodes = ranks_by_node(plan.hardware);
  for (std::size_t node = 0; node < nodes.size(); ++node) {
    const NodeHardware& limits = plan.hardware.nodes[node];
    Entry entry{.label = fmt::format("{}{}", name_of(tier), nodes.size() > 1 ? ", a node" : ""),
                .limit = tier == Tier::kHost ? limits.host : limits.offload_disk};
    for (const int rank : nodes[node]) entry.add(plan.ranks[rank], tier);
    if (node == 0 || entry.sum() > fullest.sum()) fullest = entry;
  }
  fullest.parts.back() += (tier == Tier::kHost ? plan.host : plan.offload_disk) - fullest.sum();
  return fullest;
}

std::string table(const std::vector<Entry>& entries) {
  const bool small = std::ranges::all_of(entries, [](const Entry& entry) { return entry.sum() < gib(4); });
  const auto cell = [&](Bytes size) {
    if (size.count == 0) return std::string("-");
    return small ? fmt::format("{:.1f}", size.count / 0x1p20) : fmt::format("{:.2f}", size.count / 0x1p30);
  };
  const auto width = [](Category category) { return std::max<std::size_t>(label_of(category).size() + 2, 9); };

  std::string text = fmt::format("  {:<12}", small ? "MiB" : "GiB");
  for (const Category category : kCategories) text += fmt::format("{:>{}}", label_of(category), width(category));
  text += "    total    limit\n";
  for (const Entry& entry : entries) {
    text += fmt::format("  {:<12}", entry.label);
    for (std::size_t i = 0; i < kCategories.size(); ++i) {
      text += fmt::format(" {:>{}}", cell(entry.parts[i]), width(kCategories[i]) - 1);
    }
    text +=
        fmt::format(" {:>8} {:>8}\n", cell(entry.sum()), entry.limit ? cell(entry.limit.value_or(Bytes{})) : "none");
  }
  return text;
}

// Each category is drawn with its initial. The limit is the right-hand bar, which an entry that is too large overruns.
std::string bar(const Entry& entry, Bytes limit) {
  const auto scale = static_cast<double>(std::max({entry.sum(), limit, Bytes{1}}).count);
  const auto cells = [&](Bytes size) { return static_cast<std::size_t>(std::lround(size.count / scale * kBarWidth)); };
  std::string text;
  Bytes drawn;
  for (std::size_t i = 0; i < kCategories.size(); ++i) {
    drawn += entry.parts[i];
    text.resize(cells(drawn), label_of(kCategories[i])[0]);
  }
  text.resize(kBarWidth, '.');
  text.insert(cells(limit), "|");
  const std::string share = limit.count > 0 ? fmt::format("{:.0f}%", 100 * entry.fullness()) : "";
  return fmt::format("  {:<12}  |{} {:>4}\n", entry.label, text, share);
}

std::string memory_text(const Plan& plan) {
  std::vector<Entry> entries = device_entries(plan);
  const std::size_t kinds = entries.size();
  if (kinds > kMostEntries) {
    std::ranges::stable_sort(entries, std::greater<>(), &Entry::fullness);
    entries.resize(kMostEntries);
  }
  entries.push_back(node_entry(plan, Tier::kHost));
  if (plan.offload_disk.count > 0) entries.push_back(node_entry(plan, Tier::kDisk));

  std::string text = table(entries);
  if (kinds > kMostEntries) text += "  These are the fullest ranks. `plan --json` lists them all.\n";
  text += "\n";
  for (const Entry& entry : entries) {
    if (entry.limit) text += bar(entry, *entry.limit);
  }
  for (const Category category : kCategories) text += fmt::format("  {} {}", label_of(category)[0], label_of(category));
  return text + "  . free  | limit\n";
}

bool calibrated(const Hardware& hardware) {
  return std::ranges::all_of(hardware.ranks, [](const RankHardware& rank) { return rank.rates.measured; });
}

std::string estimates_text(const Plan& plan) {
  std::string time =
      fmt::format("{} tokens/s, {} a step", rate_text(plan.tokens_per_second()), seconds_text(plan.step_seconds));
  if (plan.literal_step_seconds && *plan.literal_step_seconds != plan.step_seconds) {
    time += fmt::format("; {} with --placement exact{}", seconds_text(*plan.literal_step_seconds),
                        plan.literal_fits ? "" : ", which does not fit");
  }
  if (!plan.hardware.described && !calibrated(plan.hardware)) {
    time += ".\n  That is at assumed rates: `shardfit doctor` measures this machine's";
  }
  const std::optional<Bytes>& free = plan.hardware.nodes[0].output_disk;
  const std::string run = plan.total_steps ? "the run's " + counted(*plan.total_steps, "step")
                                           : "each " + counted(kSamplesOfUnknownRun, "sample");
  return fmt::format(
      "  Estimated speed: {}.\n  Estimated time: {} for {}, without evaluating and saving.\n  Output: {} for the model "
      "and its checkpoints{}.\n",
      time, time_span_text(seconds_to_show(plan)), run, format_bytes(plan.output_disk),
      free ? ", of " + format_bytes(*free) + " free" : "");
}

Json step_json(const StepEstimate& step) {
  return {{"rank_tokens", step.tokens},
          {"arithmetic_seconds", step.arithmetic_seconds},
          {"collective_seconds", step.collective_seconds},
          {"collective_bytes", std::llround(step.collective_bytes)},
          {"copied_bytes", std::llround(step.copied_bytes)},
          {"disk_bytes", std::llround(step.disk_bytes)}};
}

Json buffers_json(const Plan& plan) {
  Json buffers = Json::array();
  std::map<std::tuple<std::string_view, Tier, Bytes>, std::size_t> index_of;
  for (std::size_t rank = 0; rank < plan.ranks.size(); ++rank) {
    for (const Buffer& buffer : plan.ranks[rank].buffers) {
      const auto [index, is_new] = index_of.try_emplace({buffer.name, buffer.tier, buffer.size}, buffers.size());
      if (is_new) {
        buffers.push_back({{"name", buffer.name},
                           {"category", name_of(buffer.category)},
                           {"tier", name_of(buffer.tier)},
                           {"lifetime", name_of(buffer.lifetime)},
                           {"bytes", buffer.size.count},
                           {"ranks", Json::array()}});
      }
      buffers[index->second]["ranks"].push_back(rank);
    }
  }
  return buffers;
}

std::string savings_text(const Plan& plan) {
  if (plan.savings.empty()) return "";
  std::string text = "\n  These change what is learned, so they are not chosen unasked:\n";
  for (const Saving& saving : plan.savings) {
    const std::string saved =
        plan.fits ? fmt::format(", {:.0f}% less", 100 * (1 - saving.step_seconds / plan.step_seconds)) : "";
    text += fmt::format("    {}: about {:.3g} s a step{}, with {:.0f}% offloaded\n      {}\n", saving.name,
                        saving.step_seconds, saved, 100 * saving.offloaded_fraction, saving.flags);
  }
  return text;
}

Json savings_json(const Plan& plan) {
  Json savings = Json::array();
  for (const Saving& saving : plan.savings) {
    savings.push_back({{"name", saving.name},
                       {"flags", saving.flags},
                       {"step_seconds", saving.step_seconds},
                       {"offloaded_fraction", saving.offloaded_fraction}});
  }
  return savings;
}

Json ranks_json(const Plan& plan) {
  Json ranks = Json::array();
  for (std::size_t index = 0; index < plan.ranks.size(); ++index) {
    const RankPlan& rank = plan.ranks[index];
    const RankHardware& hardware = plan.hardware.ranks[index];
    ranks.push_back({{"rank", index},
                     {"node", hardware.node},
                     {"device", hardware.name},
                     {"device_bytes", rank.device.count},
                     {"device_budget_bytes", hardware.budget.count},
                     {"host_bytes", rank.host.count},
                     {"disk_bytes", rank.disk.count},
                     {"recomputed_layers", plan.layers - rank.placement.kept_layers},
                     {"kept_tiles", rank.placement.kept_tiles},
                     {"offloaded_inputs", rank.placement.offloaded_inputs()},
                     {"streamed_update", rank.placement.streamed_update}});
  }
  return ranks;
}

}  // namespace

std::string plan_text(const Plan& plan, const ModelSpec& spec) {
  const std::string trained = plan.trainable_parameters == plan.parameters
                                  ? ""
                                  : fmt::format(" ({} trained)", count_text(plan.trainable_parameters));
  std::string text = wrapped(
      plan.fits ? "Plan: " : "Does not fit: ",
      fmt::format("{}, {} parameters{}, {}, ZeRO stage {} on {}",
                  spec.wrapper_type.empty() ? spec.model_type : spec.wrapper_type, count_text(plan.parameters), trained,
                  name_of(plan.placement.compute), plan.placement.stage, hardware_text(plan.hardware)));
  text += "\n" + memory_text(plan) + "\n";
  for (const std::string& reason : plan.reasons) text += wrapped("  - ", reason);
  text += "\n";
  if (plan.fits) return text + estimates_text(plan) + savings_text(plan);

  for (const std::string& shortfall : plan.shortfalls) text += wrapped("  ", shortfall);
  if (plan.alternatives.empty()) return text + "\n  No change of settings was found that makes it fit here.\n";
  text += plan.alternatives.size() == 1 ? "\n  It fits with:\n" : "\n  It fits with any one of:\n";
  for (const std::string& alternative : plan.alternatives) text += "    " + alternative + "\n";
  return text + savings_text(plan);
}

std::string plan_json(const Plan& plan) {
  const Placement& placement = plan.placement;
  const std::optional<double> run_seconds = plan.run_seconds();
  const std::optional<Bytes> host_budget = node_entry(plan, Tier::kHost).limit;
  const Json json = {
      {"fits", plan.fits},
      {"stage", placement.stage},
      {"shard_ranks", placement.shards()},
      {"replicas", placement.ranks / placement.shards()},
      {"parameters", plan.parameters},
      {"trainable_parameters", plan.trainable_parameters},
      {"device", name_of(plan.hardware.kind)},
      {"compute_dtype", name_of(placement.compute)},
      {"gradient_dtype", name_of(placement.gradient)},
      {"longest_row", plan.longest_row},
      {"sweeps", plan.sweeps},
      {"sweep_tokens", placement.limits.tokens},
      {"sweep_targets", placement.limits.targets},
      {"sweep_rows", placement.limits.rows},
      {"pass_tokens", placement.limits.pass_tokens},
      {"tile_tokens", placement.limits.tile_tokens},
      {"host_bytes", plan.host.count},
      {"host_budget_bytes", host_budget ? Json(host_budget->count) : Json()},
      {"disk_bytes", plan.offload_disk.count},
      {"output_bytes", plan.output_disk.count},
      {"checkpoint_bytes", plan.checkpoint_disk.count},
      {"offloaded_fraction", plan.offloaded_fraction},
      {"step_seconds", plan.step_seconds},
      {"tokens_per_second", plan.tokens_per_second()},
      {"total_steps", plan.total_steps ? Json(*plan.total_steps) : Json()},
      {"run_seconds", run_seconds ? Json(*run_seconds) : Json()},
      {"step", step_json(plan.estimate)},
      {"calibrated", calibrated(plan.hardware)},
      {"literal_step_seconds", plan.literal_step_seconds ? Json(*plan.literal_step_seconds) : Json()},
      {"literal_fits", plan.literal_fits},
      {"reasons", plan.reasons},
      {"warnings", plan.warnings},
      {"shortfalls", plan.shortfalls},
      {"alternatives", plan.alternatives},
      {"savings", savings_json(plan)},
      {"ranks", ranks_json(plan)},
      {"buffers", buffers_json(plan)},
  };
  // A warning may quote a path, which need not be UTF-8.
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace shardfit
