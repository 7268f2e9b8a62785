// A loss on the vectors of whole texts. Texts, not examples, are dealt to ranks; each rank then holds all the vectors
// on its host, works out the same loss, and takes the gradient of its own texts back through the model.
//
// A loss needs all the vectors of its batch before any backward. If those take several sweeps, the last keeps its
// activations and the others run again, with the same dropout: gradient caching.
#pragma once

#include <span>

#include "model/embedding_loss.h"
#include "train/objective.h"

namespace shardfit {

class EmbeddingObjective : public Objective {
 public:
  explicit EmbeddingObjective(const Parts& parts);

  Measured compute_gradient(const RowList& examples, int64_t step, double loss_scale) override;
  Measured evaluate() override;

  // The vector of every training row, written by rank 0.
  void write_vectors(const Path& file);

 private:
  // Whole batches whose texts are embedded together.
  struct Round {
    RowsInPlay rows;
    Dealt dealt;
    std::vector<EmbeddingExample> examples;  // Their texts are places in rows.list.
  };

  // Where vectors lie on the host: sweep by sweep, and within a sweep rank by rank.
  struct Embedded {
    RowList vector_of;          // For each place in the list.
    std::vector<Range> own;     // For each sweep, this rank's.
    Sweeper::SharedBatch last;  // The last sweep.
  };

  int64_t batch_size() const;
  Round round_of(std::span<const int64_t> examples, int64_t step, int64_t first_counter) const;
  std::vector<Round> rounds_of(const RowList& examples, int64_t step) const;
  Embedded embed(const RowsInPlay& rows, const Dealt& dealt, int64_t first_vector, bool for_backward);
  double train_round(Round& round, double weight, double loss_scale, bool last);
  void on_host(const std::function<void()>& task);

  const EmbeddingSettings& settings_;
  Tensor gathered_;   // [ranks x most targets x hidden], on the device.
  Tensor vectors_;    // Flat, on the host,
  Tensor gradients_;  // and so are their gradients.
  Event gathered_free_;
};

}  // namespace shardfit
