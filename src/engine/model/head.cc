#include "model/head.h"

#include <limits>

namespace shardfit {

using ops::Into;

namespace {

// The output layer's input takes the logits' scale, as it is much the smaller.
void scale_for_logits(const Tensor& rows, const ModelSpec& spec) {
  if (spec.has_output && spec.logit_scale != 1) rows.mul_(spec.logit_scale);
}

}  // namespace

Head::Head(const ModelContext& context)
    : context_(context),
      input_(context.activations("head_input")),
      normed_(context.activations("head_normed")),
      gradient_(context.memory.buffer("head_gradient", at::kFloat)),
      sums_(context.memory.buffer("target_sums", at::kFloat)),
      logits_(context.activations("logits")) {}

std::vector<Range> Head::chunks(const Batch& batch) const {
  // Even chunks: a small remainder would multiply slowly.
  const int64_t count = ceil_div(batch.targets, context_.limits.tile());
  return chunks_of({0, batch.targets}, count == 0 ? 1 : ceil_div(batch.targets, count));
}

Tensor Head::rows(const Tensor& flat, Range targets) const {
  return matrix_at(flat, targets.begin * context_.spec.hidden, targets.size(), context_.spec.hidden);
}

// A kept tile has room for all targets. The others share room for one chunk, after those.
Tensor Head::logits(int64_t tile, Range targets) const {
  const int64_t kept = context_.kept_tiles;
  const int64_t ids = context_.layout.tiles[tile].ids;
  const int64_t room = context_.limits.targets * context_.layout.tiles[0].ids;
  return matrix_at(logits_, tile < kept ? tile * room + targets.begin * ids : kept * room, targets.size(), ids);
}

NormLayer Head::final_norm(const UnitTensors& unit) const {
  const ModelSpec& spec = context_.spec;
  const auto tensor = [&](const Tensor& flat, int64_t index) {
    return flat.defined() && index < std::ssize(spec.final_norm) ? flat.narrow(0, index * spec.hidden, spec.hidden)
                                                                 : Tensor();
  };
  return {{spec.norm, spec.norm_epsilon, tensor(unit.only(), 0), tensor(unit.only(), 1)},
          tensor(unit.gradient, 0),
          tensor(unit.gradient, 1)};
}

void Head::start(const Batch& batch, const UnitTensors& norm, const Tensor& x) const {
  const Range all{0, batch.targets};
  ops::copy_rows(rows(input_, all), {}, x, batch.target_tokens);
  ops::norm(normed(batch), rows(input_, all), final_norm(norm).weights);
  scale_for_logits(normed(batch), context_.spec);
}

void Head::write_tile(const Tensor& scores, Range targets, const Tensor& matrix) const {
  ops::matmul(scores, rows(normed_, targets), matrix.t(), Into::kReplace);
  if (context_.spec.logit_cap > 0) ops::soft_cap(scores, context_.spec.logit_cap);
}

void Head::forward(const Batch& batch, int64_t tile, const Tensor& weights) const {
  const VocabularyTile& ids = context_.layout.tiles[tile];
  const Tensor all = sums(batch);
  if (tile == 0) all.fill_(-std::numeric_limits<float>::infinity())[kTotal].zero_();
  for (const Range chunk : chunks(batch)) {
    const Tensor scores = logits(tile, chunk);
    write_tile(scores, chunk, matrix_at(weights, 0, ids.ids, context_.spec.hidden));
    ops::cross_entropy_tile(slice(all[kLogSum], chunk), slice(all[kPicked], chunk), scores, slice(batch.labels, chunk),
                            ids.first_id, slice(all[kRival], chunk), slice(all[kTotal], chunk));
  }
}

void Head::write_logits(const Batch& batch, int64_t tile, const Tensor& weights, const Tensor& all) const {
  const VocabularyTile& ids = context_.layout.tiles[tile];
  for (const Range chunk : chunks(batch)) {
    const Tensor scores = logits(tile, chunk);
    write_tile(scores, chunk, matrix_at(weights, 0, ids.ids, context_.spec.hidden));
    slice(all, chunk).narrow(1, ids.first_id, ids.ids).copy_(scores);
  }
}

void Head::backward(const Batch& batch, int64_t tile, const UnitTensors& unit, double scale, bool is_weighted) const {
  const VocabularyTile& ids = context_.layout.tiles[tile];
  const Tensor matrix = matrix_at(unit.only(), 0, ids.ids, context_.spec.hidden);
  const Tensor d_matrix = unit.gradient.defined() ? matrix_at(unit.gradient, 0, ids.ids, matrix.size(1)) : Tensor();
  unit.zero_if_blank(batch.targets > 0 ? std::vector{d_matrix} : std::vector<Tensor>());
  for (const Range chunk : chunks(batch)) {
    const Tensor scores = logits(tile, chunk);
    if (tile >= context_.kept_tiles) write_tile(scores, chunk, matrix);
    ops::cross_entropy_backward(scores, slice(sums(batch)[kLogSum], chunk), slice(batch.labels, chunk), ids.first_id,
                                scale, context_.spec.logit_cap,
                                is_weighted ? slice(sums(batch)[kWeight], chunk) : Tensor());
    if (d_matrix.defined()) {
      ops::matmul(d_matrix, scores.t(), rows(normed_, chunk),
                  unit.blank && chunk.begin == 0 ? Into::kReplace : Into::kAdd);
    }
    ops::matmul(rows(gradient_, chunk), scores, matrix, tile == 0 ? Into::kReplace : Into::kAdd);
  }
}

ops::Dropout Head::score_dropout(const Batch& batch) const {
  const ModelSpec& spec = context_.spec;
  return {spec.score ? spec.score->dropout : 0, batch.target_keys, site_of(spec.layers, Site::kMixer)};
}

// In fp32. The inputs wait for the backward in the buffer of their gradient.
void Head::score(const Batch& batch, const UnitTensors& unit) const {
  constexpr int64_t kScoresAtOnce = 64;  // Bounds the temporary.
  const int64_t hidden = context_.spec.hidden;
  const Tensor inputs = normed_gradient(batch);
  ops::convert(inputs, normed(batch));
  if (const ops::Dropout mask = score_dropout(batch); mask.active()) ops::dropout(inputs, inputs, mask, Into::kReplace);
  const Tensor scores = sums(batch).zero_()[kPicked];
  const Tensor weight = unit.only().narrow(0, 0, hidden).to(at::kFloat);
  for (const Range chunk : chunks_of({0, batch.targets}, kScoresAtOnce)) {
    slice(scores, chunk).copy_(slice(inputs, chunk).mul(weight).sum(1));
  }
  if (has_score_bias()) scores.add_(unit.only().narrow(0, hidden, 1));
}

void Head::score_backward(const Batch& batch, const UnitTensors& unit, double scale) const {
  const ModelSpec& spec = context_.spec;
  const Tensor inputs = normed_gradient(batch);
  const Tensor d_scores = sums(batch)[kWeight].mul_(-scale).unsqueeze(1);
  unit.gradient.narrow(0, 0, spec.hidden).add_(inputs.mul_(d_scores).sum(0));
  if (has_score_bias()) unit.gradient[spec.hidden].add_(d_scores.sum());
  inputs.copy_(unit.only().narrow(0, 0, spec.hidden)).mul_(d_scores);
  if (const ops::Dropout mask = score_dropout(batch); mask.active()) ops::dropout(inputs, inputs, mask, Into::kReplace);
}

void Head::finish(const Batch& batch, const UnitTensors& norm, const Tensor& d_x) const {
  const Range all{0, batch.targets};
  // Each buffer is reused as soon as its content has served.
  const Tensor d_normed = normed(batch);
  scale_for_logits(normed_gradient(batch), context_.spec);
  ops::convert(d_normed, normed_gradient(batch));
  const Tensor d_input = rows(gradient_.view(d_x.scalar_type()), all).zero_();
  final_norm(norm).backward(d_input, d_normed, rows(input_, all));
  ops::copy_rows(d_x.zero_(), batch.target_tokens, d_input, {});
}

}  // namespace shardfit
