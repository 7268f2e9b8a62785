#include "train/replanning.h"

#include <fmt/core.h>

#include <algorithm>
#include <optional>
#include <sstream>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/resume.h"
#include "plan/reserve.h"
#include "report/plan_report.h"
#include "report/run_info.h"

namespace shardfit {
namespace {

Bytes capacity_of(const RankHardware& card) { return card.capacity.value_or(card.budget); }

// Every rank's card as that rank has found it.
Hardware share_cards(Hardware hardware, const RankHardware& own, const ShareText& share) {
  const std::vector<std::string> texts = share(fmt::format("{} {}", capacity_of(own).count, own.taken_at_start.count));
  for (std::size_t rank = 0; rank < texts.size(); ++rank) {
    RankHardware& card = hardware.ranks[rank];
    Bytes free;
    std::istringstream(texts[rank]) >> free.count >> card.taken_at_start.count;
    card = with_free_memory(card, free);
  }
  return hardware;
}

// Why the plan no longer holds for the first such rank. Empty if it holds for all.
std::string what_has_changed(const Plan& plan, const Hardware& now) {
  const Bytes allowance = start_allowance(plan.placement);
  for (std::size_t rank = 0; rank < now.ranks.size(); ++rank) {
    const RankHardware& card = now.ranks[rank];
    if (plan.ranks[rank].device > card.budget) {
      return fmt::format("another program has taken memory of rank {}'s GPU, which now has {} free", rank,
                         format_bytes(capacity_of(card)));
    }
    if (card.taken_at_start > allowance) {
      return fmt::format("CUDA's libraries took {} of rank {}'s GPU as they started, where {} was allowed for",
                         format_bytes(card.taken_at_start), rank, format_bytes(allowance));
    }
  }
  return "";
}

}  // namespace

RankHardware with_free_memory(RankHardware card, Bytes free) {
  const Bytes total = capacity_of(card) + card.taken_by_others;
  free = std::min(free, total);
  card.capacity = free;
  card.taken_by_others = total - free;
  card.budget = std::min(card.budget, free);
  return card;
}

Plan confirm_plan(Plan plan, const PreparedJob& prepared, const RankHardware& own, int rank, const ShareText& share) {
  const Hardware now = share_cards(plan.hardware, own, share);
  const std::string change = what_has_changed(plan, now);
  if (change.empty()) return plan;

  const Job& job = prepared.job;
  const bool trains = prepared.trains();
  std::optional<Placement> earlier;
  if (const auto run = trains ? find_earlier_run(job) : std::nullopt) earlier = run->manifest.placement;
  const Workload workload = workload_of(prepared.dataset);
  Plan again = make_plan(job, prepared.spec, workload, now, prepared.tuning, earlier);
  if (rank == 0) {
    log_note(change + ". So the job is planned again.");
    for (const std::string& warning : again.warnings) {
      if (std::ranges::count(plan.warnings, warning) == 0) log_warning(warning);
    }
    log_line(plan_text(again, prepared.spec));
    if (again.fits && trains) write_run_info(job, again, workload);
  }
  if (again.fits) return again;
  share("");  // The first rank to fail ends the others, so the plan must be printed by then.
  throw DoesNotFit(fmt::format("the job does not fit, so it was not started: {}.", change));
}

}  // namespace shardfit
