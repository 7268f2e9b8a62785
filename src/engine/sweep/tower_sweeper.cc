#include "sweep/tower_sweeper.h"

#include "device/pinned.h"

namespace shardfit {

TowerSweeper::TowerSweeper(const RankContext& rank, const ModelContext& model, const RankPlacement& placement,
                           UnitRunner& units, ImageLoader& loader)
    : streams_(rank.streams),
      units_(units),
      loader_(loader),
      tower_(model, tower_placement(model.layout, placement).kept_layers),
      inputs_(tower_.context(), tower_placement(model.layout, placement), rank.mover),
      host_indices_(rank.memory.buffer("patch_indices", at::kInt, Tier::kHost)),
      host_pixels_(rank.memory.buffer("pixels", at::kByte, Tier::kHost)),
      device_indices_(rank.memory.buffer("patch_indices", at::kInt)),
      row_pixels_(rank.memory.buffer("row_pixels", at::kByte, Tier::kHost)) {
  const TowerLayout& layout = tower_.layout();
  const int64_t layers = tower_.spec().stack.layers;
  forward_units_.push_back(layout.stem.units[0]);
  for (int64_t layer = 0; layer < layers; ++layer) {
    forward_units_.push_back(layout.stack.layers[layer].units[0]);
    for (const std::size_t merger : tower_.spec().mergers_after(layer))
      forward_units_.push_back(layout.mergers[merger].units[0]);
  }
  for (int64_t layer = layers - 1; layer >= 0; --layer) {
    for (const std::size_t merger : tower_.spec().mergers_after(layer)) {
      if (layout.has_backward(tower_.spec(), merger)) backward_units_.push_back(layout.mergers[merger].units[0]);
    }
    if (layout.passes_gradient_to(layer)) backward_units_.push_back(layout.stack.layers[layer].units[0]);
  }
  streams_.synchronize(streams_.compute.run({}, [this] { tower_.blocks().prepare(); }));
}

void TowerSweeper::cut_pixels(const Batch& batch, std::uint8_t* patches) {
  const int64_t patch_bytes = tower_.spec().format.patch_bytes();
  for (const int64_t row : batch.rows) {
    const int64_t bytes = batch.from->sizes()[row].patches * patch_bytes;
    if (bytes == 0) continue;
    SHARDFIT_ASSERT(bytes <= row_pixels_.numel());
    std::uint8_t* rgb = row_pixels_.data_ptr<std::uint8_t>();
    loader_.take(*batch.from, row, {rgb, static_cast<std::size_t>(bytes)});
    for (const PlacedImage& image : batch.from->images(row)) {
      cut_into_patches(tower_.spec(), image.grid, rgb, patches);
      rgb += image.grid.patches() * patch_bytes;
      patches += image.grid.patches() * patch_bytes;
    }
  }
}

void TowerSweeper::upload(const Batch& batch) {
  Lease& indices = host_indices_.next();
  Lease& pixels = host_pixels_.next();
  streams_.synchronize(indices.ready);
  patches_ = std::make_shared<PatchBatch>(tower_.pack(batch.images, indices.tensor, device_indices_));
  cut_pixels(batch, pixels.tensor.data_ptr<std::uint8_t>());

  // On the compute stream, which puts it behind the last sweep's reads.
  indices.ready = streams_.compute.run({}, [this, patches = patches_, lists = indices.tensor, bytes = pixels.tensor] {
    copy_pinned(slice(device_indices_, {0, patches->indices}), slice(lists, {0, patches->indices}));
    const Tensor on_device = tower_.pixels(patches->stack.tokens);
    copy_pinned(on_device, slice(bytes, {0, on_device.numel()}));
    tower_.start(*patches);
  });
  inputs_.start_sweep(patches_->stack.tokens);
}

void TowerSweeper::forward(const Batch& batch, bool for_backward) {
  streams_.compute.set_activity({Phase::kForward, "vision tower"});
  upload(batch);
  const TowerLayout& layout = tower_.layout();
  Lease x = inputs_.create(0);
  Event written = units_.forward(layout.stem.units[0], x.ready, [this, patches = patches_, x](const UnitTensors& unit) {
    tower_.embed(*patches, unit, x.tensor);
  });
  for (int64_t layer = 0; layer < tower_.spec().stack.layers; ++layer) {
    if (for_backward && layout.passes_gradient_to(layer)) inputs_.save(layer, written);
    const Lease y = inputs_.create(layer + 1);
    const LayerStep step = forward_steps(layout.stack, layer).front();
    written = units_.forward(step.unit, y.ready, [this, patches = patches_, step, x, y](const UnitTensors& unit) {
      tower_.blocks().run(step, patches->stack, unit, x.tensor, y.tensor);
    });
    inputs_.release(layer, written);
    for (const std::size_t merger : tower_.spec().mergers_after(layer)) {
      units_.forward(layout.mergers[merger].units[0], {},
                     [this, patches = patches_, merger, y, for_backward](const UnitTensors& unit) {
                       tower_.merge(merger, *patches, unit, y.tensor, for_backward);
                     });
    }
    x = y;
  }
}

void TowerSweeper::backward(bool last) {
  if (backward_units_.empty()) return;
  streams_.compute.set_activity({Phase::kBackward, "vision tower backward"});
  const TowerLayout& layout = tower_.layout();
  const int64_t layers = tower_.spec().stack.layers;
  const Tensor d_x = inputs_.get(layers).tensor;
  streams_.compute.run({}, [d_x] { d_x.zero_(); });
  for (int64_t layer = layers - 1; layer >= 0; --layer) {
    const bool reached = layout.passes_gradient_to(layer);
    for (const std::size_t merger : tower_.spec().mergers_after(layer)) {
      if (!layout.has_backward(tower_.spec(), merger)) continue;
      units_.backward(layout.mergers[merger].units[0], last, {},
                      [this, patches = patches_, merger, into = reached ? d_x : Tensor()](const UnitTensors& unit) {
                        tower_.merge_backward(merger, *patches, unit, into);
                      });
    }
    if (!reached) continue;
    if (layout.passes_gradient_to(layer - 1)) inputs_.prefetch(layer - 1);
    const Lease x = inputs_.get(layer);
    const LayerStep step = backward_steps(layout.stack, layer).front();
    const auto task = [this, patches = patches_, step, x, d_x](const UnitTensors& unit) {
      tower_.blocks().run(step, patches->stack, unit, x.tensor, d_x);
    };
    inputs_.release(layer, units_.backward_into_blank(step.unit, last, x.ready, task));
  }
  if (!layout.stem.is_trained()) return;
  units_.backward_without_weights(layout.stem.units[0], last, [this, patches = patches_, d_x](const UnitTensors& unit) {
    tower_.embed_backward(*patches, unit, d_x);
  });
}

}  // namespace shardfit
