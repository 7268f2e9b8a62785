#include "model/rotary.h"

#include <ATen/ops/empty.h>

#include <cmath>

#include "plan/tower.h"

namespace shardfit {

RotaryTables::RotaryTables(const ModelContext& context)
    : spec_(context.spec),
      longest_row_(context.longest_row),
      tables_(matrix_at(context.memory.buffer(spec_.is_tower ? "tower_rotary_table" : "rotary_table", at::kFloat), 0,
                        longest_row_ * spec_.rotary_tables() + composed_rotary_rows(spec_, context.limits),
                        2 * std::ssize(spec_.rotary.frequencies))) {}

void RotaryTables::fill() const {
  fill(spec_.rotary, tables_.narrow(0, 0, longest_row_));
  if (const auto& second = spec_.window_rotary ? spec_.window_rotary : spec_.long_rotary) {
    fill(*second, tables_.narrow(0, longest_row_, longest_row_));
  }
  const Tensor growth = query_growth();
  if (!growth.defined() || !spec_.query_growth) return;
  const auto [gain, period] = *spec_.query_growth;
  growth.zero_();
  for (const Range positions : chunks_of({0, longest_row_}, period)) {
    const int64_t periods = positions.begin / period;
    slice(growth, positions)
        .narrow(1, 0, growth.size(1) / 2)
        .fill_(1 + gain * std::log1p(static_cast<double>(periods)));
  }
}

Tensor RotaryTables::query_growth() const {
  const bool grows = spec_.query_growth && longest_row_ > spec_.query_growth->period;
  return grows ? tables_.narrow(0, longest_row_, longest_row_) : Tensor();
}

void RotaryTables::fill(const Rotary& rotary, const Tensor& table) const {
  constexpr int64_t kPositionsAtOnce = 1024;  // Bounds the temporary.
  const int64_t half = std::ssize(rotary.frequencies);
  for (const Range positions : chunks_of({0, longest_row_}, kPositionsAtOnce)) {
    const Tensor part = at::empty({positions.size(), 2 * half}, at::kFloat);
    auto* row = part.data_ptr<float>();
    for (int64_t position = positions.begin; position < positions.end; ++position, row += 2 * half) {
      for (int64_t i = 0; i < half; ++i) {
        // The angle is rounded to fp32, as it is wherever the model will be run.
        const double angle = static_cast<float>(position) * rotary.frequencies[i];
        row[i] = static_cast<float>(std::cos(angle) * rotary.multiplier);
        row[half + i] = static_cast<float>(std::sin(angle) * rotary.multiplier);
      }
    }
    slice(table, positions).copy_(part);
  }
}

void RotaryTables::compose(const std::vector<Tensor>& axes) const {
  constexpr int64_t kRowsAtOnce = 2048;  // Bounds the temporary.
  if (axes.empty()) return;
  const Tensor plain = tables_.narrow(0, 0, longest_row_);
  for (const Range chunk : chunks_of({0, axes[0].numel()}, kRowsAtOnce)) {
    const Tensor composed = slice(tables_, chunk.shifted(longest_row_));
    const Tensor other = composed.new_empty(composed.sizes());
    ops::copy_rows(composed, {}, plain, slice(axes[0], chunk));
    for (std::size_t axis = 1; axis < axes.size(); ++axis) {
      const RotaryAxis& own = spec_.rotary_axes[axis - 1];
      const auto part = [&](const Tensor& rows) {
        return rows.view({chunk.size(), 2, -1}).slice(2, own.begin, own.end, own.step);
      };
      ops::copy_rows(other, {}, plain, slice(axes[axis], chunk));
      part(composed).copy_(part(other));
    }
  }
}

Tensor RotaryTables::table_of(bool windowed_layer) const {
  return windowed_layer && spec_.window_rotary ? tables_.narrow(0, longest_row_, longest_row_) : tables_;
}

}  // namespace shardfit
