#include "dataset/steps.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/text.h"
#include "dataset/shuffle.h"

namespace shardfit {
namespace {

constexpr double kLargestCount = 1e15;  // Exact in a double, and far from overflow.

// The micro-batches of one rank in one epoch.
int64_t rounds_per_epoch(const BatchSettings& settings, int64_t rows, int ranks) {
  const int64_t round_rows = settings.rows_per_rank * ranks;
  return settings.drop_last ? rows / round_rows : ceil_div(rows, round_rows);
}

}  // namespace

StepSchedule::StepSchedule(const BatchSettings& settings, int64_t rows, int ranks)
    : settings_(settings), rows_(rows), ranks_(settings.batch_ranks(ranks)) {
  ranks = ranks_;  // A resumed run has the steps of the ranks that it began with.
  SHARDFIT_ASSERT(ranks > 0 && settings.rows_per_rank > 0 && settings.accumulation > 0);
  if (settings.drop_uneven) rows_ = round_down(rows, ranks);
  if (rows <= 0) throw UserError("There are no training rows. Check `dataset`, and how many rows are held out.");
  if (rows_ == 0) {
    throw UserError(fmt::format("The data has {}, and each of the {} needs one. Add rows, or use fewer ranks.",
                                counted(rows, "row"), counted(ranks, "rank")));
  }
  if (static_cast<double>(settings.rows_per_rank) * settings.accumulation * ranks > kLargestCount) {
    throw UserError(
        "A step would have more than 10^15 samples. Lower `per_device_train_batch_size` or "
        "`gradient_accumulation_steps`.");
  }
  rows_per_step_ = settings.rows_per_rank * settings.accumulation * ranks;

  const int64_t rounds = rounds_per_epoch(settings, rows_, ranks);
  if (rounds == 0) {
    throw UserError(
        fmt::format("`dataloader_drop_last` leaves nothing to train on: the data has {}, and one batch of {} on {} "
                    "takes {}. Turn it off, or lower `per_device_train_batch_size`.",
                    counted(rows, "row"), settings.rows_per_rank, counted(ranks, "rank"),
                    with_commas(settings.rows_per_rank * ranks)));
  }
  rows_per_epoch_ = std::min(rows_, rounds * settings.rows_per_rank * ranks);
  steps_per_epoch_ = ceil_div(rounds, settings.accumulation);

  const double steps =
      settings.max_steps > 0 ? static_cast<double>(settings.max_steps) : std::ceil(settings.epochs * steps_per_epoch_);
  if (!(steps >= 1 && steps <= kLargestCount)) {
    throw UserError(fmt::format(
        "The job has {} steps, and must have between 1 and 10^15. Correct `num_train_epochs` or `max_steps`.", steps));
  }
  total_steps_ = static_cast<int64_t>(steps);
}

StepSchedule::StepSchedule(const BatchSettings& settings, const std::vector<RowSize>& sizes, const Examples& examples,
                           int ranks)
    : StepSchedule(settings, examples.count(std::ssize(sizes)), ranks) {
  tokens_of_ = [&sizes, &examples](int64_t example) {
    if (examples.starts.empty()) return int64_t{sizes[example].tokens};
    int64_t tokens = 0;
    for (const int64_t row : examples.rows_of(example)) tokens += sizes[row].tokens;
    return tokens;
  };
}

// transformers' get_length_grouped_indices: the shuffled order is cut into runs of up to 50 batches, each run is sorted
// from long to short, and the longest sample of all goes first.
void StepSchedule::group_by_length() {
  constexpr int64_t kMostBatches = 50;
  const int64_t batch =
      settings_.rows_per_rank * (settings_.grouping == LengthGrouping::kMicroBatch ? ranks_ : settings_.accumulation);
  const int64_t run = batch * std::clamp<int64_t>(rows_ / (4 * batch), 1, kMostBatches);
  int64_t longest = 0;
  for (int64_t first = 0; first < rows_; first += run) {
    std::ranges::stable_sort(order_.begin() + first, order_.begin() + std::min(first + run, rows_), std::greater(),
                             std::cref(tokens_of_));
    if (tokens_of_(order_[first]) > tokens_of_(order_[longest])) longest = first;
  }
  std::swap(order_.front(), order_[longest]);
}

std::vector<int64_t> StepSchedule::rows_of(int64_t step) {
  SHARDFIT_ASSERT(step >= 0);
  const int64_t epoch = step / steps_per_epoch_;
  if (epoch != shuffled_epoch_) {
    order_ = settings_.shuffle ? torch_permutation(rows_, static_cast<std::uint64_t>(settings_.shuffle_seed) + epoch)
                               : identity_permutation(rows_);
    if (settings_.grouping != LengthGrouping::kNone) group_by_length();
    shuffled_epoch_ = epoch;
  }
  const int64_t first = step % steps_per_epoch_ * rows_per_step_;
  return {order_.begin() + first, order_.begin() + std::min(first + rows_per_step_, rows_per_epoch_)};
}

double StepSchedule::epoch_after(int64_t steps_done) const {
  const int64_t whole_epochs = steps_done / steps_per_epoch_;
  const int64_t rounds_done = steps_done % steps_per_epoch_ * settings_.accumulation;
  return whole_epochs + static_cast<double>(rounds_done) / rounds_per_epoch(settings_, rows_, ranks_);
}

}  // namespace shardfit
