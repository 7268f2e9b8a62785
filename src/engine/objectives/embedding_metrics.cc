#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>

#include "base/embedding_scratch.h"
#include "objectives/embedding_blocks.h"
#include "objectives/embedding_loss.h"

namespace shardfit {
namespace {

using ExampleSpan = std::span<const EmbeddingExample>;
using Metrics = std::map<std::string, double>;

constexpr std::array<int64_t, 3> kRecallDepths = {1, 5, 10};
constexpr float kLeastAlikeScore = 0.5;  // From this label on, the second text of a pair is the first one's positive.

struct Mean {
  double sum = 0;
  int64_t count = 0;

  void add(double value, int64_t times = 1) {
    sum += value * static_cast<double>(times);
    count += times;
  }
  double value() const { return sum / static_cast<double>(count); }  // NaN if there is nothing.
};

// ---- Each anchor against documents

// What one anchor's scan of the documents found.
struct Standing {
  double positive = 0;
  double hardest_negative = -std::numeric_limits<double>::infinity();
  int64_t place =
      1;  // Of the positive. A tie counts against it, so a model that gives one vector for all scores worst.
};

struct Separation {
  Mean positives;
  Mean negatives;
  Mean margins;

  void add(const Standing& standing) {
    positives.add(standing.positive);
    if (std::isfinite(standing.hardest_negative)) margins.add(standing.positive - standing.hardest_negative);
  }
};

// The distinct documents, and how often each occurs.
struct Corpus {
  std::vector<int64_t> documents;
  std::vector<int32_t> counts;

  explicit Corpus(ExampleSpan examples) : documents(documents_of(examples)), counts(documents.size()) {
    std::ranges::sort(documents);
    std::size_t distinct = 0;
    for (const int64_t document : documents) {
      if (distinct == 0 || documents[distinct - 1] != document) documents[distinct++] = document;
      counts[distinct - 1] += 1;
    }
    documents.resize(distinct);
  }
};

// Calls on_anchor(standing) for each anchor, and adds the similarity of every document but its positive to `negatives`.
// As in the loss, a second occurrence of the positive is a negative; it does not cost the positive a place.
void scan(std::span<const int64_t> anchors, std::span<const int64_t> positives, const Corpus& corpus,
          SimilarityTile& tile, Mean& negatives, const auto& on_anchor) {
  std::array<Standing, kSimilarityBlock> standings;
  for (int64_t first = 0; first < std::ssize(anchors); first += kSimilarityBlock) {
    tile.queries.load(block_at(anchors, first));
    tile.candidates.load(block_at(positives, first));
    const int64_t count = tile.queries.count();
    for (int64_t i = 0; i < count; ++i) standings[i] = {.positive = tile.paired(i)};

    for (int64_t column = 0; column < std::ssize(corpus.documents); column += kSimilarityBlock) {
      tile.candidates.load(block_at(corpus.documents, column));
      tile.multiply();
      for (int64_t i = 0; i < count; ++i) {
        Standing& standing = standings[i];
        const auto row = tile.row(i);
        for (int64_t j = 0; j < std::ssize(row); ++j) {
          const bool own = corpus.documents[column + j] == positives[first + i];
          const int64_t times = corpus.counts[column + j] - (own ? 1 : 0);
          negatives.add(row[j], times);
          if (times > 0) standing.hardest_negative = std::max(standing.hardest_negative, row[j]);
          if (!own && comparable(row[j]) >= comparable(standing.positive)) standing.place += 1;
        }
      }
    }
    for (int64_t i = 0; i < count; ++i) on_anchor(standings[i]);
  }
}

// Adds recall and MRR. Returns how well the positives stand out among the documents of the whole set.
Separation add_retrieval(bool pairs, ExampleSpan examples, SimilarityTile& tile, Metrics& metrics) {
  std::vector<int64_t> anchors;
  std::vector<int64_t> positives;
  anchors.reserve(examples.size());
  positives.reserve(examples.size());
  for (const EmbeddingExample& example : examples) {
    if (pairs && example.score < kLeastAlikeScore) continue;
    anchors.push_back(example.texts[0]);
    positives.push_back(example.texts[1]);
  }

  Separation separation;
  Mean reciprocal_place;
  std::array<Mean, kRecallDepths.size()> recalls;
  scan(anchors, positives, Corpus(examples), tile, separation.negatives, [&](const Standing& standing) {
    separation.add(standing);
    reciprocal_place.add(1 / static_cast<double>(standing.place));
    for (std::size_t k = 0; k < recalls.size(); ++k) recalls[k].add(standing.place <= kRecallDepths[k] ? 1 : 0);
  });
  metrics["mrr"] = reciprocal_place.value();
  for (std::size_t k = 0; k < recalls.size(); ++k) {
    metrics["recall_at_" + std::to_string(kRecallDepths[k])] = recalls[k].value();
  }
  return separation;
}

Separation separation_within_examples(ExampleSpan examples, SimilarityTile& tile) {
  Separation separation;
  for (const EmbeddingExample& example : examples) {
    const std::span texts(example.texts);
    scan(texts.first(1), texts.subspan(1, 1), Corpus({&example, 1}), tile, separation.negatives,
         [&](const Standing& standing) { separation.add(standing); });
  }
  return separation;
}

// ---- Pairs against their labels

// NaN if either is constant.
template <typename T>
double pearson(const std::vector<T>& x, const std::vector<T>& y) {
  const auto mean_of = [](const std::vector<T>& values) {
    return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
  };
  const double mean_x = mean_of(x);
  const double mean_y = mean_of(y);
  double xx = 0;
  double xy = 0;
  double yy = 0;
  for (std::size_t i = 0; i < x.size(); ++i) {
    xx += (x[i] - mean_x) * (x[i] - mean_x);
    xy += (x[i] - mean_x) * (y[i] - mean_y);
    yy += (y[i] - mean_y) * (y[i] - mean_y);
  }
  return xy / std::sqrt(xx * yy);
}

// Equal values share the mean of their places.
std::vector<double> places_of(const std::vector<float>& values) {
  std::vector<float> sorted = values;
  std::ranges::sort(sorted);
  std::vector<double> places;
  places.reserve(values.size());
  for (const float value : values) {
    const auto equal = std::ranges::equal_range(sorted, value);
    places.push_back(static_cast<double>((equal.begin() - sorted.begin()) + (equal.end() - sorted.begin())) / 2);
  }
  return places;
}

void add_correlations(ExampleSpan examples, SimilarityTile& tile, Metrics& metrics) {
  std::vector<float> labels(examples.size());
  std::vector<float> cosine(examples.size());
  std::vector<float> euclidean(examples.size());  // Both distances are negated, so that larger means more alike.
  std::vector<float> manhattan(examples.size());
  for (std::size_t i = 0; i < examples.size(); ++i) {
    const std::span texts(examples[i].texts);
    tile.queries.load(texts.first(1));
    tile.candidates.load(texts.subspan(1, 1));
    const auto a = tile.queries.vector(0);
    const auto b = tile.candidates.vector(0);
    double squares = 0;
    double magnitudes = 0;
    for (std::size_t k = 0; k < a.size(); ++k) {
      squares += (a[k] - b[k]) * (a[k] - b[k]);
      magnitudes += std::abs(a[k] - b[k]);
    }
    labels[i] = examples[i].score;
    cosine[i] = comparable(tile.paired(0));
    euclidean[i] = comparable(-std::sqrt(squares));
    manhattan[i] = comparable(-magnitudes);
  }

  const std::vector<double> label_places = places_of(labels);
  const auto correlate = [&](const std::string& name, const std::vector<float>& scores) {
    metrics["pearson_" + name] = pearson(labels, scores);
    metrics["spearman_" + name] = pearson(label_places, places_of(scores));
  };
  correlate("cosine", cosine);
  correlate("dot_product", cosine);  // The vectors are normalised.
  correlate("euclidean", euclidean);
  correlate("manhattan", manhattan);
}

}  // namespace

Metrics embedding_metrics(const EmbeddingSettings& settings, ExampleSpan examples, const Tensor& pooled) {
  Metrics metrics;
  if (examples.empty() || !all_finite(examples, pooled)) return metrics;
  SimilarityTile tile(pooled, {}, count_texts(examples), pooled.size(1));

  const bool pairs = settings.loss != EmbeddingLoss::kInfoNce;
  Separation separation = add_retrieval(pairs, examples, tile, metrics);
  if (pairs) {
    add_correlations(examples, tile, metrics);
  } else {
    if (!settings.use_batch) separation = separation_within_examples(examples, tile);
    metrics["mean_pos"] = separation.positives.value();
    metrics["mean_neg"] = separation.negatives.value();
    metrics["margin"] = separation.margins.value();
  }
  std::erase_if(metrics, [](const auto& metric) { return !std::isfinite(metric.second); });
  return metrics;
}

}  // namespace shardfit
