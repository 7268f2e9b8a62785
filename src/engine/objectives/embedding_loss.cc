#include "objectives/embedding_loss.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <optional>

#include "base/embedding_scratch.h"
#include "base/error.h"
#include "objectives/embedding_blocks.h"

namespace shardfit {
namespace {

using ExampleBatch = std::span<const EmbeddingExample>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kContrastiveMargin = 0.5;

// ---- InfoNCE

// The cross-entropy of each anchor over its positive and its rivals. For a block of anchors, one pass over the tiles
// finds the softmax's denominators, and a second works the tiles out again for the gradient.
class InfoNce {
 public:
  InfoNce(const EmbeddingSettings& settings, ExampleBatch batch, SimilarityTile& tile)
      : settings_(settings),
        tile_(tile),
        anchors_(texts_at(batch, 0)),
        positives_(texts_at(batch, 1)),
        documents_(documents_of(batch)) {
    positive_columns_.reserve(batch.size());
    int64_t column = 0;
    for (const EmbeddingExample& example : batch) {
      positive_columns_.push_back(column);
      column += std::ssize(example.texts) - 1;
    }
  }

  // The sum over the anchors. `weight` times its gradient is added, unless `weight` is empty.
  double sum(std::optional<double> weight) {
    double loss = 0;
    for (int64_t first = 0; first < std::ssize(anchors_); first += kSimilarityBlock) {
      loss += forward(first);
      if (weight) backward(first, *weight / settings_.temperature);
    }
    return loss;
  }

 private:
  enum class Rivals { kAnchorToDocuments, kAnchorToAnchors, kPositiveToDocuments };

  // The denominator of one anchor's softmax is total * exp(largest / temperature).
  struct Softmax {
    double positive;
    double largest;
    double total;
  };

  bool included(Rivals rivals) const {
    if (rivals == Rivals::kAnchorToDocuments) return true;
    return settings_.use_batch && (rivals == Rivals::kAnchorToAnchors ? settings_.include_qq : settings_.include_dd);
  }

  double share(const Softmax& softmax, double similarity) const {
    return std::exp((similarity - softmax.largest) / settings_.temperature);
  }

  void load_positives(int64_t first) {
    tile_.queries.load(block_at(anchors_, first));
    tile_.candidates.load(block_at(positives_, first));
  }

  // Sets to -infinity what is no rival: the positive, a text's similarity to itself, and presumed false negatives.
  void mask(Rivals rivals, int64_t first, int64_t first_column) {
    const bool mask_fakes =
        settings_.use_batch && settings_.mask_fake_negatives && rivals != Rivals::kPositiveToDocuments;
    for (int64_t i = 0; i < tile_.queries.count(); ++i) {
      const auto row = tile_.row(i);
      const int64_t own =
          (rivals == Rivals::kAnchorToAnchors ? first + i : positive_columns_[first + i]) - first_column;
      if (own >= 0 && own < std::ssize(row)) row[own] = -kInfinity;
      if (!mask_fakes) continue;
      const float threshold = comparable(softmax_[i].positive + settings_.fake_negative_margin);
      std::ranges::replace_if(
          row, [&](double similarity) { return comparable(similarity) > threshold; }, -kInfinity);
    }
  }

  // Calls on_tile() for each masked tile of the block's rivals, and on_queries() before the queries are replaced.
  void for_each_tile(int64_t first, const auto& on_tile, const auto& on_queries) {
    for (const Rivals rivals : {Rivals::kAnchorToDocuments, Rivals::kAnchorToAnchors, Rivals::kPositiveToDocuments}) {
      if (!included(rivals)) continue;
      const auto& candidates = rivals == Rivals::kAnchorToAnchors ? anchors_ : documents_;
      tile_.queries.load(block_at(rivals == Rivals::kPositiveToDocuments ? positives_ : anchors_, first));
      for (int64_t column = 0; column < std::ssize(candidates); column += kSimilarityBlock) {
        tile_.candidates.load(block_at(candidates, column));
        tile_.multiply();
        mask(rivals, first, column);
        on_tile();
      }
      on_queries();
    }
  }

  double forward(int64_t first) {
    load_positives(first);
    const int64_t count = tile_.queries.count();
    for (int64_t i = 0; i < count; ++i) {
      const double positive = tile_.paired(i);
      softmax_[i] = {.positive = positive, .largest = positive, .total = 1};
    }
    const auto accumulate = [&] {
      for (int64_t i = 0; i < count; ++i) {
        Softmax& softmax = softmax_[i];
        const double before = softmax.largest;
        softmax.largest = std::max(before, std::ranges::max(tile_.row(i)));
        softmax.total *= share(softmax, before);
        for (const double similarity : tile_.row(i)) softmax.total += share(softmax, similarity);
      }
    };
    for_each_tile(first, accumulate, [] {});

    double loss = 0;
    for (const Softmax& softmax : std::span(softmax_).first(count)) {
      loss += (softmax.largest - softmax.positive) / settings_.temperature + std::log(softmax.total);
    }
    return loss;
  }

  void backward(int64_t first, double scale) {
    const auto probability = [&](int64_t i, double similarity) {
      return share(softmax_[i], similarity) / softmax_[i].total;
    };
    load_positives(first);
    const int64_t count = tile_.queries.count();
    for (int64_t i = 0; i < count; ++i) tile_.paired_backward(i, scale * (probability(i, softmax_[i].positive) - 1));
    tile_.queries.flush_gradient();
    tile_.candidates.flush_gradient();

    const auto differentiate = [&] {
      for (int64_t i = 0; i < count; ++i) {
        for (double& value : tile_.row(i)) value = scale * probability(i, value);
      }
      tile_.backward();
      tile_.candidates.flush_gradient();
    };
    for_each_tile(first, differentiate, [&] { tile_.queries.flush_gradient(); });
  }

  const EmbeddingSettings& settings_;
  SimilarityTile& tile_;
  std::vector<int64_t> anchors_;
  std::vector<int64_t> positives_;
  std::vector<int64_t> documents_;
  std::vector<int64_t> positive_columns_;            // For each example, into documents_.
  std::array<Softmax, kSimilarityBlock> softmax_{};  // Of the present block.
};

double info_nce(const EmbeddingSettings& settings, ExampleBatch batch, SimilarityTile& tile,
                std::optional<double> weight) {
  const auto count = static_cast<double>(batch.size());
  if (weight) *weight /= count;
  // Without in-batch negatives, each example is a batch of its own.
  const std::size_t together = settings.use_batch ? batch.size() : 1;
  double sum = 0;
  for (std::size_t first = 0; first < batch.size(); first += together) {
    sum += InfoNce(settings, batch.subspan(first, together), tile).sum(weight);
  }
  return sum / count;
}

// ---- The pair losses, which are functions of the cosine distance of each pair

// online_contrastive learns only from the hard pairs.
struct HardPairs {
  double alike_above;  // Distances.
  double unlike_below;
};

HardPairs find_hard_pairs(ExampleBatch batch, std::span<const double> distances) {
  struct Group {
    int64_t count = 0;
    double sum = 0;
    double least = kInfinity;
    double most = -kInfinity;

    double mean() const { return count > 0 ? sum / static_cast<double>(count) : 0; }
  };
  Group alike;
  Group unlike;
  for (std::size_t i = 0; i < batch.size(); ++i) {
    if (batch[i].score != 0 && batch[i].score != 1) continue;
    Group& group = batch[i].score == 1 ? alike : unlike;
    group.count += 1;
    group.sum += distances[i];
    group.least = std::min(group.least, distances[i]);
    group.most = std::max(group.most, distances[i]);
  }
  return {.alike_above = unlike.count > 1 ? unlike.least : alike.mean(),
          .unlike_below = alike.count > 1 ? alike.most : unlike.mean()};
}

struct PairTerm {
  double loss;
  double d_distance;
};

PairTerm pair_term(EmbeddingLoss kind, double distance, double label, double pairs, const HardPairs& hard) {
  if (kind == EmbeddingLoss::kCosineSimilarity) {
    const double error = 1 - distance - label;
    return {error * error / pairs, -2 * error / pairs};
  }
  double pull = label / (2 * pairs);
  double push = (1 - label) / (2 * pairs);
  if (kind == EmbeddingLoss::kOnlineContrastive) {
    pull = label == 1 && comparable(distance) > comparable(hard.alike_above) ? 1 : 0;
    push = label == 0 && comparable(distance) < comparable(hard.unlike_below) ? 1 : 0;
  }
  const double shortfall = std::max(kContrastiveMargin - distance, 0.0);
  return {pull * distance * distance + push * shortfall * shortfall, 2 * (pull * distance - push * shortfall)};
}

double pair_loss(EmbeddingLoss kind, ExampleBatch batch, SimilarityTile& tile, std::optional<double> weight) {
  const std::vector<int64_t> anchors = texts_at(batch, 0);
  const std::vector<int64_t> partners = texts_at(batch, 1);
  const auto for_each_block = [&](const auto& action) {
    for (int64_t first = 0; first < std::ssize(batch); first += kSimilarityBlock) {
      tile.queries.load(block_at(anchors, first));
      tile.candidates.load(block_at(partners, first));
      action(first, tile.queries.count());
    }
  };

  std::vector<double> distances(batch.size());
  for_each_block([&](int64_t first, int64_t count) {
    for (int64_t i = 0; i < count; ++i) distances[first + i] = 1 - tile.paired(i);
  });
  const HardPairs hard = find_hard_pairs(batch, distances);
  const auto term = [&](int64_t pair) {
    return pair_term(kind, distances[pair], batch[pair].score, static_cast<double>(batch.size()), hard);
  };

  if (weight) {
    for_each_block([&, scale = *weight](int64_t first, int64_t count) {
      for (int64_t i = 0; i < count; ++i) tile.paired_backward(i, -scale * term(first + i).d_distance);
      tile.queries.flush_gradient();
      tile.candidates.flush_gradient();
    });
  }
  double loss = 0;
  for (int64_t pair = 0; pair < std::ssize(batch); ++pair) loss += term(pair).loss;
  return loss;
}

}  // namespace

double embedding_loss(const EmbeddingSettings& settings, ExampleBatch batch, const Tensor& pooled,
                      const Tensor& d_pooled, double weight) {
  SHARDFIT_ASSERT(!batch.empty());
  const int64_t texts = count_texts(batch);
  const int64_t hidden = pooled.size(1);
  if (!settings.mrl_dims.empty() && settings.mrl_dims.begin()->first > hidden) {
    throw UserError("Every size in mrl_dims is larger than the model's vectors, which have " + std::to_string(hidden) +
                    " values. Give sizes up to that.");
  }
  if (!all_finite(batch, pooled)) {  // Masks, hard pairs and prefixes could each hide it.
    constexpr double kNotANumber = std::numeric_limits<double>::quiet_NaN();
    if (d_pooled.defined()) d_pooled.fill_(kNotANumber);
    return kNotANumber;
  }

  const auto weighted_loss = [&](int64_t width, double share) {
    SimilarityTile tile(pooled, d_pooled, texts, width);
    const auto scale = d_pooled.defined() ? std::optional(share * weight) : std::nullopt;
    return share * (settings.loss == EmbeddingLoss::kInfoNce ? info_nce(settings, batch, tile, scale)
                                                             : pair_loss(settings.loss, batch, tile, scale));
  };
  if (settings.mrl_dims.empty()) return weighted_loss(hidden, 1);
  double loss = 0;
  for (const auto& [width, share] : settings.mrl_dims) {
    if (width <= hidden) loss += weighted_loss(width, share);
  }
  return loss;
}

}  // namespace shardfit
