#include "sweep/sweeper.h"

#include <algorithm>
#include <iterator>

#include "device/pinned.h"
#include "model/embedding.h"

namespace shardfit {

Sweeper::Sweeper(const RankContext& rank, const ModelContext& model, const RankPlacement& placement, UnitRunner units,
                 ImageLoader& images)
    : streams_(rank.streams),
      model_(model),
      layout_(model.layout),
      units_(units),
      images_(images),
      tower_(layout_.tower ? std::make_unique<TowerSweeper>(rank, model, placement, units_, images) : nullptr),
      decoder_(model),
      inputs_(model, placement, rank.mover),
      host_indices_(rank.memory.buffer("indices", at::kInt, Tier::kHost)),
      device_indices_(rank.memory.buffer("indices", at::kInt)) {
  if (tower_) forward_units_ = tower_->forward_units();
  for (const VocabularyTile& tile : layout_.tiles) forward_units_.push_back(tile.embedding);
  forward_units_.push_back(layout_.positions.value_or(Unit{}));
  for (int64_t layer = 0; layer < model.spec.layers; ++layer) {
    for (const LayerStep& step : forward_steps(layout_, layer)) forward_units_.push_back(step.unit);
  }
  for (int64_t layer = model.spec.layers - 1; layer >= layout_.first_backward_layer; --layer) {
    for (const LayerStep& step : backward_steps(layout_, layer)) backward_units_.push_back(step.unit);
  }
  if (tower_) std::ranges::copy(tower_->backward_units(), std::back_inserter(backward_units_));
  streams_.synchronize(streams_.compute.run({}, [this] { decoder_.prepare(); }));
}

Event Sweeper::run_layer(const std::vector<LayerStep>& steps, const SharedBatch& batch, const Tensor& x,
                         const Tensor& y, const Event& after, bool last) {
  Event done;
  for (const LayerStep& step : steps) {
    const auto task = [this, step, batch, x, y](const UnitTensors& unit) {
      decoder_.run(step, *batch, unit, x, y, units_.observer().watch_layer(step));
    };
    done = step.action == LayerStep::Action::kBackward ? units_.backward_into_blank(step.unit, last, after, task)
                                                       : units_.forward(step.unit, after, task);
  }
  return done;
}

SharedBatch Sweeper::upload(const RowsInPlay& rows, const SweepRows& sweep) {
  Lease& staged = host_indices_.next();
  streams_.synchronize(staged.ready);  // This also keeps the queues from growing past two sweeps.
  auto batch = std::make_shared<Batch>(pack_batch(model_, rows, sweep, staged.tensor, device_indices_));
  const SweepLimits& limits = model_.limits;
  SHARDFIT_ASSERT(batch->tokens <= limits.tokens && batch->targets <= limits.targets);

  // On the compute stream, which puts it behind the last sweep's reads.
  staged.ready = streams_.compute.run({}, [this, batch, from = staged.tensor] {
    const Range used{0, batch->indices};
    copy_pinned(slice(device_indices_, used), slice(from, used));
    decoder_.compose_positions(batch->axes);
    units_.observer().start_sweep(*batch);
  });
  inputs_.start_sweep(batch->tokens);
  return batch;
}

Event Sweeper::embed(const SharedBatch& batch, const Lease& x) {
  for (std::size_t tile = 0; tile < layout_.tiles.size(); ++tile) {
    units_.forward(layout_.tiles[tile].embedding, x.ready, [this, batch, tile, x](const UnitTensors& unit) {
      look_up(batch->lookups[tile], layout_.tiles[tile], unit.only(), x.tensor);
    });
  }
  return units_.forward(layout_.positions.value_or(Unit{}), {}, [this, batch, x](const UnitTensors& unit) {
    finish_embedding(model_, *batch, unit, x.tensor);
    if (tower_) tower_->tower().place_features(*batch, x.tensor);
    units_.observer().see_tokens(Observer::Way::kForward, "the embedding's output", x.tensor);
  });
}

Swept Sweeper::forward(const RowsInPlay& rows, const SweepRows& sweep, const std::vector<Unit>& head,
                       bool for_backward) {
  streams_.compute.set_activity({Phase::kForward, "embedding"});
  units_.expect(forward_units_);
  units_.expect(head);
  if (for_backward) units_.expect(backward_units_);
  const SharedBatch batch = upload(rows, sweep);
  if (tower_) {
    tower_->forward(*batch, for_backward);
    streams_.compute.set_activity({Phase::kForward, "embedding"});
  }

  Lease x = inputs_.create(0);
  Event written = embed(batch, x);
  streams_.compute.set_activity({Phase::kForward, "layer"});
  for (int64_t layer = 0; layer < model_.spec.layers; ++layer) {
    if (for_backward && layer >= layout_.first_backward_layer) inputs_.save(layer, written);
    const Lease y = inputs_.create(layer + 1);
    written = run_layer(forward_steps(layout_, layer), batch, x.tensor, y.tensor, y.ready, /*last=*/false);
    inputs_.release(layer, written);
    if (tower_ && tower_->tower().adds_after(layer)) {
      written =
          streams_.compute.run({}, [this, layer, batch, y] { tower_->tower().add_features(layer, *batch, y.tensor); });
    }
    x = y;
  }
  return {batch, x.tensor};
}

void Sweeper::backward(const Swept& swept, bool last) {
  const auto& [batch, d_x] = swept;
  const auto give_tower = [&](std::size_t merger) {
    streams_.compute.run({}, [this, merger, swept] { tower_->tower().take_gradient(merger, *swept.batch, swept.x); });
  };
  streams_.compute.set_activity({Phase::kBackward, "layer backward"});
  for (int64_t layer = model_.spec.layers - 1; layer >= layout_.first_backward_layer; --layer) {
    if (layer > layout_.first_backward_layer) inputs_.prefetch(layer - 1);
    if (tower_ && tower_->tower().adds_after(layer)) give_tower(layer + 1);
    const Lease x = inputs_.get(layer);
    inputs_.release(layer, run_layer(backward_steps(layout_, layer), batch, x.tensor, d_x, x.ready, last));
  }
  streams_.compute.set_activity({Phase::kBackward, "embedding backward"});
  if (tower_) give_tower(0);
  embed_backward(batch, d_x, last);
  if (tower_) tower_->backward(last);
}

void Sweeper::embed_backward(const SharedBatch& batch, const Tensor& d_x, bool last) {
  const Unit positions = layout_.positions.value_or(Unit{});
  const bool tokens_trained = layout_.tiles[0].embedding.is_trained();
  if (!tokens_trained && !positions.is_trained()) return;
  units_.backward_without_weights(positions, last, [this, batch, d_x](const UnitTensors& unit) {
    finish_embedding_backward(model_, *batch, unit, d_x);
  });
  for (std::size_t tile = 0; tokens_trained && tile < layout_.tiles.size(); ++tile) {
    units_.backward_without_weights(layout_.tiles[tile].embedding, last,
                                    [this, batch, tile, d_x](const UnitTensors& unit) {
                                      look_up_backward(batch->lookups[tile], layout_.tiles[tile], unit.gradient, d_x);
                                    });
  }
}

}  // namespace shardfit
