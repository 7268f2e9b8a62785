#include "model/patches.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/random.h"
#include "model/index_writer.h"

namespace shardfit {
namespace {

constexpr int kPositionTaps = 4;

// An image's tokens in the tower's order.
struct TokenOrder {
  Indices places;       // Row by row.
  Indices window_ends;  // In patches. Without windows the image is one.
};

TokenOrder order_of(const TowerSpec& tower, ImageGrid grid) {
  const int64_t rows = grid.rows / tower.format.merge;
  const int64_t columns = grid.columns / tower.format.merge;
  const int64_t side = tower.window > 0 ? tower.window : std::max(rows, columns);
  TokenOrder order;
  order.places.reserve(rows * columns);
  for (const Range band : chunks_of({0, rows}, side)) {
    for (const Range across : chunks_of({0, columns}, side)) {
      for (int64_t row = band.begin; row < band.end; ++row) {
        for (int64_t column = across.begin; column < across.end; ++column)
          order.places.push_back(row * columns + column);
      }
      order.window_ends.push_back(std::ssize(order.places) * tower.patches_per_token());
    }
  }
  return order;
}

// Calls body(row, column), in patches.
template <class Body>
void for_each_patch(const TowerSpec& tower, ImageGrid grid, const TokenOrder& order, const Body& body) {
  const int32_t merge = tower.format.merge;
  const int32_t columns = grid.columns / merge;
  for (const int32_t place : order.places) {
    for (int32_t i = 0; i < merge * merge; ++i) {
      body(place / columns * merge + i / merge, place % columns * merge + i % merge);
    }
  }
}

struct Tap {
  int32_t index = 0;
  float weight = 0;
};

// Bilinear with aligned corners, in transformers' fp32 arithmetic.
std::array<Tap, 2> taps_along(int32_t index, int32_t size, int32_t side) {
  const float source = static_cast<float>(index * (side - 1)) / static_cast<float>(std::max(size - 1, 1));
  const auto low = static_cast<int32_t>(source);
  const float past = source - static_cast<float>(low);
  return {{{low, 1 - past}, {std::min(low + 1, side - 1), past}}};
}

class PatchPacker {
 public:
  PatchPacker(const TowerSpec& tower, const SweepLimits& limits, int64_t rotary_rows, IndexWriter& writer)
      : tower_(tower), limits_(limits), rotary_rows_(rotary_rows), writer_(writer) {}

  void add(const Batch::Image& image) {
    const TokenOrder order = order_of(tower_, image.grid);
    SHARDFIT_ASSERT(image.grid.patches() <= limits_.largest_image);
    if (images_.back() + image.grid.patches() > limits_.pass_tokens ||
        std::ssize(windows_) - 1 + std::ssize(order.window_ends) > limits_.rows) {
      end_pass();
    }
    for (const int32_t end : order.window_ends) windows_.push_back(images_.back() + end);
    images_.push_back(windows_.back());

    for (const int32_t place : order.places) token_places_.push_back(batch_.tokens + place);
    batch_.tokens += std::ssize(order.places);
    for_each_patch(tower_, image.grid, order, [&](int32_t row, int32_t column) { add_patch(image.grid, row, column); });
    if (!image.dropout_key) return;
    const std::uint64_t key = *image.dropout_key;
    for (int64_t i = 0; i < image.grid.patches(); ++i) keys_.push_back(static_cast<int32_t>(random_bits(key, i)));
    for (const int32_t place : order.places) token_keys_.push_back(static_cast<int32_t>(random_bits(key, place)));
  }

  PatchBatch finish() && {
    end_pass();
    SHARDFIT_ASSERT(batch_.stack.tokens <= limits_.tokens);
    if (!tower_.stack.rotary_axes.empty()) batch_.axes = {writer_.put(rows_), writer_.put(columns_)};
    if (!tower_.position_table.empty()) {
      const auto put_all = [this](const std::array<Indices, kPositionTaps>& lists) {
        Indices all;
        for (const Indices& list : lists) all.insert(all.end(), list.begin(), list.end());
        return writer_.put(all).view({kPositionTaps, batch_.stack.tokens});
      };
      batch_.taps = put_all(taps_);
      batch_.tap_weights = put_all(tap_weights_);
      if (batch_.tokens > 0) batch_.tap_weights = batch_.tap_weights.view(at::kFloat);
    }
    batch_.token_places = writer_.put(token_places_);
    batch_.token_keys = writer_.put_any(token_keys_);
    batch_.indices = writer_.used();
    return std::move(batch_);
  }

 private:
  void add_patch(ImageGrid grid, int32_t row, int32_t column) {
    rows_.push_back(row);
    columns_.push_back(column);
    const auto side = static_cast<int32_t>(tower_.position_side);
    if (side == 0) return;
    std::size_t tap = 0;
    for (const Tap down : taps_along(row, grid.rows, side)) {
      for (const Tap across : taps_along(column, grid.columns, side)) {
        taps_[tap].push_back(down.index * side + across.index);
        tap_weights_[tap++].push_back(std::bit_cast<int32_t>(down.weight * across.weight));
      }
    }
  }

  // Each patch has a row of its own in the rotary table.
  void end_pass() {
    Indices positions(images_.back());
    if (positions.empty()) return;
    std::iota(positions.begin(), positions.end(), static_cast<int32_t>(rotary_rows_ + batch_.stack.tokens));
    batch_.stack.passes.push_back({.first_token = batch_.stack.tokens,
                                   .tokens = std::ssize(positions),
                                   .positions = writer_.put(positions),
                                   .dropout_keys = writer_.put_any(keys_),
                                   .rows = {images_, writer_.put(images_)},
                                   .squares = {windows_, writer_.put(windows_)}});
    batch_.stack.tokens += std::ssize(positions);
    images_ = windows_ = {0};
    keys_.clear();
  }

  const TowerSpec& tower_;
  const SweepLimits& limits_;
  int64_t rotary_rows_;
  IndexWriter& writer_;
  PatchBatch batch_;

  Indices images_{0};  // Of the open pass: the bounds of its images and of its windows, and its dropout keys.
  Indices windows_{0};
  Indices keys_;

  Indices rows_;  // Of all passes.
  Indices columns_;
  std::array<Indices, kPositionTaps> taps_;
  std::array<Indices, kPositionTaps> tap_weights_;
  Indices token_places_;
  Indices token_keys_;
};

}  // namespace

PatchBatch pack_patches(const TowerSpec& tower, const SweepLimits& limits, int64_t rotary_rows,
                        std::span<const Batch::Image> images, const Tensor& host, const Tensor& device) {
  IndexWriter writer(host, device);
  PatchPacker packer(tower, limits, rotary_rows, writer);
  for (const Batch::Image& image : images) packer.add(image);
  return std::move(packer).finish();
}

void cut_into_patches(const TowerSpec& tower, ImageGrid grid, const std::uint8_t* rgb, std::uint8_t* patches) {
  const int64_t side = tower.format.patch;
  const int64_t run = 3 * side;
  const int64_t stride = run * grid.columns;
  for_each_patch(tower, grid, order_of(tower, grid), [&](int32_t row, int32_t column) {
    const std::uint8_t* from = rgb + row * side * stride + column * run;
    for (int64_t line = 0; line < side; ++line, patches += run) std::memcpy(patches, from + line * stride, run);
  });
}

}  // namespace shardfit
