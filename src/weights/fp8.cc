#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "base/text.h"
#include "weights/elements.h"
#include "weights/number_types.h"
#include "weights/quantized.h"

namespace shardfit {
namespace {

// For quantising activations and the key-value cache, which shardfit does not do.
constexpr std::array kUnusedScales = {".input_scale", ".activation_scale", ".input_scale_ub",
                                      ".k_scale",     ".v_scale",          ".kv_scale"};

const std::array<float, 256>& e4m3_values() {
  static const std::array<float, 256> table = [] {
    std::array<float, 256> values{};
    for (int code = 0; code < 128; ++code) {
      const int exponent = code >> 3;
      const auto digits = static_cast<float>((code & 7) + (exponent > 0 ? 8 : 0));
      values[code] = code == 127 ? NAN : std::ldexp(digits, std::max(exponent, 1) - 10);
      values[code + 128] = -values[code];
    }
    return values;
  }();
  return table;
}

// The rows or the columns of a matrix, cut into `blocks`.
struct BlockedAxis {
  int64_t extent = 1;
  int64_t blocks = 1;

  // A power of two, unless there is only one block. No two of those give the same number of blocks.
  int64_t block() const {
    return blocks == 1 ? extent : static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(ceil_div(extent, blocks))));
  }
  bool is_valid() const { return extent > 0 && blocks > 0 && ceil_div(extent, block()) == blocks; }
};

// One matrix, or a stack of them.
class Fp8Coding : public Coding {
 public:
  Fp8Coding(FileRange codes, StoredTensor scales, BlockedAxis rows, BlockedAxis columns)
      : codes_(std::move(codes)), scales_(std::move(scales)), rows_(rows), columns_(columns) {}

  void read(int64_t first, std::span<float> into) const override {
    if (into.empty()) return;
    std::vector<std::uint8_t> codes(into.size());
    codes_.read({first}, codes.data(), {std::ssize(codes)});
    const int64_t end = first + std::ssize(into);
    const int64_t first_scale = scales_of_row(first / columns_.extent);
    std::vector<float> scales(scales_of_row((end - 1) / columns_.extent) + columns_.blocks - first_scale);
    read_elements(scales_, first_scale, scales);

    const std::array<float, 256>& values = e4m3_values();
    const int64_t block = columns_.block();
    for (int64_t at = first; at < end;) {
      const int64_t column = at % columns_.extent;
      const float scale = scales[scales_of_row(at / columns_.extent) + column / block - first_scale];
      const int64_t stop = std::min(end, at + std::min(block - column % block, columns_.extent - column));
      for (; at < stop; ++at) into[at - first] = values[codes[at - first]] * scale;
    }
  }

  std::vector<FileRange> ranges() const override { return {codes_, scales_.ranges().front()}; }

 private:
  // The index of the first scale of a row, which is counted through the whole stack.
  int64_t scales_of_row(int64_t row) const {
    return (row / rows_.extent * rows_.blocks + row % rows_.extent / rows_.block()) * columns_.blocks;
  }

  FileRange codes_;
  StoredTensor scales_;
  BlockedAxis rows_;
  BlockedAxis columns_;
};

FolderEntry with_scales(const std::string& name, const FolderEntry& codes, const FolderEntry& scales) {
  const std::vector<int64_t>& shape = codes.entry.shape;
  std::vector<int64_t> grid = scales.entry.shape;
  const std::optional<DType> type = scales.entry.dtype;
  const bool is_shaped = shape.size() >= 2 && grid.size() <= shape.size();
  grid.resize(shape.size(), 1);  // A scalar, or one scale for each row.
  const std::size_t last = shape.size() - 1;
  const BlockedAxis rows = is_shaped ? BlockedAxis{shape[last - 1], grid[last - 1]} : BlockedAxis{0};
  const BlockedAxis columns = is_shaped ? BlockedAxis{shape[last], grid[last]} : BlockedAxis{0};
  if (!type || !rows.is_valid() || !columns.is_valid() || !std::equal(shape.begin(), shape.end() - 2, grid.begin())) {
    damaged(scales.file, fmt::format("the scales of the FP8 tensor {} do not fit it", in_quotes(name, 200)));
  }
  return coded_entry(
      shape, std::make_shared<const Fp8Coding>(
                 FileRange{codes.file, codes.entry.offset, codes.entry.size},
                 StoredTensor{scales.file, scales.entry.offset, *type, scales.entry.size.count / size_of(*type).count},
                 rows, columns));
}

}  // namespace

void fold_fp8(FolderEntries& entries) {
  bool folded = false;
  for (auto& [name, codes] : entries) {
    if (!has_type(codes.entry, "F8_E4M3")) continue;
    auto scales = entries.extract(name + "_scale_inv");
    if (scales.empty()) scales = entries.extract(name + "_scale");
    if (scales.empty()) damaged(codes.file, fmt::format("the FP8 tensor {} has no scales", in_quotes(name, 200)));
    codes = with_scales(name, codes, scales.mapped());
    folded = true;
  }
  if (!folded) return;
  std::erase_if(entries, [](const auto& entry) {
    return std::ranges::any_of(kUnusedScales, [&entry](const char* ending) { return entry.first.ends_with(ending); });
  });
}

}  // namespace shardfit
