// The losses and metrics of embedding training, on pooled vectors in host memory.
//
// Deterministic, so every rank works out the same from the same vectors. No similarity matrix is held whole: beyond the
// arguments, memory stays within embedding_loss_temporaries() in base/embedding_scratch.h.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "config/job.h"
#include "device/tensor.h"

namespace shardfit {

struct EmbeddingExample {
  std::vector<int64_t> texts;  // Rows of `pooled`: the anchor, its positive or pair, then its negatives. May repeat.
  float score = 0;             // The label of the pair losses.
};

// The loss of one batch, whose examples are each other's negatives. pooled[N,H] is fp32 and not yet normalised.
// Adds `weight` times the loss's gradient to d_pooled[N,H], unless that is undefined. If a vector is not finite, the
// loss and all of d_pooled are NaN. Sizes in mrl_dims above H are left out; throws UserError if that leaves none.
double embedding_loss(const EmbeddingSettings& settings, std::span<const EmbeddingExample> batch, const Tensor& pooled,
                      const Tensor& d_pooled, double weight);

// Over a whole evaluation set, by their names in the log without "eval_": ms-swift's, recall@k and MRR. Documents are
// distinct if their rows are. A metric that the set does not define is left out; all are if a vector is not finite.
std::map<std::string, double> embedding_metrics(const EmbeddingSettings& settings,
                                                std::span<const EmbeddingExample> examples, const Tensor& pooled);

}  // namespace shardfit
