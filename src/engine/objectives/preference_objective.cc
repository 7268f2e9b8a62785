#include "objectives/preference_objective.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "base/log.h"
#include "base/text.h"
#include "dataset/shuffle.h"
#include "launch/failure.h"

namespace shardfit {
namespace {

// Sums over samples, each times its weight. The first four have one for chosen answers and one for rejected ones.
enum PreferenceTally {
  kShare = 0,
  kReward = 2,
  kLogProbability = 4,
  kLogit = 6,
  kWins = 8,
  kNll,
  kOddsLoss,
  kLogOdds,
  kCentering,
  kDesirableSum,  // These two are not weighted.
  kDesirableTokens
};

// Where a row's sequences lie among its targets. A reward model has one target in each.
std::array<Range, 2> targets_by_answer(const TokenRows& from, int64_t row, bool has_output) {
  const int64_t all = from.sizes()[row].targets;
  const int32_t second = from.fork(row).second;
  const int64_t first = second == 0 ? all : has_output ? count_targets(from.labels(row).first(second)) : 1;
  return {Range{0, first}, Range{first, all}};
}

// Of token weights and scores that both begin at the row's first target.
double weighted_sum(const TargetScores& scores, const std::vector<float>& weights, Range targets) {
  double sum = 0;
  for (int64_t i = targets.begin; i < targets.end; ++i) sum += weights[i] * scores.value(i);
  return sum;
}

// A log file gets a line for each tenth that is begun.
void show_reference_progress(int64_t done, int64_t next, int64_t all) {
  constexpr int64_t kWidth = 24;
  const std::string line =
      fmt::format("Scoring with the reference model [{:<{}}] {} of {}", std::string(kWidth * done / all, '='), kWidth,
                  with_commas(done), counted(all, "row"));
  if (stderr_is_terminal()) return show_status(line);
  if (done == 0 || 10 * (done + next) / all > 10 * done / all) log_line(line);
}

}  // namespace

PreferenceObjective::PreferenceObjective(const Parts& parts)
    : Objective(parts),
      settings_(parts.prepared.job.preference),
      is_rated_(parts.prepared.job.data.traits().rows == RowForm::kRated) {
  if (settings_.has_reference) reference_.emplace(parts.prepared);
}

// ---- The reference

// Without a gradient, and with the same bits on every rank.
std::vector<AnswerSums> PreferenceObjective::sum_answers(const TokenRows& from, const RowList& rows, int64_t turn) {
  const Deal dealt = deal({from, rows}, turn);
  foresee(dealt);
  const auto own = std::make_shared<std::vector<double>>();  // For each of this rank's rows, its place and its sums.
  for (int64_t sweep = 0; sweep < dealt.sweeps(); ++sweep) {
    const SharedBatch batch = forward(dealt, sweep, /*for_backward=*/false).batch;
    head_.judge(batch, [&from, own, batch, passes = dealt.own[sweep]](TargetScores scores) {
      auto row = batch->rows.begin();
      for (const RowList& pass : passes) {
        for (const int64_t place : pass) {
          const std::vector<float> weights = from.target_weights(*row);
          own->push_back(static_cast<double>(place));
          for (const Range targets : targets_by_answer(from, *row++, /*has_output=*/true)) {
            own->push_back(weighted_sum(scores, weights, targets));
          }
          scores.skip(std::ssize(weights));
        }
      }
    });
  }
  parts_.sums.collect();
  std::vector<AnswerSums> sums(rows.size());
  const std::vector<double> all = parts_.sums.share(*own);
  for (std::size_t at = 0; at < all.size(); at += 3)
    sums[static_cast<std::size_t>(all[at])] = {all[at + 1], all[at + 2]};
  return sums;
}

// The rows of those samples, and then their KL rows.
RowList PreferenceObjective::lacking_reference(const TokenRows& from, const Examples& examples,
                                               const RowList& samples) {
  RowList rows = samples;
  for (std::size_t i = 0; is_rated_ && i < samples.size(); ++i) rows.push_back(examples.kl_row(samples[i]));
  std::erase_if(rows, [&](int64_t row) { return !reference_ || !std::isnan(reference_->of(from, row)[0]); });
  return rows;
}

void PreferenceObjective::start(const Outlook& outlook) {
  if (!reference_) return;
  ReferenceScores& reference = *reference_;
  const Dataset& data = parts_.prepared.dataset;
  if (!outlook.checkpoint.empty()) reference.read(outlook.checkpoint);

  // Only the samples that the run will meet.
  const Range steps = outlook.data_steps;
  RowList samples;
  if (steps.size() >= outlook.schedule.steps_per_epoch()) {
    samples = identity_permutation(data.train_examples.count(data.train.count()));
  } else {
    for (int64_t step = steps.begin; step < steps.end; ++step) {
      std::ranges::copy(outlook.schedule.rows_of(step), std::back_inserter(samples));
    }
  }
  const RowList held_out =
      lacking_reference(data.evaluation, data.evaluation_examples,
                        identity_permutation(data.evaluation_examples.count(data.evaluation.count())));
  const auto lacking = [&] { return lacking_reference(data.train, data.train_examples, distinct_rows(samples)); };
  const int64_t all = std::ssize(lacking()) + std::ssize(held_out);
  if (all == 0) return;
  outlook.load_reference();

  int64_t done = 0;
  const auto score = [&](const TokenRows& from, const RowList& rows, int64_t turn) {
    if (is_leader()) show_reference_progress(done, std::ssize(rows), all);
    const std::vector<AnswerSums> sums = sum_answers(from, rows, turn);
    for (std::size_t i = 0; i < rows.size(); ++i) {
      if (!std::isfinite(sums[i][0] + sums[i][1])) {
        throw FinalError(
            fmt::format("{}: the reference model's log-probability of this row is not finite. Check its "
                        "weights, or train in bf16 or fp32.",
                        from.origin(rows[i])));
      }
      reference.of(from, rows[i]) = sums[i];
    }
    done += std::ssize(rows);
  };
  const auto score_in_chunks = [&](const TokenRows& from, const RowList& rows) {
    for (const Range chunk : chunks_of({0, std::ssize(rows)}, kRowsDealtAtOnce * parts_.rank.collectives.size())) {
      score(from, {rows.begin() + chunk.begin, rows.begin() + chunk.end}, 0);
    }
  };
  // Packed as step 1 will pack them, its rows get the same rounding, and its rewards are exactly 0.
  if (outlook.checkpoint.empty() && steps.size() > 0) {
    const RowList first = outlook.schedule.rows_of(steps.begin);
    const RowList rows = lacking_reference(data.train, data.train_examples, first);
    score(data.train, first, 1);
    if (is_rated_) score(data.train, {rows.begin() + std::ssize(first), rows.end()}, 0);
  }
  score_in_chunks(data.train, lacking());
  score_in_chunks(data.evaluation, held_out);
  if (is_leader())
    log_line(fmt::format("Precomputed the reference log-probabilities of {}. No reference model is kept.",
                         counted(all, "row")));
}

std::vector<std::string> PreferenceObjective::save(const Path& checkpoint) const {
  if (!reference_) return {};
  reference_->write(checkpoint);
  return {ReferenceScores::kFile};
}

// ---- What a sample's loss takes from the others

int64_t PreferenceObjective::round_size() const {
  const BatchSettings& batch = parts_.prepared.job.batch;
  return batch.rows_per_rank * batch.batch_ranks(parts_.rank.collectives.size());
}

// As the job's trainer would form them. None is empty.
std::vector<RowList> PreferenceObjective::micro_batches(const RowList& samples) const {
  const int64_t each = parts_.prepared.job.batch.rows_per_rank;
  const int64_t ranks = round_size() / each;
  std::vector<RowList> batches(ceil_div(std::ssize(samples), round_size()) * ranks);
  for (int64_t at = 0; at < std::ssize(samples); ++at) {
    batches[settings_.takes_turns ? at / round_size() * ranks + at % ranks : at / each].push_back(samples[at]);
  }
  std::erase_if(batches, [](const RowList& batch) { return batch.empty(); });
  return batches;
}

// Sets the terms of the samples, and returns the count of their micro-batches. Those count alike, unless `by_samples`.
int64_t PreferenceObjective::weigh(const TokenRows& from, const Examples& examples, const RowList& samples,
                                   bool by_samples) {
  const auto tokens_of = [&](int64_t row) {
    return static_cast<double>(targets_by_answer(from, row, parts_.model.spec.has_output)[0].size());
  };
  const auto is_learned = [&](int64_t row) { return !is_rated_ || examples.scores[row] > 0; };
  const std::vector<RowList> batches = micro_batches(samples);
  terms_.clear();
  for (const RowList& batch : batches) {
    const auto rows = static_cast<double>(batch.size());
    const double share =
        by_samples ? rows / static_cast<double>(samples.size()) : 1 / static_cast<double>(batches.size());
    const auto learned = static_cast<double>(std::ranges::count_if(batch, is_learned));
    double tokens = 0;
    for (const int64_t row : batch) tokens += tokens_of(row);
    for (const int64_t row : batch) {
      Terms& terms =
          terms_[row] = {.weight = share / rows, .score = examples.scores.empty() ? 0 : examples.scores[row]};
      // Where only some answers are learned, LLaMA-Factory makes their mean stand for the whole micro-batch.
      if (is_learned(row)) {
        terms.nll_weight =
            settings_.sft_by_token ? share / tokens : share * rows / (learned * learned * tokens_of(row));
      }
    }
  }
  if (is_rated_) estimate_kl(from, examples, samples);
  return std::ssize(batches);
}

// For each micro-batch on all ranks: the mean log-ratio of answers that do not belong to their prompts, or 0.
void PreferenceObjective::estimate_kl(const TokenRows& from, const Examples& examples, const RowList& samples) {
  const int64_t rounds_at_once = ceil_div(kRowsDealtAtOnce * parts_.rank.collectives.size(), round_size());
  const int64_t accumulation = parts_.prepared.job.batch.accumulation;
  kl_ = 0;
  for (const Range chunk : chunks_of({0, std::ssize(samples)}, std::max(rounds_at_once, accumulation) * round_size())) {
    RowList rows;
    for (int64_t at = chunk.begin; at < chunk.end; ++at) rows.push_back(examples.kl_row(samples[at]));
    const std::vector<AnswerSums> sums = sum_answers(from, rows, 0);
    for (const Range round : chunks_of({0, chunk.size()}, round_size())) {
      double total = 0;
      for (int64_t i = round.begin; i < round.end; ++i)
        total += sums[i][0] - (reference_ ? reference_->of(from, rows[i])[0] : 0);
      const double kl = std::max(total / static_cast<double>(round.size()), 0.0);
      for (int64_t i = round.begin; i < round.end; ++i) terms_.at(samples[chunk.begin + i]).kl = kl;
      kl_ += kl;
    }
  }
  const bool is_step = &from == &parts_.prepared.dataset.train;
  if (!is_step || !settings_.sums_kl) kl_ /= static_cast<double>(ceil_div(std::ssize(samples), round_size()));
}

// ---- A step

DealtStep PreferenceObjective::deal_step(const RowList& examples, int64_t step, double loss_scale) {
  const Dataset& data = parts_.prepared.dataset;
  const BatchSettings& batch = parts_.prepared.job.batch;
  const int64_t present = weigh(data.train, data.train_examples, examples, /*by_samples=*/false);
  const int64_t full = round_size() / batch.rows_per_rank * batch.accumulation;
  scale_ = loss_scale;
  if (settings_.short_steps_count_less) scale_ *= static_cast<double>(present) / static_cast<double>(full);
  return {.deals = {deal({data.train, examples, settings_.dropout ? dropout_key(step) : std::nullopt}, step)},
          .gradient_scale = loss_scale};
}

// From log-probabilities to weights.
void PreferenceObjective::judge(const Batch& batch, const TargetScores& all_scores) {
  const TokenRows& from = *batch.from;
  const std::span<double> tallies = parts_.sums.tallies();
  TargetScores scores = all_scores;
  for (const int64_t row : batch.rows) {
    const Terms& terms = terms_.at(row);
    const std::array<Range, 2> targets = targets_by_answer(from, row, parts_.model.spec.has_output);
    const std::vector<float> weights = from.target_weights(row);
    const AnswerSums reference = reference_ ? reference_->of(from, row) : AnswerSums{};
    std::array<ScoredAnswer, 2> answers;
    for (const int side : {0, 1}) {
      answers[side] = {weighted_sum(scores, weights, targets[side]), reference[side],
                       static_cast<double>(targets[side].size())};
    }

    const Judgement judged = is_rated_ ? judge_rated(settings_, answers[0], terms.score > 0, terms.kl)
                                       : judge_pair(settings_, answers[0], answers[1], terms.score);
    const double nll = -terms.nll_weight * answers[0].sum;
    parts_.sums.add_loss(terms.weight * judged.loss + settings_.sft_weight * nll);
    tallies[kNll] += nll;
    tallies[kWins] += judged.rewards[0] > judged.rewards[1] ? terms.weight : 0;
    tallies[kOddsLoss] += terms.weight * judged.loss / settings_.beta;
    tallies[kLogOdds] += terms.weight * judged.log_odds;
    tallies[kCentering] += terms.weight * judged.centering;
    if (is_rated_ && terms.score > 0) {
      tallies[kDesirableSum] += answers[0].sum;
      tallies[kDesirableTokens] += answers[0].tokens;
    }
    for (int side = 0; side < (is_rated_ ? 1 : 2); ++side) {
      const ScoredAnswer& answer = answers[side];
      const double factor =
          (side == 0 ? settings_.sft_weight * terms.nll_weight : 0) - terms.weight * judged.slopes[side];
      double logits = 0;
      for (int64_t i = targets[side].begin; i < targets[side].end; ++i) {
        scores.weights[i] = static_cast<float>(factor * weights[i]);
        logits += scores.totals[i];
      }
      const int column = is_rated_ && terms.score == 0 ? 1 : side;
      tallies[kShare + column] += terms.weight;
      tallies[kReward + column] += terms.weight * judged.rewards[side];
      tallies[kLogProbability + column] += terms.weight * answer.sum / (settings_.per_token ? answer.tokens : 1);
      tallies[kLogit + column] +=
          terms.weight * logits / (answer.tokens * static_cast<double>(parts_.model.spec.vocabulary));
    }
    scores.skip(std::ssize(weights));
  }
}

void PreferenceObjective::take_outputs(const Deal&, int64_t, const SharedBatch& batch) {
  head_.judge(batch, [this, batch](const TargetScores& scores) { judge(*batch, scores); });
}

void PreferenceObjective::backward(const Deal&, int64_t, const Swept& swept, bool last) {
  head_.backward_with_weights(swept, scale_, last);
}

// A mean over no answer is NaN, and is left out.
Metrics PreferenceObjective::metrics(const StepSums::Totals& totals) const {
  const StepSums::Tallies& sums = totals.tallies;
  const auto mean = [&sums](PreferenceTally tally, int side) { return sums[tally + side] / sums[kShare + side]; };
  Metrics all = {{"rewards/chosen", mean(kReward, 0)},
                 {"rewards/rejected", mean(kReward, 1)},
                 {"rewards/margins", mean(kReward, 0) - mean(kReward, 1)},
                 {"rewards/accuracies", mean(kWins, 0)},
                 {"accuracy", mean(kWins, 0)},
                 {"logps/chosen", mean(kLogProbability, 0)},
                 {"logps/rejected", mean(kLogProbability, 1)},
                 {"logits/chosen", mean(kLogit, 0)},
                 {"logits/rejected", mean(kLogit, 1)},
                 {"sft_loss", sums[kNll]},
                 {"nll_loss", sums[kNll]},
                 {"odds_ratio_loss", sums[kOddsLoss]},
                 {"log_odds_ratio", -sums[kOddsLoss]},
                 {"log_odds_chosen", sums[kLogOdds]},
                 {"center_rewards_loss", sums[kCentering]},
                 {"kl", kl_}};
  const std::vector<std::string> wanted = split_list(settings_.metrics, ' ');
  std::erase_if(all, [&](const auto& metric) {
    return std::ranges::count(wanted, metric.first) == 0 || std::isnan(metric.second);
  });
  return all;
}

Evaluated PreferenceObjective::evaluate() {
  const Dataset& data = parts_.prepared.dataset;
  const int64_t count = data.evaluation_examples.count(data.evaluation.count());
  weigh(data.evaluation, data.evaluation_examples, identity_permutation(count), /*by_samples=*/true);
  const StepSums::Totals totals = total_over(data.evaluation, count);
  return {totals.loss, metrics(totals)};
}

// IPO starts at the square of 1 / (2 beta), and swings in proportion.
double PreferenceObjective::least_rise() const {
  return settings_.loss == PairLoss::kSquared ? std::max(0.25 / (settings_.beta * settings_.beta), 1.0) : 1;
}

// KTO's loss is bounded, and a ruined model's is about what the run began with.
std::optional<double> PreferenceObjective::watched(const StepSums::Totals& totals, double loss) const {
  if (!is_rated_) return loss;
  const double cross_entropy = -totals.tallies[kDesirableSum] / totals.tallies[kDesirableTokens];
  return std::isfinite(cross_entropy) ? std::optional(cross_entropy) : std::nullopt;
}

const char* PreferenceObjective::watched_name() const {
  return is_rated_ ? "the cross-entropy of the desirable answers" : Objective::watched_name();
}

}  // namespace shardfit
