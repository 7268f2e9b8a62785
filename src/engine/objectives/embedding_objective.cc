#include "objectives/embedding_objective.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "checkpoint/vector_writer.h"
#include "objectives/embedding_blocks.h"

namespace shardfit {
namespace {

EmbeddingExample example_at(const Examples& examples, int64_t index) {
  const auto rows = examples.rows_of(index);
  return {{rows.begin(), rows.end()}, examples.scores.empty() ? 0 : examples.scores[index]};
}

template <class Item>
std::span<const Item> part_of(const std::vector<Item>& items, Range range) {
  return std::span(items).subspan(range.begin, range.size());
}

}  // namespace

EmbeddingObjective::EmbeddingObjective(const Parts& parts)
    : Objective(parts),
      settings_(parts.prepared.job.embedding),
      batch_size_(parts.prepared.job.samples_per_loss(parts.rank.sharding.placement().ranks)),
      vectors_(parts.rank, parts.model.spec.hidden) {}

// Under dropout each use of a text has its own masks, and so its own vector.
Deal EmbeddingObjective::deal_texts(std::span<const int64_t> examples, int64_t step, int64_t first_counter) const {
  const Dataset& dataset = parts_.prepared.dataset;
  const RowList own(examples.begin(), examples.end());
  RowsInPlay rows{dataset.train, dataset.train_examples.flatten(own), dropout_key(step), first_counter};
  if (!rows.dropout_key) rows.list = distinct_rows(rows.list);
  Deal dealt = deal(std::move(rows), step + first_counter);
  dealt.examples = own;
  dealt.is_one_loss = true;
  return dealt;
}

// The whole step at once, unless going batch by batch avoids running any sweep twice.
std::vector<Deal> EmbeddingObjective::deals_of(const RowList& examples, int64_t step) const {
  std::vector<Deal> whole{deal_texts(examples, step, 0)};
  if (whole[0].sweeps() == 1) return whole;
  std::vector<Deal> apart;
  int64_t texts = 0;
  for (const Range batch : chunks_of({0, std::ssize(examples)}, batch_size_)) {
    const Deal& dealt = apart.emplace_back(deal_texts(part_of(examples, batch), step, texts));
    if (dealt.sweeps() > 1) return whole;
    texts += std::ssize(dealt.rows.list);
  }
  return apart;
}

DealtStep EmbeddingObjective::deal_step(const RowList& examples, int64_t step, double loss_scale) {
  batch_weight_ = 1 / static_cast<double>(ceil_div(std::ssize(examples), batch_size_));
  loss_scale_ = loss_scale;
  return {.deals = deals_of(examples, step), .gradient_scale = loss_scale};
}

void EmbeddingObjective::take_outputs(const Deal& deal, int64_t sweep, const SharedBatch& batch) {
  vectors_.gather(deal, sweep, head_->normed(*batch));
}

double EmbeddingObjective::compute_loss(const Deal& deal, Range) {
  const RowList& list = deal.rows.list;
  std::vector<EmbeddingExample> examples;
  int64_t uses = 0;
  for (const int64_t index : deal.examples) {
    for (int64_t& text : examples.emplace_back(example_at(parts_.prepared.dataset.train_examples, index)).texts) {
      text = deal.first_target[deal.rows.dropout_key ? uses++ : std::ranges::lower_bound(list, text) - list.begin()];
    }
  }
  double loss = 0;
  vectors_.compute([&] {
    const Tensor gradients = vectors_.gradients(deal.targets).zero_();
    for (const Range batch : chunks_of({0, std::ssize(examples)}, batch_size_)) {
      loss += batch_weight_ * embedding_loss(settings_, part_of(examples, batch), vectors_.values(deal.targets),
                                             gradients, batch_weight_ * loss_scale_);
    }
  });
  return loss;
}

void EmbeddingObjective::backward(const Deal& deal, int64_t sweep, const Swept& swept, bool last) {
  head_.backward(swept, 1, last, vectors_.upload_gradients(deal, sweep, head_->normed_gradient(*swept.batch)));
}

// Returns when the vectors are on the host, from `first_vector` on.
void EmbeddingObjective::embed(const Deal& deal, int64_t first_vector) {
  for (int64_t sweep = 0; sweep < deal.sweeps(); ++sweep) {
    vectors_.gather(deal, sweep, head_->normed(*forward(deal, sweep, /*for_backward=*/false).batch), first_vector);
  }
  parts_.sums.collect();
}

Evaluated EmbeddingObjective::evaluate() {
  const Dataset& dataset = parts_.prepared.dataset;
  RowList vector_of;
  for_each_deal(dataset.evaluation, dataset.evaluation.count(), "Evaluating", [&](const Deal& deal) {
    const int64_t first = std::ssize(vector_of);
    embed(deal, first);
    for (const int64_t vector : deal.first_target) vector_of.push_back(first + vector);
  });

  Evaluated evaluated;
  if (is_leader()) {
    std::vector<EmbeddingExample> examples(dataset.evaluation_examples.count(dataset.evaluation.count()));
    for (int64_t i = 0; i < std::ssize(examples); ++i) {
      examples[i] = example_at(dataset.evaluation_examples, i);
      for (int64_t& text : examples[i].texts) text = vector_of[text];
    }
    const Tensor vectors = vectors_.values(std::ssize(vector_of));
    vectors_.compute([&] {
      for (const Range batch : chunks_of({0, std::ssize(examples)}, batch_size_)) {
        const double share = static_cast<double>(batch.size()) / static_cast<double>(examples.size());
        evaluated.loss += share * embedding_loss(settings_, part_of(examples, batch), vectors, {}, 0);
      }
      evaluated.metrics = embedding_metrics(settings_, examples, vectors);
    });
  }
  evaluated.loss = parts_.sums.collect(evaluated.loss).loss;
  return evaluated;
}

// One nat, or a tenth for the losses that square a distance.
double EmbeddingObjective::least_rise() const {
  return settings_.loss == EmbeddingLoss::kCosineSimilarity || settings_.loss == EmbeddingLoss::kContrastive ? 0.1 : 1;
}

void EmbeddingObjective::write_vectors(const Path& file) {
  const TokenRows& texts = parts_.prepared.dataset.train;
  const int64_t width = parts_.model.spec.hidden;
  std::optional<VectorWriter> writer;
  const int64_t kept = settings_.vector_width > 0 ? std::min(settings_.vector_width, width) : width;
  if (is_leader()) writer.emplace(file, texts.count(), kept);
  for_each_deal(texts, texts.count(), "Embedding", [&](const Deal& deal) {
    embed(deal, 0);
    const RowsInPlay& rows = deal.rows;
    for (std::size_t place = 0; writer && place < rows.list.size(); ++place) {
      const std::span<float> vector(vectors_.values(deal.targets)[deal.first_target[place]].data_ptr<float>(), width);
      double squares = 0;
      for (const double value : vector) squares += value * value;
      if (!std::isfinite(squares)) {
        throw RunError(
            fmt::format("{}: this text's vector is not finite, so no file is written. Check the model's weights.",
                        texts.origin(rows.list[place])));
      }
      const double length = settings_.unit_vectors ? std::max(std::sqrt(squares), kLeastNorm) : 1;
      for (float& value : vector) value /= length;
      writer->write(rows.list[place], vector.data());
    }
  });
  if (writer) writer->commit();
}

}  // namespace shardfit
