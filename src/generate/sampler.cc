#include "generate/sampler.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "base/error.h"

namespace shardfit {
namespace {

struct Candidate {
  double weight;  // Its probability, times a constant.
  int32_t id;
};

// Once for each id, however often it occurs.
void penalise(std::span<float> logits, std::span<const int32_t> seen, float penalty) {
  std::vector<bool> done(logits.size());
  for (const int32_t id : seen) {
    if (done[id]) continue;
    done[id] = true;
    logits[id] = logits[id] < 0 ? logits[id] * penalty : logits[id] / penalty;
  }
}

int32_t likeliest(std::span<const float> logits) {
  const auto best = std::ranges::max_element(logits);
  if (!std::isfinite(*best) || std::ranges::any_of(logits, [](float logit) { return std::isnan(logit); })) {
    throw RunError(
        "the model's output is not a finite number. In float16 that is usually an overflow: compute in bfloat16 or "
        "float32. Otherwise the weights are damaged.");
  }
  return static_cast<int32_t>(best - logits.begin());
}

float least_of_top(std::span<const float> logits, int64_t count) {
  if (count == 0 || count >= std::ssize(logits)) return -HUGE_VALF;
  std::vector<float> top(count);
  std::ranges::partial_sort_copy(logits, top, std::greater());
  return top.back();
}

double total_weight(const std::vector<Candidate>& candidates) {
  double total = 0;
  for (const Candidate& candidate : candidates) total += candidate.weight;
  return total;
}

// Keeps the fewest of the likeliest that reach `share` together.
void keep_nucleus(std::vector<Candidate>& candidates, double share) {
  const double total = total_weight(candidates);
  // All that lie below this are together too light to be needed, and they are most of a vocabulary.
  const double least = (1 - share) * total / static_cast<double>(candidates.size());
  std::erase_if(candidates, [least](const Candidate& candidate) { return candidate.weight < std::min(least, 1.0); });
  std::ranges::stable_sort(candidates, std::greater(), &Candidate::weight);
  std::size_t kept = 1;
  for (double sum = candidates[0].weight; kept < candidates.size() && sum < share * total; ++kept) {
    sum += candidates[kept].weight;
  }
  candidates.resize(kept);
}

}  // namespace

int32_t pick_token(std::span<float> logits, std::span<const int32_t> seen, const Sampling& sampling,
                   std::uint64_t random_bits) {
  if (sampling.repetition_penalty != 1) penalise(logits, seen, static_cast<float>(sampling.repetition_penalty));
  const int32_t best = likeliest(logits);
  if (sampling.temperature == 0) return best;

  const float least = least_of_top(logits, sampling.top_k);
  std::vector<Candidate> candidates;
  for (int32_t id = 0; id < std::ssize(logits); ++id) {
    if (logits[id] < least) continue;
    candidates.push_back({std::exp((static_cast<double>(logits[id]) - logits[best]) / sampling.temperature), id});
  }
  if (sampling.top_p < 1) keep_nucleus(candidates, sampling.top_p);

  double rest = static_cast<double>(random_bits >> 11) * 0x1p-53 * total_weight(candidates);
  for (const Candidate& candidate : candidates) {
    rest -= candidate.weight;
    if (rest < 0) return candidate.id;
  }
  return best;  // Only by rounding.
}

}  // namespace shardfit
