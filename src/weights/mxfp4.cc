// gpt-oss's experts: NAME_blocks [E, out, in / 32, 16] has two 4-bit floats in a byte, the first in the low half, and
// NAME_scales [E, out, in / 32] a power of two for each block. Unquantised, NAME is [E, in, out].
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/text.h"
#include "weights/number_types.h"
#include "weights/quantized.h"

namespace shardfit {
namespace {

constexpr int64_t kMxBlock = 32;
constexpr int kMxBias = 127;
constexpr std::array<float, 16> kE2m1 = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0F, -0.5, -1, -1.5, -2, -3, -4, -6};

class Mxfp4Coding : public Coding {
 public:
  Mxfp4Coding(FileRange codes, FileRange scales, int64_t inputs, int64_t outputs)
      : codes_(std::move(codes)), scales_(std::move(scales)), inputs_(inputs), outputs_(outputs) {}

  void read(int64_t first, std::span<float> into) const override {
    const int64_t size = inputs_ * outputs_;
    while (!into.empty()) {
      const int64_t count = std::min(std::ssize(into), size - first % size);
      read_within(first / size, first % size, into.first(count));
      first += count;
      into = into.subspan(count);
    }
  }

  std::vector<FileRange> ranges() const override { return {codes_, scales_}; }

 private:
  // Any run of the matrix takes a little of each stored row, so all of them pass by, some at a time.
  void read_within(int64_t expert, int64_t first, std::span<float> into) const {
    constexpr int64_t kRowsAtOnce = 128;
    const int64_t end = first + std::ssize(into);
    std::vector<std::uint8_t> codes(kRowsAtOnce * inputs_ / 2);
    std::vector<std::uint8_t> scales(kRowsAtOnce * inputs_ / kMxBlock);
    for (int64_t top = 0; top < outputs_; top += kRowsAtOnce) {
      const int64_t rows = std::min(kRowsAtOnce, outputs_ - top);
      const int64_t before = (expert * outputs_ + top) * inputs_;
      codes_.read({before / 2}, codes.data(), {rows * inputs_ / 2});
      scales_.read({before / kMxBlock}, scales.data(), {rows * inputs_ / kMxBlock});
      for (int64_t input = first / outputs_; input * outputs_ < end; ++input) {
        const int64_t start = input * outputs_ + top;
        for (int64_t at = std::max(first, start); at < std::min(end, start + rows); ++at) {
          const int64_t stored = (at - start) * inputs_ + input;
          into[at - first] = kE2m1[(codes[stored / 2] >> (stored % 2 * 4)) & 15] * powers_[scales[stored / kMxBlock]];
        }
      }
    }
  }

  static inline const std::array<float, 256> powers_ = [] {
    std::array<float, 256> all{};
    for (int code = 0; code < 256; ++code) all.at(code) = std::ldexp(1.0F, code - kMxBias);
    return all;
  }();

  FileRange codes_;
  FileRange scales_;
  int64_t inputs_;
  int64_t outputs_;
};

FolderEntry with_powers(const std::string& name, const FolderEntry& codes, const FolderEntry& scales) {
  const std::vector<int64_t>& shape = codes.entry.shape;
  if (shape.size() != 4 || shape[3] != kMxBlock / 2 || !has_type(scales.entry, "U8") ||
      scales.entry.shape != std::vector(shape.begin(), shape.end() - 1) || !codes.entry.row_major ||
      !scales.entry.row_major) {
    damaged(codes.file, fmt::format("the blocks and scales of the MXFP4 tensor {} do not fit", in_quotes(name, 200)));
  }
  const auto range_of = [](const FolderEntry& each) {
    return FileRange{each.file, each.entry.offset, each.entry.size};
  };
  const int64_t inputs = shape[2] * kMxBlock;
  return coded_entry({shape[0], inputs, shape[1]},
                     std::make_shared<const Mxfp4Coding>(range_of(codes), range_of(scales), inputs, shape[1]));
}

}  // namespace

void fold_mxfp4(FolderEntries& entries) {
  constexpr std::string_view kEnding = "_blocks";
  std::vector<std::string> names;
  for (const auto& [name, codes] : entries) {
    if (name.ends_with(kEnding) && has_type(codes.entry, "U8"))
      names.push_back(name.substr(0, name.size() - kEnding.size()));
  }
  for (const std::string& name : names) {
    const auto codes = entries.extract(name + kEnding.data());
    const auto scales = entries.extract(name + "_scales");
    if (scales.empty())
      damaged(codes.mapped().file, fmt::format("the MXFP4 tensor {} has no scales", in_quotes(name, 200)));
    entries.insert_or_assign(name, with_powers(name, codes.mapped(), scales.mapped()));
  }
}

}  // namespace shardfit
