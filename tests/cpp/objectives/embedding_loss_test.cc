// Batches that span several tiles, against whole matrices in fp64 and autograd.
#include "objectives/embedding_loss.h"

#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros_like.h>
#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "base/embedding_scratch.h"
#include "base/error.h"
#include "ops/allocation_probe.h"

namespace shardfit {
namespace {

using Batch = std::vector<EmbeddingExample>;

constexpr int64_t kTexts = 400;
constexpr int64_t kWidth = 24;
constexpr int64_t kExamples = 2 * kSimilarityBlock + 5;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Texts repeat, in any role.
Batch random_batch(int most_negatives) {
  std::mt19937 random(1);
  Batch batch(kExamples);
  for (EmbeddingExample& example : batch) {
    example.texts.resize(2 + random() % (most_negatives + 1));
    for (int64_t& text : example.texts) text = static_cast<int64_t>(random() % kTexts);
    example.score = static_cast<float>(random() % 2);
  }
  return batch;
}

Tensor random_vectors() {
  at::manual_seed(1);
  return at::randn({kTexts, kWidth}) + 0.8;
}

Tensor normalised(const Tensor& vectors) { return vectors / vectors.square().sum(1, true).sqrt(); }

struct Matrices {
  Tensor anchors;
  Tensor positives;
  Tensor documents;
  Tensor document_rows;
  Tensor targets;  // [examples,1], into documents.
  Tensor labels;

  Matrices(const Batch& batch, const Tensor& unit) {
    std::vector<int64_t> firsts;
    std::vector<int64_t> others;
    std::vector<int64_t> columns;
    std::vector<double> scores;
    for (const EmbeddingExample& example : batch) {
      firsts.push_back(example.texts[0]);
      columns.push_back(std::ssize(others));
      others.insert(others.end(), example.texts.begin() + 1, example.texts.end());
      scores.push_back(example.score);
    }
    anchors = unit.index_select(0, at::tensor(firsts));
    document_rows = at::tensor(others);
    documents = unit.index_select(0, document_rows);
    positives = documents.index_select(0, at::tensor(columns));
    targets = at::tensor(columns).unsqueeze(1);
    labels = at::tensor(scores);
  }
};

Tensor reference_loss(const EmbeddingSettings& settings, const Matrices& m) {
  if (settings.loss == EmbeddingLoss::kOnlineContrastive) {
    const Tensor distances = 1 - (m.anchors * m.positives).sum(1);
    const Tensor alike = distances.masked_select(m.labels == 1);
    const Tensor unlike = distances.masked_select(m.labels == 0);
    return alike.masked_select(alike > unlike.min()).square().sum() +
           (0.5 - unlike.masked_select(unlike < alike.max())).relu().square().sum();
  }
  const Tensor to_documents = m.anchors.mm(m.documents.t());
  Tensor to_anchors = m.anchors.mm(m.anchors.t());
  to_anchors.fill_diagonal_(-kInfinity);
  Tensor logits = at::cat({to_documents, to_anchors}, 1);
  const Tensor threshold = to_documents.gather(1, m.targets) + settings.fake_negative_margin;
  logits = logits.masked_fill(logits > threshold + 1e-12, -kInfinity);
  logits = at::cat({logits, m.positives.mm(m.documents.t()).scatter(1, m.targets, -kInfinity)}, 1);
  return -(logits / settings.temperature).log_softmax(1).gather(1, m.targets).mean();
}

EmbeddingSettings every_term(double temperature, double margin) {
  EmbeddingSettings settings;
  settings.temperature = temperature;
  settings.mask_fake_negatives = settings.include_qq = settings.include_dd = true;
  settings.fake_negative_margin = margin;
  settings.mrl_dims = {{7, 0.25}, {kWidth, 1}};
  return settings;
}

EmbeddingSettings online_contrastive() {
  EmbeddingSettings settings = every_term(1, 0);
  settings.loss = EmbeddingLoss::kOnlineContrastive;
  return settings;
}

TEST(EmbeddingLoss, TilesGiveTheLossAndGradientOfWholeMatrices) {
  // At the lowest temperature a plain exp overflows. With no margin, a repeat of the positive is on the threshold.
  for (const EmbeddingSettings& settings : {every_term(0.1, 0.1), every_term(0.001, 0), online_contrastive()}) {
    const Batch batch = random_batch(settings.loss == EmbeddingLoss::kInfoNce ? 5 : 0);
    const Tensor pooled = random_vectors();
    const Tensor leaf = pooled.to(at::kDouble).requires_grad_();
    Tensor expected = at::tensor({0.0});
    for (const auto& [width, share] : settings.mrl_dims) {
      expected = expected + share * reference_loss(settings, Matrices(batch, normalised(leaf.narrow(1, 0, width))));
    }
    expected.sum().backward();

    const Tensor d_pooled = at::zeros_like(pooled);
    const double loss = embedding_loss(settings, batch, pooled, d_pooled, 0.25);
    EXPECT_NEAR(loss / expected.item<double>(), 1, 1e-12);
    EXPECT_EQ(embedding_loss(settings, batch, pooled, {}, 1), loss);
    embedding_loss(settings, batch, pooled, d_pooled, 0.75);
    EXPECT_LT(((d_pooled - leaf.grad()).norm() / leaf.grad().norm()).item<double>(), 1e-6);
  }
}

TEST(EmbeddingMetrics, TilesGiveTheMetricsOfTheWholeMatrix) {
  const Batch batch = random_batch(5);
  const Tensor pooled = random_vectors();
  const Tensor unit = normalised(pooled.to(at::kDouble));
  const Matrices m(batch, unit);
  const Tensor scores = m.anchors.mm(m.documents.t());
  const Tensor positive = scores.gather(1, m.targets);
  const Tensor hardest = scores.scatter(1, m.targets, -kInfinity).amax(1, true);
  const Tensor is_document = m.document_rows.bincount({}, kTexts) > 0;
  const Tensor places = ((m.anchors.mm(unit.t()) > positive + 1e-12) * is_document).sum(1).to(at::kDouble) + 1;

  const auto metrics = embedding_metrics({}, batch, pooled);
  const auto expect = [&](const char* name, const Tensor& values) {
    EXPECT_NEAR(metrics.at(name), values.to(at::kDouble).mean().item<double>(), 1e-12) << name;
  };
  expect("mean_pos", positive);
  expect("mean_neg", (scores.sum() - positive.sum()) / (scores.numel() - kExamples));
  expect("margin", positive - hardest);
  expect("mrr", 1 / places);
  expect("recall_at_1", places <= 1);
  expect("recall_at_10", places <= 10);
}

TEST(EmbeddingMetrics, OneVectorForEveryTextRetrievesNothing) {
  EXPECT_EQ(embedding_metrics({}, random_batch(5), at::ones({kTexts, kWidth})).at("recall_at_10"), 0);
}

TEST(EmbeddingMetrics, WhatTheSetDoesNotDefineIsLeftOut) {
  const Batch one = {{.texts = {0, 1}, .score = 1}};
  EXPECT_FALSE(embedding_metrics({}, one, random_vectors()).contains("margin"));
  EXPECT_FALSE(embedding_metrics(online_contrastive(), one, random_vectors()).contains("pearson_cosine"));
}

TEST(EmbeddingLoss, NoMaskOrPrefixHidesAVectorThatIsNotFinite) {
  const Batch batch = random_batch(0);
  const Tensor pooled = random_vectors();
  pooled[batch.back().texts[1]][kWidth - 1] = kInfinity;
  EmbeddingSettings settings = online_contrastive();
  settings.mrl_dims = {{4, 1}};
  EXPECT_TRUE(std::isnan(embedding_loss(settings, batch, pooled, {}, 1)));
  EXPECT_TRUE(embedding_metrics(settings, batch, pooled).empty());
}

TEST(EmbeddingLoss, SizesThatAllExceedTheVectorAreRefused) {
  EmbeddingSettings settings;
  settings.mrl_dims = {{kWidth + 1, 1}};
  EXPECT_THROW(embedding_loss(settings, random_batch(0), random_vectors(), {}, 1), UserError);
}

TEST(EmbeddingLoss, TensorsStayWithinTheirShareOfThePlan) {
  const Batch batch = random_batch(5);
  const Tensor pooled = random_vectors();
  const Tensor d_pooled = at::zeros_like(pooled);
  const int64_t peak = ops::test::AllocationProbe::peak_of([&] {
    embedding_loss(every_term(0.1, 0.1), batch, pooled, d_pooled, 1);
    embedding_metrics({}, batch, pooled);
  });
  const int64_t planned = embedding_loss_temporaries(kSimilarityBlock, kWidth).count;  // Larger batches add no tensor.
  EXPECT_LE(peak, planned);
  EXPECT_GT(peak, planned * 9 / 10);
}

}  // namespace
}  // namespace shardfit
