#include "train/sweeper.h"

#include "model/embedding.h"

namespace shardfit {

Sweeper::Sweeper(const RankContext& rank, const ModelContext& model, const Decoder& decoder, Weights& weights,
                 Gradients& gradients, Tensor loss)
    : streams_(rank.streams),
      model_(model),
      decoder_(decoder),
      weights_(weights),
      gradients_(gradients),
      loss_(std::move(loss)),
      head_(model),
      inputs_(model, rank.mover),
      host_indices_(rank.memory.buffer("indices", at::kInt, Tier::kHost)),
      device_indices_(rank.memory.buffer("indices", at::kInt)) {
  const ModelLayout& layout = model.layout;
  for (const VocabularyTile& tile : layout.tiles) forward_groups_.push_back(tile.embedding_group);
  for (int group = layout.first_layer_group; group <= layout.final_norm_group; ++group)
    forward_groups_.push_back(group);
  for (const VocabularyTile& tile : layout.tiles) {
    forward_groups_.push_back(tile.head_group);
    backward_groups_.push_back(tile.head_group);
  }
  for (int group = layout.final_norm_group; group >= layout.first_layer_group; --group)
    backward_groups_.push_back(group);
}

void Sweeper::evaluate(const TokenRows& rows, const SweepRows& sweep) {
  weights_.expect(forward_groups_);
  forward(upload(rows, sweep), /*save_inputs=*/false);
}

void Sweeper::train(const TokenRows& rows, const SweepRows& sweep, double scale, bool last) {
  weights_.expect(forward_groups_);
  weights_.expect(backward_groups_);
  const SharedBatch batch = upload(rows, sweep);
  forward(batch, /*save_inputs=*/true);
  backward(batch, scale, last);
}

Sweeper::SharedBatch Sweeper::upload(const TokenRows& rows, const SweepRows& sweep) {
  Lease& staged = host_indices_.next();
  streams_.synchronize(staged.ready);  // This also keeps the queues from growing past two sweeps.
  auto batch =
      std::make_shared<Batch>(pack_batch(rows, sweep, model_.spec, model_.layout, staged.tensor, device_indices_));
  const SweepLimits& limits = model_.placement.limits;
  SHARDFIT_ASSERT(batch->tokens <= limits.tokens && batch->targets <= limits.targets);

  // On the compute stream, which puts it behind the last sweep's reads.
  const Range used{0, batch->indices};
  staged.ready = streams_.compute.run({}, [to = slice(device_indices_, used), from = slice(staged.tensor, used)] {
    to.copy_(from, /*non_blocking=*/true);
  });
  inputs_.start_sweep(batch->tokens);
  return batch;
}

Event Sweeper::with_weights(int group, const Event& after, std::function<void(const Tensor&)> task) {
  const Lease weights = weights_.acquire(group);
  Event done =
      streams_.compute.run(weights.ready + after, [task = std::move(task), flat = weights.tensor] { task(flat); });
  weights_.release(done);
  return done;
}

Event Sweeper::with_gradient(int group, bool last, const Event& after,
                             std::function<void(const Tensor&, const Tensor&)> task) {
  Event done = with_weights(
      group, after,
      [task = std::move(task), gradient = gradients_.open(group)](const Tensor& weights) { task(weights, gradient); });
  gradients_.close(group, done, last);
  return done;
}

void Sweeper::forward(const SharedBatch& batch, bool save_inputs) {
  const ModelLayout& layout = model_.layout;
  Lease x = inputs_.create(0);
  Event written;
  for (int64_t tile = 0; tile < std::ssize(layout.tiles); ++tile) {
    written = with_weights(layout.tiles[tile].embedding_group, x.ready, [this, batch, tile, x](const Tensor& weights) {
      embed(batch->lookups[tile], model_.layout.tiles[tile], weights, x.tensor);
    });
  }

  for (int layer = 0; layer < model_.spec.layers; ++layer) {
    if (save_inputs) inputs_.save(layer, written);
    const Lease y = inputs_.create(layer + 1);
    written =
        with_weights(layout.first_layer_group + layer, y.ready, [this, batch, layer, x, y](const Tensor& weights) {
          decoder_.forward(*batch, layer, weights, x.tensor, y.tensor);
        });
    inputs_.release(layer, written);
    x = y;
  }

  with_weights(layout.final_norm_group, {},
               [this, batch, x](const Tensor& weights) { head_.start(*batch, weights, x.tensor); });
  for (int64_t tile = 0; tile < std::ssize(layout.tiles); ++tile) {
    with_weights(layout.tiles[tile].head_group, {},
                 [this, batch, tile](const Tensor& weights) { head_.forward(*batch, tile, weights); });
  }
  streams_.compute.run({}, [this, batch] { head_.add_loss(*batch, loss_); });
}

void Sweeper::backward(const SharedBatch& batch, double scale, bool last) {
  const ModelLayout& layout = model_.layout;
  const int layers = static_cast<int>(model_.spec.layers);
  for (int64_t tile = 0; tile < std::ssize(layout.tiles); ++tile) {
    const VocabularyTile& ids = layout.tiles[tile];
    const bool tied = ids.head_group == ids.embedding_group;  // Then the look-up's gradient is still to come.
    with_gradient(ids.head_group, last && !tied, {},
                  [this, batch, tile, scale](const Tensor& weights, const Tensor& gradient) {
                    head_.backward(*batch, tile, weights, gradient, scale);
                  });
  }

  const Tensor d_x = inputs_.get(layers).tensor;  // The last layer's output has served.
  with_gradient(layout.final_norm_group, last, {}, [this, batch, d_x](const Tensor& weights, const Tensor& gradient) {
    head_.finish(*batch, weights, gradient, d_x);
  });

  for (int layer = layers - 1; layer >= 0; --layer) {
    inputs_.prefetch(layer - 1);
    const Lease x = inputs_.get(layer);
    const Event done = with_gradient(layout.first_layer_group + layer, last, x.ready,
                                     [this, batch, layer, x, d_x](const Tensor& weights, const Tensor& gradient) {
                                       decoder_.backward(*batch, layer, weights, gradient, x.tensor, d_x);
                                     });
    inputs_.release(layer, done);
  }

  for (int64_t tile = 0; tile < std::ssize(layout.tiles); ++tile) {
    const int group = layout.tiles[tile].embedding_group;
    const Event added = streams_.compute.run({}, [this, batch, tile, gradient = gradients_.open(group), d_x] {
      embed_backward(batch->lookups[tile], model_.layout.tiles[tile], gradient, d_x);
    });
    gradients_.close(group, added, last);
  }
}

}  // namespace shardfit
