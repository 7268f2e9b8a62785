#include "dataset/row_order.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <iterator>
#include <limits>
#include <numeric>
#include <unordered_set>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "dataset/examples.h"
#include "dataset/shuffle.h"
#include "rows/dataset_info.h"

namespace shardfit {
namespace {

RowList pick(const RowList& rows, RowList positions) {
  for (int64_t& position : positions) position = rows[position];
  return positions;
}

RowList shuffled(const RowList& rows, std::uint64_t seed) {
  return pick(rows, numpy_permutation(std::ssize(rows), seed));
}

// The datasets library's train_test_split.
Split hold_out(const RowList& rows, int64_t count, bool shuffle, std::uint64_t seed) {
  count = std::min(count, std::ssize(rows));
  RowList train = shuffle ? shuffled(rows, seed) : rows;
  const auto first = shuffle ? train.begin() : train.end() - count;
  RowList evaluation(first, first + count);
  train.erase(first, first + count);
  return {std::move(train), std::move(evaluation)};
}

RowList concatenate(std::vector<RowList> sets) {
  RowList all;
  for (RowList& set : sets) {
    if (all.empty()) {
      all = std::move(set);
    } else {
      all.insert(all.end(), set.begin(), set.end());
    }
  }
  return all;
}

void check_probabilities(const std::vector<RowList>& sets, const std::vector<double>& shares, bool until_all) {
  if (shares.size() != sets.size()) {
    throw UserError(fmt::format("There are {} to interleave, and probabilities for {}. Give one for each.",
                                counted(std::ssize(sets), "data set"), shares.size()));
  }
  const double sum = std::accumulate(shares.begin(), shares.end(), 0.0);
  if (!(std::abs(sum - 1) < 1e-6) || std::ranges::min(shares) < 0) {
    throw UserError(fmt::format("The probabilities for interleaving add up to {:g}. They must be shares of 1.", sum));
  }
  for (std::size_t i = 0; until_all && i < sets.size(); ++i) {
    if (std::ssize(sets[i]) > shares[i] * kMostDrawnRows) {
      throw UserError(
          fmt::format("With the probability {:g}, interleaving would draw over {} before data set {} is used "
                      "up. Raise it, or leave that data set out.",
                      shares[i], counted(kMostDrawnRows, "row"), i + 1));
    }
  }
}

// The datasets library's interleave_datasets.
RowList interleave(std::vector<RowList> sets, Mixing mixing, const std::vector<double>& shares, std::uint64_t seed) {
  if (mixing == Mixing::kConcatenate || sets.size() < 2) return concatenate(std::move(sets));
  const bool until_all = mixing != Mixing::kInterleaveUnder;
  const bool repeats = mixing != Mixing::kInterleaveOnce;
  RowList mixed;
  if (shares.empty()) {
    const auto [shortest, longest] = std::ranges::minmax_element(sets, {}, &RowList::size);
    for (std::size_t round = 0; round < (until_all ? longest : shortest)->size(); ++round) {
      for (const RowList& set : sets) {
        if (repeats || round < set.size()) mixed.push_back(set[round % set.size()]);
      }
    }
    return mixed;
  }
  check_probabilities(sets, shares, until_all);
  std::vector<double> bounds(shares.size());
  std::partial_sum(shares.begin(), shares.end(), bounds.begin());
  for (double& bound : bounds) bound /= bounds.back();
  NumpyGenerator random(seed);
  std::vector<std::size_t> taken(sets.size());
  for (std::size_t used_up = 0; used_up < (until_all ? sets.size() : 1);) {
    const auto i = std::ranges::upper_bound(bounds, random.uniform()) - bounds.begin();
    if (!repeats && taken[i] == sets[i].size()) continue;
    mixed.push_back(sets[i][taken[i]++ % sets[i].size()]);
    if (taken[i] == sets[i].size()) ++used_up;
  }
  return mixed;
}

void keep_first(RowList& rows, std::optional<int64_t> most) {
  if (most && *most < std::ssize(rows)) rows.resize(std::max<int64_t>(*most, 1));
}

// `val_size` from 1 up is a count.
int64_t whole_rows(double count) { return static_cast<int64_t>(std::min(count, 1e15)); }

Split arrange_as_llama_factory(const DataSettings& settings, std::vector<DrawnSet> train,
                               std::vector<DrawnSet> evaluation) {
  NumpyRandomState random(settings.split_seed);
  const auto merge = [&](std::vector<DrawnSet>& sets, Mixing mixing) {
    std::vector<RowList> lists;
    for (DrawnSet& set : sets) {
      if (set.samples) {
        RowList drawn = random.permutation(std::ssize(set.rows));
        keep_first(drawn, set.samples);
        while (std::ssize(drawn) < *set.samples) drawn.push_back(random.below(std::ssize(set.rows)));
        set.rows = pick(set.rows, std::move(drawn));
      }
      keep_first(set.rows, settings.max_samples);
      lists.push_back(std::move(set.rows));
    }
    return interleave(std::move(lists), mixing, settings.interleave_probabilities, settings.split_seed);
  };
  Split split{.train = merge(train, settings.mixing)};
  if (!evaluation.empty()) {
    const std::size_t shares = settings.interleave_probabilities.size();
    split.evaluation =
        merge(evaluation, shares == 0 || shares == evaluation.size() ? settings.mixing : Mixing::kConcatenate);
  } else if (const double size = settings.val_size; size > 1e-6) {
    const int64_t count = whole_rows(size < 1 ? std::ceil(size * std::ssize(split.train)) : size);
    split = hold_out(split.train, count, /*shuffle=*/true, settings.split_seed);
  }
  return split;
}

// Whole repeats, then a part.
RowList sample_as_swift(RowList rows, int64_t count, bool shuffle, NumpyRandomState& random) {
  const int64_t size = std::ssize(rows);
  if (count == size || size == 0) return rows;
  RowList sample;
  for (int64_t repeat = 0; repeat < count / size; ++repeat) sample.insert(sample.end(), rows.begin(), rows.end());
  if (count % size == 0) return sample;
  if (shuffle) rows = pick(rows, random.permutation(size));
  sample.insert(sample.end(), rows.begin(), rows.begin() + count % size);
  return sample;
}

Split arrange_as_swift(const DataSettings& settings, std::vector<DrawnSet> train, std::vector<DrawnSet> evaluation) {
  NumpyRandomState random(settings.split_seed);
  const auto next_seed = [&] { return random.below(std::numeric_limits<int32_t>::max()); };
  const bool shuffle = settings.shuffle_on_load;
  const double size = evaluation.empty() ? settings.val_size : 0;
  std::vector<RowList> kept;
  std::vector<RowList> held_out;
  for (DrawnSet& set : train) {
    next_seed();  // ms-swift draws one for each data set, to augment rows of another task.
    int64_t wanted = set.samples.value_or(std::ssize(set.rows));
    if (size > 0) {
      const int64_t count =
          std::max<int64_t>(1, whole_rows(size < 1 ? size * std::min(wanted, std::ssize(set.rows)) : size));
      Split split = hold_out(set.rows, count, shuffle, next_seed());
      set.rows = std::move(split.train);
      held_out.push_back(std::move(split.evaluation));
      wanted = std::max<int64_t>(wanted - count, 0);
    }
    kept.push_back(sample_as_swift(std::move(set.rows), wanted, shuffle, random));
  }
  const auto merge = [&](std::vector<RowList>& sets) {
    if (settings.mixing == Mixing::kConcatenate) return concatenate(std::move(sets));
    if (std::ranges::any_of(sets, &RowList::empty)) return RowList();
    return interleave(std::move(sets), settings.mixing, settings.interleave_probabilities, next_seed());
  };
  Split split{merge(kept), merge(held_out)};
  if (shuffle) {
    split.train = shuffled(split.train, next_seed());
    split.evaluation = shuffled(split.evaluation, next_seed());
  }
  for (DrawnSet& set : evaluation) {
    keep_first(set.rows, set.samples);
    split.evaluation.insert(split.evaluation.end(), set.rows.begin(), set.rows.end());
  }
  return split;
}

// Some of the rows, each with all its copies.
class RowSet {
 public:
  RowSet(std::span<const std::uint64_t> identities, const RowList& rows) : identities_(identities) {
    for (const int64_t row : rows) add(row);
  }

  // Whether it is new.
  bool add(int64_t row) { return identities_[row] != kUnreadable && members_.insert(identities_[row]).second; }
  bool operator()(int64_t row) const { return members_.contains(identities_[row]); }
  int64_t size() const { return std::ssize(members_); }

 private:
  std::span<const std::uint64_t> identities_;
  std::unordered_set<std::uint64_t> members_;
};

// The peers' draws stand unless they put copies of a row on both sides. Then `val_size` applies to the distinct rows:
// to hold out all that were drawn would leave few where each has many copies.
void split_distinct_rows(Split& split, const DataSettings& settings, std::span<const std::uint64_t> identities) {
  const RowSet drawn(identities, split.evaluation);
  if (std::ranges::none_of(split.train, std::cref(drawn))) return;
  split.evaluates_training_rows = drawn.size() == 1 && std::ranges::all_of(split.train, std::cref(drawn));
  if (split.evaluates_training_rows) return;  // One row over and over, as in a trial run: there is no other.
  RowList all = concatenate({std::exchange(split.evaluation, {}), std::move(split.train)});
  std::vector<std::uint64_t> kinds(all.size());
  std::ranges::transform(all, kinds.begin(), [&](int64_t row) { return identities[row]; });
  std::erase(kinds, kUnreadable);
  std::ranges::sort(kinds);
  const auto distinct = static_cast<double>(std::unique(kinds.begin(), kinds.end()) - kinds.begin());
  const double size = settings.val_size;
  int64_t wanted = whole_rows(size < 1 ? std::ceil(size * distinct) : size);
  if (settings.rules.splits_each_set) wanted = std::min(wanted, drawn.size());

  RowSet held_out(identities, {});
  for (auto row = all.begin(); row != all.end() && held_out.size() < wanted; ++row) {
    if (held_out.add(*row)) split.evaluation.push_back(*row);
  }
  std::unordered_set<int64_t> counted_rows(split.evaluation.begin(), split.evaluation.end());
  for (const int64_t row : all) {
    if (held_out(row) && counted_rows.insert(row).second) split.copies.push_back(row);
  }
  std::erase_if(all, std::cref(held_out));
  split.train = std::move(all);
}

// The evaluation data is the user's measure, so it is the training data that gives way.
void remove_copies(Split& split, const DataSettings& settings, std::span<const std::uint64_t> identities) {
  const RowSet held_out(identities, split.evaluation);
  const auto is_held_out = [&](int64_t row) { return held_out(row) || identities[row] == kUnreadable; };
  if (std::ranges::all_of(split.train, is_held_out)) {
    const int64_t trained = RowSet(identities, split.train).size();
    if (trained > 0 && trained < held_out.size()) {
      throw UserError(
          fmt::format("The evaluation data has every training row, and {}. Its loss would mix rows that are trained on "
                      "with rows that are not. Take the training rows out of it, or hold out a share with `{}`.",
                      counted(held_out.size() - trained, "other row"), settings.rules.split_key));
    }
    split.evaluates_training_rows = true;
    return;
  }
  std::ranges::copy_if(split.train, std::back_inserter(split.copies), std::cref(held_out));
  split.copies = distinct_rows(std::move(split.copies));
  std::erase_if(split.train, std::cref(held_out));
}

}  // namespace

Split arrange_rows(const DataSettings& settings, std::vector<DrawnSet> train, std::vector<DrawnSet> evaluation,
                   std::span<const std::uint64_t> identities) {
  const bool has_own_evaluation = !evaluation.empty();
  const auto arrange = settings.rules.splits_each_set ? arrange_as_swift : arrange_as_llama_factory;
  Split split = arrange(settings, std::move(train), std::move(evaluation));
  if (split.evaluation.empty()) return split;
  has_own_evaluation ? remove_copies(split, settings, identities) : split_distinct_rows(split, settings, identities);
  return split;
}

}  // namespace shardfit
