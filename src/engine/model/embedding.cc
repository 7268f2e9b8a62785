#include "model/embedding.h"

namespace shardfit {
namespace {

void drop(const ModelSpec& spec, const Batch::Pass& pass, const Tensor& x) {
  const ops::Dropout mask{spec.embedding_dropout, pass.dropout_keys, site_of(0, Site::kEmbedding)};
  if (mask.active()) ops::dropout(x, x, mask, ops::Into::kReplace);
}

// The factor is rounded to the compute type first, as it is wherever the model will be run.
void scale(const ModelContext& context, const Tensor& x) {
  const auto factor = static_cast<float>(context.spec.embedding_scale);
  if (factor == 1) return;
  const DType type = context.compute;
  x.mul_(type == DType::kFloat32    ? factor
         : type == DType::kBFloat16 ? static_cast<float>(at::BFloat16(factor))
                                    : static_cast<float>(at::Half(factor)));
}

Tensor position_table(const ModelSpec& spec, const Tensor& flat) {
  return matrix_at(flat, 0, spec.positions ? spec.positions->shape[0] : 0, spec.hidden);
}

}  // namespace

void look_up(const Batch::Lookup& lookup, const VocabularyTile& tile, const Tensor& weights, const Tensor& x) {
  ops::copy_rows(x, lookup.tokens, matrix_at(weights, 0, tile.ids, x.size(1)), lookup.ids);
}

void look_up_backward(const Batch::Lookup& lookup, const VocabularyTile& tile, const Tensor& gradient,
                      const Tensor& d_x) {
  ops::add_rows(matrix_at(gradient, 0, tile.ids, d_x.size(1)), lookup.ids.narrow(0, 0, lookup.with_gradient), d_x,
                lookup.tokens.narrow(0, 0, lookup.with_gradient));
}

void finish_embedding(const ModelContext& context, const Batch& batch, const UnitTensors& positions, const Tensor& x) {
  scale(context, x);
  for (const Batch::Pass& pass : batch.passes) {
    const Tensor part = pass.rows_of(x);
    for (const Range tile : chunks_of({0, positions.only().defined() ? pass.tokens : 0}, context.limits.tile())) {
      const Tensor looked_up = matrix_at(context.activations("normed"), 0, tile.size(), x.size(1));
      ops::copy_rows(looked_up, {}, position_table(context.spec, positions.only()), slice(pass.positions, tile));
      slice(part, tile).add_(looked_up);
    }
    drop(context.spec, pass, part);
  }
}

void finish_embedding_backward(const ModelContext& context, const Batch& batch, const UnitTensors& positions,
                               const Tensor& d_x) {
  for (const Batch::Pass& pass : batch.passes) {
    const Tensor part = pass.rows_of(d_x);
    drop(context.spec, pass, part);
    if (positions.gradient.defined()) {
      ops::add_rows(position_table(context.spec, positions.gradient), pass.positions, part, {});
    }
  }
  scale(context, d_x);
}

}  // namespace shardfit
