// What the embedding losses and metrics are made of: blocks of normalised vectors, and tiles of their similarities.
//
// All arithmetic is fp64, so that a low temperature magnifies no rounding, and ranks agree whatever their thread
// counts.
#pragma once

#include <span>
#include <vector>

#include "objectives/embedding_loss.h"

namespace shardfit {

inline constexpr double kLeastNorm = 1e-12;  // As in torch.nn.functional.normalize.

// Rows of `pooled`, cut to their first `width` values and normalised. Holds up to kSimilarityBlock of them, or `texts`
// if that is less.
class UnitBlock {
 public:
  // Without a d_pooled there is no gradient.
  UnitBlock(const Tensor& pooled, const Tensor& d_pooled, int64_t texts, int64_t width);

  void load(std::span<const int64_t> rows);  // `rows` must last until the next load. Zeroes the gradient.
  void flush_gradient() const;               // Takes it back through the normalisation, and adds it to d_pooled.

  int64_t count() const { return std::ssize(rows_); }
  Tensor vectors() const { return vectors_.narrow(0, 0, count()); }  // [count,width]
  Tensor gradient() const { return gradient_.narrow(0, 0, count()); }
  std::span<const double> vector(int64_t index) const { return row_of(vectors_, index); }
  void add_gradient(int64_t index, double factor, std::span<const double> direction);

 private:
  std::span<double> row_of(const Tensor& matrix, int64_t index) const;

  Tensor pooled_;
  Tensor d_pooled_;
  int64_t width_;
  Tensor vectors_;
  Tensor gradient_;
  std::vector<double> inverse_norms_;
  std::span<const int64_t> rows_;
};

// Two blocks, and the similarity of each query to each candidate.
class SimilarityTile {
 public:
  SimilarityTile(const Tensor& pooled, const Tensor& d_pooled, int64_t texts, int64_t width);

  void multiply();                       // Of the blocks as they are loaded.
  std::span<double> row(int64_t query);  // One value for each candidate.
  void backward();                       // Once the rows hold their own gradients: adds to those of both blocks.

  // Of query `index` and candidate `index` alone.
  double paired(int64_t index) const;
  void paired_backward(int64_t index, double d_similarity);

  UnitBlock queries;
  UnitBlock candidates;

 private:
  Tensor matrix() const;

  Tensor scores_;
};

// The block of `items` that starts at `first`.
std::span<const int64_t> block_at(std::span<const int64_t> items, int64_t first);

int64_t count_texts(std::span<const EmbeddingExample> examples);
std::vector<int64_t> texts_at(std::span<const EmbeddingExample> examples, int position);  // 0: anchors. 1: positives.
std::vector<int64_t> documents_of(std::span<const EmbeddingExample> examples);            // All but the anchors.
bool all_finite(std::span<const EmbeddingExample> examples, const Tensor& pooled);

// For comparisons. Two routes to the similarity of the same vectors differ in fp64's last bits, but not in fp32.
inline float comparable(double similarity) { return static_cast<float>(similarity); }

}  // namespace shardfit
