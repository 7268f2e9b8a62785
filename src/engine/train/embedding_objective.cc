#include "train/embedding_objective.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "checkpoint/vector_writer.h"

namespace shardfit {
namespace {

constexpr double kLeastNorm = 1e-12;  // As in torch's normalize.

EmbeddingExample example_at(const Examples& examples, int64_t index) {
  const auto rows = examples.rows_of(index);
  return {{rows.begin(), rows.end()}, examples.scores.empty() ? 0 : examples.scores[index]};
}

void point_at_vectors(std::vector<EmbeddingExample>& examples, const RowList& vector_of) {
  for (EmbeddingExample& example : examples) {
    for (int64_t& text : example.texts) text = vector_of[text];
  }
}

template <class Item>
std::span<const Item> part_of(const std::vector<Item>& items, Range range) {
  return std::span(items).subspan(range.begin, range.size());
}

}  // namespace

EmbeddingObjective::EmbeddingObjective(const Parts& parts)
    : Objective(parts),
      settings_(parts.prepared.job.embedding),
      gathered_(parts.rank.memory.buffer("vectors", at::kFloat)),
      vectors_(parts.rank.memory.buffer("vectors", at::kFloat, Tier::kHost)),
      gradients_(parts.rank.memory.buffer("vector_gradients", at::kFloat, Tier::kHost)) {}

int64_t EmbeddingObjective::batch_size() const {
  const BatchSettings& batch = parts_.prepared.job.batch;
  return batch.rows_per_rank * batch.batch_ranks(parts_.model.placement.ranks) *
         (settings_.whole_step ? batch.accumulation : 1);
}

// Returns when `task` has run, after all that was queued before it.
void EmbeddingObjective::on_host(const std::function<void()>& task) {
  Streams& streams = parts_.rank.streams;
  streams.synchronize(
      streams.host.run({Phase::kForward, "embedding loss"}, streams.upload.last() + streams.download.last(), task));
}

EmbeddingObjective::Round EmbeddingObjective::round_of(std::span<const int64_t> examples, int64_t step,
                                                       int64_t first_counter) const {
  const Dataset& dataset = parts_.prepared.dataset;
  Round round{{dataset.train, dataset.train_examples.flatten({examples.begin(), examples.end()}), dropout_key(step),
               first_counter}};
  // Under dropout each use of a text has its own masks, and so its own vector.
  const bool distinct = !round.rows.dropout_key;
  RowList& list = round.rows.list;
  if (distinct) list = distinct_rows(list);
  int64_t place = 0;
  for (const int64_t index : examples) {
    for (int64_t& text : round.examples.emplace_back(example_at(dataset.train_examples, index)).texts) {
      text = distinct ? std::ranges::lower_bound(list, text) - list.begin() : place++;
    }
  }
  round.dealt = deal(round.rows, step + first_counter);
  return round;
}

// The whole step at once, unless going batch by batch avoids running any sweep twice.
std::vector<EmbeddingObjective::Round> EmbeddingObjective::rounds_of(const RowList& examples, int64_t step) const {
  std::vector<Round> whole{round_of(examples, step, 0)};
  if (own(whole[0].dealt).size() == 1) return whole;
  std::vector<Round> apart;
  int64_t texts = 0;
  for (const Range batch : chunks_of({0, std::ssize(examples)}, batch_size())) {
    const Round& round = apart.emplace_back(round_of(part_of(examples, batch), step, texts));
    if (own(round.dealt).size() > 1) return whole;
    texts += std::ssize(round.rows.list);
  }
  return apart;
}

// Queues the forward of every sweep, and the copies that bring all ranks' vectors to the host from `first_vector` on.
EmbeddingObjective::Embedded EmbeddingObjective::embed(const RowsInPlay& rows, const Dealt& dealt, int64_t first_vector,
                                                       bool for_backward) {
  const RankContext& context = parts_.rank;
  Collectives& collectives = context.collectives;
  const int64_t width = parts_.model.spec.hidden;
  Embedded embedded{RowList(rows.list.size())};
  int64_t next = first_vector;
  for (std::size_t sweep = 0; sweep < own(dealt).size(); ++sweep) {
    std::vector<Range> of_rank;
    int64_t most = 0;
    for (const std::vector<SweepRows>& sweeps : dealt.sweeps) {
      const int64_t begin = next;
      for (const RowList& pass : sweeps[sweep]) {
        for (const int64_t place : pass) embedded.vector_of[place] = next++;
      }
      most = std::max(most, of_rank.emplace_back(Range{begin, next}).size());
    }
    embedded.own.push_back(of_rank[collectives.rank()]);

    embedded.last = parts_.sweeper.forward(rows, own(dealt)[sweep], for_backward && sweep + 1 == own(dealt).size());
    const Tensor whole = gathered_.narrow(0, 0, collectives.size() * most * width);
    const Tensor normed = parts_.sweeper.head().normed(*embedded.last);
    const Tensor mine = matrix_at(collectives.shard(whole, collectives.rank()), 0, normed.size(0), width);
    const Event placed = context.streams.compute.run(gathered_free_, [mine, normed] { ops::convert(mine, normed); });
    gathered_free_ = context.streams.exchange.run(placed, [&collectives, whole] { collectives.all_gather(whole); });
    const Event gathered = gathered_free_;
    for (int rank = 0; rank < collectives.size(); ++rank) {
      const int64_t elements = of_rank[rank].size() * width;
      gathered_free_ += context.mover.download(vectors_.narrow(0, of_rank[rank].begin * width, elements),
                                               collectives.shard(whole, rank).narrow(0, 0, elements), gathered);
    }
  }
  return embedded;
}

// Returns the sum of the round's batches' losses, times `weight`.
double EmbeddingObjective::train_round(Round& round, double weight, double loss_scale, bool last) {
  const int64_t width = parts_.model.spec.hidden;
  const Embedded embedded = embed(round.rows, round.dealt, 0, /*for_backward=*/true);
  point_at_vectors(round.examples, embedded.vector_of);
  const Tensor vectors = matrix_at(vectors_, 0, std::ssize(round.rows.list), width);
  const Tensor gradients = matrix_at(gradients_, 0, std::ssize(round.rows.list), width);
  double loss = 0;
  on_host([&] {
    gradients.zero_();
    for (const Range batch : chunks_of({0, std::ssize(round.examples)}, batch_size())) {
      loss +=
          weight * embedding_loss(settings_, part_of(round.examples, batch), vectors, gradients, weight * loss_scale);
    }
  });

  const std::vector<SweepRows>& sweeps = own(round.dealt);
  Sweeper& sweeper = parts_.sweeper;
  for (std::size_t sweep = sweeps.size(); sweep-- > 0;) {
    const Sweeper::SharedBatch batch =
        sweep + 1 == sweeps.size() ? embedded.last : sweeper.forward(round.rows, sweeps[sweep], /*for_backward=*/true);
    const Event uploaded =
        parts_.rank.mover.upload(sweeper.head().normed_gradient(*batch), slice(gradients, embedded.own[sweep]),
                                 parts_.rank.streams.compute.last());
    sweeper.backward(batch, 1, last && sweep == 0, uploaded);
  }
  return loss;
}

Measured EmbeddingObjective::compute_gradient(const RowList& examples, int64_t step, double loss_scale) {
  std::vector<Round> rounds = rounds_of(examples, step);
  const double weight = 1 / static_cast<double>(ceil_div(std::ssize(examples), batch_size()));
  Measured measured{.rank_tokens = std::vector<int64_t>(parts_.model.placement.ranks)};
  double loss = 0;
  parts_.gradients.start_step(step);
  for (Round& round : rounds) {
    loss += train_round(round, weight, loss_scale, /*last=*/&round == &rounds.back());
    measured.flops += round.dealt.flops;
    std::ranges::transform(measured.rank_tokens, round.dealt.rank_tokens, measured.rank_tokens.begin(), std::plus());
  }
  parts_.gradients.finish_step();
  // Ranks with other thread counts may round the loss differently, so all take rank 0's.
  const StepSums::Totals totals = parts_.sums.collect(parts_.rank.collectives.rank() == 0 ? loss : 0);
  measured.loss = totals.loss;
  measured.gradient_scale = loss_scale;
  measured.gradient_norm = std::sqrt(totals.squares) / loss_scale;
  return measured;
}

Measured EmbeddingObjective::evaluate() {
  const Dataset& dataset = parts_.prepared.dataset;
  RowList vector_of;
  for_each_list(dataset.evaluation, "Evaluating", [&](const RowsInPlay& rows) {
    const Embedded embedded = embed(rows, deal(rows, 0), std::ssize(vector_of), /*for_backward=*/false);
    vector_of.insert(vector_of.end(), embedded.vector_of.begin(), embedded.vector_of.end());
    parts_.sums.collect();
  });

  Measured measured;
  double loss = 0;
  if (parts_.rank.collectives.rank() == 0) {
    std::vector<EmbeddingExample> examples(dataset.evaluation_examples.count(dataset.evaluation.count()));
    for (int64_t i = 0; i < std::ssize(examples); ++i) examples[i] = example_at(dataset.evaluation_examples, i);
    point_at_vectors(examples, vector_of);
    const Tensor vectors = matrix_at(vectors_, 0, std::ssize(vector_of), parts_.model.spec.hidden);
    on_host([&] {
      for (const Range batch : chunks_of({0, std::ssize(examples)}, batch_size())) {
        const double share = static_cast<double>(batch.size()) / static_cast<double>(examples.size());
        loss += share * embedding_loss(settings_, part_of(examples, batch), vectors, {}, 0);
      }
      measured.metrics = embedding_metrics(settings_, examples, vectors);
    });
  }
  measured.loss = parts_.sums.collect(loss).loss;
  return measured;
}

void EmbeddingObjective::write_vectors(const Path& file) {
  const TokenRows& texts = parts_.prepared.dataset.train;
  const int64_t width = parts_.model.spec.hidden;
  std::optional<VectorWriter> writer;
  const int64_t kept = settings_.vector_width > 0 ? std::min(settings_.vector_width, width) : width;
  if (parts_.rank.collectives.rank() == 0) writer.emplace(file, texts.count(), kept);
  for_each_list(texts, "Embedding", [&](const RowsInPlay& rows) {
    const Embedded embedded = embed(rows, deal(rows, 0), 0, /*for_backward=*/false);
    parts_.sums.collect();
    for (std::size_t place = 0; writer && place < rows.list.size(); ++place) {
      const std::span<float> vector(vectors_.data_ptr<float>() + embedded.vector_of[place] * width, width);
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
