#include "train/sweeper.h"

#include "device/pinned.h"
#include "model/embedding.h"
#include "train/probe.h"

namespace shardfit {

Sweeper::Sweeper(const RankContext& rank, const ModelContext& model, UnitRunner units, Tensor loss)
    : streams_(rank.streams),
      model_(model),
      layout_(model.layout),
      units_(units),
      loss_(std::move(loss)),
      decoder_(model),
      head_(model),
      inputs_(model, rank.mover),
      host_indices_(rank.memory.buffer("indices", at::kInt, Tier::kHost)),
      device_indices_(rank.memory.buffer("indices", at::kInt)) {
  for (const VocabularyTile& tile : layout_.tiles) forward_units_.push_back(tile.embedding);
  forward_units_.push_back(layout_.positions.value_or(Unit{}));
  for (const LayerLayout& layer : layout_.layers) forward_units_.push_back(layer.unit);
  forward_units_.push_back(layout_.final_norm);
  for (int64_t tile = 0; tile < layout_.output_tiles; ++tile) {
    forward_units_.push_back(layout_.tiles[tile].head);
    backward_units_.push_back(layout_.tiles[tile].head);
  }
  backward_units_.push_back(layout_.final_norm);
  for (int64_t layer = model.spec.layers - 1; layer >= layout_.first_backward_layer; --layer) {
    backward_units_.push_back(layout_.layers[layer].unit);
  }
  streams_.synchronize(streams_.compute.run({}, [this] { decoder_.prepare(); }));
}

void Sweeper::attach(Probe* probe) {
  probe_ = probe;
  units_.attach(probe);
}

// In a backward, y is the gradient. Passes share the layer's inner buffers, so a probe is shown one pass at a time.
void Sweeper::run_layer(bool backward, const Batch& batch, int64_t layer, UnitTensors unit, const Tensor& x,
                        const Tensor& y) const {
  const auto run = [&](const Batch& passes) {
    backward ? decoder_.backward(passes, layer, unit, x, y) : decoder_.forward(passes, layer, unit, x, y);
  };
  if (probe_ == nullptr) return run(batch);
  const Probe::Way way = backward ? Probe::Way::kBackward : Probe::Way::kForward;
  unit = unit.ready_to_add();
  Batch single = batch;
  probe_->enter_layer(layer);
  for (const Batch::Pass& pass : batch.passes) {
    single.passes = {pass};
    run(single);
    Probe::NamedTensors tensors = decoder_.inner_tensors(pass, layer, unit, backward);
    tensors.emplace_back(backward ? "the input" : "the output", pass.rows_of(y));
    probe_->check_pass(way, tensors, pass.first_token);
  }
}

Sweeper::SharedBatch Sweeper::upload(const RowsInPlay& rows, const SweepRows& sweep) {
  Lease& staged = host_indices_.next();
  streams_.synchronize(staged.ready);  // This also keeps the queues from growing past two sweeps.
  auto batch = std::make_shared<Batch>(pack_batch(model_, rows, sweep, staged.tensor, device_indices_));
  const SweepLimits& limits = model_.placement.limits;
  SHARDFIT_ASSERT(batch->tokens <= limits.tokens && batch->targets <= limits.targets);

  // On the compute stream, which puts it behind the last sweep's reads.
  const Range used{0, batch->indices};
  staged.ready = streams_.compute.run(
      {}, [to = slice(device_indices_, used), from = slice(staged.tensor, used)] { copy_pinned(to, from); });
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
    if (probe_ != nullptr) probe_->check_tokens(Probe::Way::kForward, "the embedding's output", x.tensor);
  });
}

Sweeper::SharedBatch Sweeper::forward(const RowsInPlay& rows, const SweepRows& sweep, bool for_backward) {
  streams_.compute.set_activity({Phase::kForward, "embedding"});
  units_.expect(forward_units_);
  if (for_backward) units_.expect(backward_units_);
  SharedBatch batch = upload(rows, sweep);
  if (probe_ != nullptr) {
    streams_.compute.run({}, [this, spans = Probe::spans_of(rows, sweep)] { probe_->start_sweep(spans); });
  }

  Lease x = inputs_.create(0);
  Event written = embed(batch, x);
  streams_.compute.set_activity({Phase::kForward, "layer"});
  for (int64_t layer = 0; layer < model_.spec.layers; ++layer) {
    if (for_backward && layer >= layout_.first_backward_layer) inputs_.save(layer, written);
    const Lease y = inputs_.create(layer + 1);
    written = units_.forward(layout_.layers[layer].unit, y.ready, [this, batch, layer, x, y](const UnitTensors& unit) {
      run_layer(/*backward=*/false, *batch, layer, unit, x.tensor, y.tensor);
    });
    inputs_.release(layer, written);
    x = y;
  }

  streams_.compute.set_activity({Phase::kForward, "head"});
  units_.forward(layout_.final_norm, {}, [this, batch, x](const UnitTensors& unit) {
    head_.start(*batch, unit, x.tensor);
    if (probe_ != nullptr)
      probe_->check_targets(Probe::Way::kForward, "the final norm's output", {head_.normed(*batch)});
  });
  for (int64_t tile = 0; tile < layout_.output_tiles; ++tile) {
    units_.forward(layout_.tiles[tile].head, {},
                   [this, batch, tile](const UnitTensors& unit) { head_.forward(*batch, tile, unit.only()); });
  }
  if (layout_.output_tiles > 0) {
    streams_.compute.run({}, [this, batch] {
      head_.add_loss(*batch, loss_);
      if (probe_ == nullptr) return;
      probe_->check_targets(Probe::Way::kForward, "the logits", {head_.log_sums(*batch), head_.picked(*batch)});
    });
  }
  return batch;
}

void Sweeper::backward(const SharedBatch& batch, double scale, bool last, const Event& after) {
  streams_.compute.set_activity({Phase::kBackward, "head backward"});
  for (int64_t tile = 0; tile < layout_.output_tiles; ++tile) {
    const VocabularyTile& ids = layout_.tiles[tile];
    const bool tied = ids.head == ids.embedding;  // Then the look-up's gradient is still to come.
    units_.backward_into_blank(ids.head, last && !tied, {}, [this, batch, tile, scale](const UnitTensors& unit) {
      head_.backward(*batch, tile, unit, scale);
      if (probe_ != nullptr)
        probe_->check_targets(Probe::Way::kBackward, "the logits", {head_.normed_gradient(*batch)});
    });
  }

  const Tensor d_x = inputs_.get(model_.spec.layers).tensor;  // The last layer's output has served.
  units_.backward(layout_.final_norm, last, after, [this, batch, d_x](const UnitTensors& unit) {
    head_.finish(*batch, unit, d_x);
    if (probe_ != nullptr) probe_->check_tokens(Probe::Way::kBackward, "the final norm's input", d_x);
  });

  streams_.compute.set_activity({Phase::kBackward, "layer backward"});
  for (int64_t layer = model_.spec.layers - 1; layer >= layout_.first_backward_layer; --layer) {
    if (layer > layout_.first_backward_layer) inputs_.prefetch(layer - 1);
    const Lease x = inputs_.get(layer);
    inputs_.release(layer, units_.backward_into_blank(layout_.layers[layer].unit, last, x.ready,
                                                      [this, batch, layer, x, d_x](const UnitTensors& unit) {
                                                        run_layer(/*backward=*/true, *batch, layer, unit, x.tensor,
                                                                  d_x);
                                                      }));
  }
  streams_.compute.set_activity({Phase::kBackward, "embedding backward"});
  embed_backward(batch, d_x, last);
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
