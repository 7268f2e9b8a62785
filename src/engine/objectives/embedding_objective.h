// A loss on the vectors of whole texts. Texts, not examples, are dealt to ranks; each rank then holds all the vectors
// on its host, works out the same loss, and takes the gradient of its own texts back through the model.
#pragma once

#include <span>

#include "objectives/embedding_loss.h"
#include "objectives/host_outputs.h"
#include "objectives/objective.h"

namespace shardfit {

class EmbeddingObjective : public Objective {
 public:
  explicit EmbeddingObjective(const Parts& parts);

  DealtStep deal_step(const RowList& examples, int64_t step, double loss_scale) override;
  void take_outputs(const Deal& deal, int64_t sweep, const SharedBatch& batch) override;
  double compute_loss(const Deal& deal, Range sweeps) override;
  void backward(const Deal& deal, int64_t sweep, const Swept& swept, bool last) override;
  Evaluated evaluate() override;
  double least_rise() const override;

  // The vector of every training row, written by rank 0.
  void write_vectors(const Path& file);

 private:
  Deal deal_texts(std::span<const int64_t> examples, int64_t step, int64_t first_counter) const;
  std::vector<Deal> deals_of(const RowList& examples, int64_t step) const;
  void embed(const Deal& deal, int64_t first_vector);

  const EmbeddingSettings& settings_;
  const int64_t batch_size_;  // The examples that are each other's negatives.
  HostOutputs vectors_;
  double batch_weight_ = 0;  // In the step's loss.
  double loss_scale_ = 1;
};

}  // namespace shardfit
