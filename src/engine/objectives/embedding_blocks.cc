#include "objectives/embedding_blocks.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/embedding_scratch.h"
#include "base/error.h"

namespace shardfit {
namespace {

int64_t capacity_for(int64_t texts) { return std::min(texts, kSimilarityBlock); }

std::span<float> pooled_row(const Tensor& matrix, int64_t row) {
  SHARDFIT_ASSERT(matrix.is_cpu() && matrix.stride(1) == 1 && row >= 0 && row < matrix.size(0));
  return {matrix.data_ptr<float>() + row * matrix.stride(0), static_cast<std::size_t>(matrix.size(1))};
}

double dot(std::span<const double> a, std::span<const double> b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0);
}

}  // namespace

UnitBlock::UnitBlock(const Tensor& pooled, const Tensor& d_pooled, int64_t texts, int64_t width)
    : pooled_(pooled),
      d_pooled_(d_pooled),
      width_(width),
      vectors_(at::empty({capacity_for(texts), width}, at::kDouble)),
      inverse_norms_(capacity_for(texts)) {
  SHARDFIT_ASSERT(width > 0 && width <= pooled.size(1));
  if (d_pooled.defined()) {
    SHARDFIT_ASSERT(d_pooled.sizes() == pooled.sizes());
    gradient_ = at::empty(vectors_.sizes(), at::kDouble);
  }
}

std::span<double> UnitBlock::row_of(const Tensor& matrix, int64_t index) const {
  return {matrix.data_ptr<double>() + index * width_, static_cast<std::size_t>(width_)};
}

void UnitBlock::load(std::span<const int64_t> rows) {
  SHARDFIT_ASSERT(rows.size() <= inverse_norms_.size());
  rows_ = rows;
  for (int64_t index = 0; index < count(); ++index) {
    const auto unit = row_of(vectors_, index);
    std::ranges::copy(pooled_row(pooled_, rows[index]).first(width_), unit.begin());
    const double inverse_norm = 1 / std::max(std::sqrt(dot(unit, unit)), kLeastNorm);
    for (double& value : unit) value *= inverse_norm;
    inverse_norms_[index] = inverse_norm;
    if (gradient_.defined()) std::ranges::fill(row_of(gradient_, index), 0);
  }
}

void UnitBlock::add_gradient(int64_t index, double factor, std::span<const double> direction) {
  const auto d_unit = row_of(gradient_, index);
  for (int64_t k = 0; k < width_; ++k) d_unit[k] += factor * direction[k];
}

void UnitBlock::flush_gradient() const {
  for (int64_t index = 0; index < count(); ++index) {
    const auto unit = vector(index);
    const auto d_unit = row_of(gradient_, index);
    const auto d_row = pooled_row(d_pooled_, rows_[index]);
    const double along = dot(unit, d_unit);  // A change of length is no change.
    for (int64_t k = 0; k < width_; ++k) {
      d_row[k] += static_cast<float>((d_unit[k] - along * unit[k]) * inverse_norms_[index]);
    }
  }
}

SimilarityTile::SimilarityTile(const Tensor& pooled, const Tensor& d_pooled, int64_t texts, int64_t width)
    : queries(pooled, d_pooled, texts, width),
      candidates(pooled, d_pooled, texts, width),
      scores_(at::empty({capacity_for(texts) * capacity_for(texts)}, at::kDouble)) {}

Tensor SimilarityTile::matrix() const {
  return scores_.narrow(0, 0, queries.count() * candidates.count()).view({queries.count(), candidates.count()});
}

void SimilarityTile::multiply() {
  Tensor scores = matrix();
  at::mm_out(scores, queries.vectors(), candidates.vectors().t());
}

std::span<double> SimilarityTile::row(int64_t query) {
  return {scores_.data_ptr<double>() + query * candidates.count(), static_cast<std::size_t>(candidates.count())};
}

void SimilarityTile::backward() {
  const Tensor d_scores = matrix();
  queries.gradient().addmm_(d_scores, candidates.vectors());
  candidates.gradient().addmm_(d_scores.t(), queries.vectors());
}

double SimilarityTile::paired(int64_t index) const { return dot(queries.vector(index), candidates.vector(index)); }

void SimilarityTile::paired_backward(int64_t index, double d_similarity) {
  queries.add_gradient(index, d_similarity, candidates.vector(index));
  candidates.add_gradient(index, d_similarity, queries.vector(index));
}

std::span<const int64_t> block_at(std::span<const int64_t> items, int64_t first) {
  return items.subspan(first, std::min(kSimilarityBlock, std::ssize(items) - first));
}

int64_t count_texts(std::span<const EmbeddingExample> examples) {
  int64_t texts = 0;
  for (const EmbeddingExample& example : examples) {
    SHARDFIT_ASSERT(example.texts.size() >= 2);
    texts += std::ssize(example.texts);
  }
  return texts;
}

std::vector<int64_t> texts_at(std::span<const EmbeddingExample> examples, int position) {
  std::vector<int64_t> texts;
  texts.reserve(examples.size());
  for (const EmbeddingExample& example : examples) texts.push_back(example.texts[position]);
  return texts;
}

std::vector<int64_t> documents_of(std::span<const EmbeddingExample> examples) {
  std::vector<int64_t> documents;
  documents.reserve(count_texts(examples) - examples.size());
  for (const EmbeddingExample& example : examples) {
    documents.insert(documents.end(), example.texts.begin() + 1, example.texts.end());
  }
  return documents;
}

bool all_finite(std::span<const EmbeddingExample> examples, const Tensor& pooled) {
  const auto finite_row = [&](int64_t row) {
    return std::ranges::all_of(pooled_row(pooled, row), [](float value) { return std::isfinite(value); });
  };
  return std::ranges::all_of(
      examples, [&](const EmbeddingExample& example) { return std::ranges::all_of(example.texts, finite_row); });
}

}  // namespace shardfit
