// A block of the right factor is packed to stay in the second-level cache, and strips of six rows of the left one pass
// over it. Both are made of 32-bit words: an element widened to fp32 or, where the processor multiplies bf16 itself,
// two elements that are neighbours in depth.
#include "ops/product_kernels.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <type_traits>

#include "base/text.h"
#include "ops/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/product_kernels.cc"
#include <hwy/foreach_target.h>

#include "ops/simd_inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardfit::ops::kernels::HWY_NAMESPACE {
namespace {

// The sums of a strip and a panel stay in registers: 24 of 32, or 12 of AVX2's 16.
constexpr int kStripRows = kTileRowStep;
constexpr int kPanelVectors = HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_NEON ? 4 : 2;
constexpr int64_t kPanelColumns = kPanelVectors * kLanes;

// ---- Words

template <class T, bool kPaired>
struct Words {
  static constexpr int64_t kElements = kPaired ? 2 : 1;
  static constexpr bool kAsStored = kPaired || std::is_same_v<T, float>;

  // Successive words of one line, from `count` elements.
  static HWY_INLINE Floats along_depth(const T* from, int64_t count) {
    if constexpr (kPaired) {
      if (count == 2 * kLanes) return load_whole(reinterpret_cast<const float*>(from));
      float padded[kLanes] = {};
      std::memcpy(padded, from, count * sizeof(T));
      return load_whole(padded);
    } else {
      return load(from, count);
    }
  }

  // One word of each of `count` neighbouring lines. `next` is the element after each in depth, if there is one.
  static HWY_INLINE Floats across_lines(const T* from, const T* next, int64_t count) {
    const Floats first = load(from, count);
    if constexpr (!kPaired) return first;
    const Ints second = next != nullptr ? bits_of(load(next, count)) : splat_int(0);
    return from_bits(hn::Or(upper_half(bits_of(first)), second));
  }

  static HWY_INLINE void copy_line(float* to, const T* from, int64_t depth) {
    constexpr int64_t kStep = kElements * kLanes;
    for (; depth >= kStep; depth -= kStep, from += kStep, to += kLanes) store_whole(along_depth(from, kStep), to);
    if (depth > 0) store_whole(along_depth(from, depth % kStep), to);
  }
};

template <class T>
struct Lines {
  const T* data;
  int64_t line_stride;
  int64_t depth_stride;

  const T* at(int64_t line, int64_t depth) const { return data + line * line_stride + depth * depth_stride; }
  Lines from(int64_t line, int64_t depth) const { return {at(line, depth), line_stride, depth_stride}; }
};

template <class T>
Lines<T> lines_of(const Factor& factor) {
  return {static_cast<const T*>(factor.data), factor.line_stride, factor.depth_stride};
}

// ---- Packing

#if HWY_TARGET != HWY_SCALAR
// Four words of every fourth line, each line's in a 128-bit block.
template <class Tag>
HWY_INLINE hn::Vec<Tag> every_fourth_line(Tag tag, const float* from) {
  if constexpr (hn::MaxLanes(Tag()) <= 4) {
    return hn::LoadU(tag, from);
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(tag, every_fourth_line(half, from + hn::MaxLanes(half) * kBlockDepth),
                       every_fourth_line(half, from));
  }
}
#endif

// to[words, kLanes] = from[kLanes, words] transposed, up to a multiple of four words.
HWY_INLINE void transpose_lines(float* to, int64_t stride, const float* from, int64_t words) {
#if HWY_TARGET == HWY_SCALAR
  for (int64_t i = 0; i < words; ++i) to[i * stride] = from[i];
#else
  const FloatTag tag;
  for (int64_t i = 0; i < words; i += 4, to += 4 * stride) {
    const Floats a = every_fourth_line(tag, from + i), b = every_fourth_line(tag, from + i + kBlockDepth);
    const Floats c = every_fourth_line(tag, from + i + 2 * kBlockDepth);
    const Floats d = every_fourth_line(tag, from + i + 3 * kBlockDepth);
    const Floats ac_low = hn::InterleaveLower(tag, a, c), ac_high = hn::InterleaveUpper(tag, a, c);
    const Floats bd_low = hn::InterleaveLower(tag, b, d), bd_high = hn::InterleaveUpper(tag, b, d);
    store_whole(hn::InterleaveLower(tag, ac_low, bd_low), to);
    store_whole(hn::InterleaveUpper(tag, ac_low, bd_low), to + stride);
    store_whole(hn::InterleaveLower(tag, ac_high, bd_high), to + 2 * stride);
    store_whole(hn::InterleaveUpper(tag, ac_high, bd_high), to + 3 * stride);
  }
#endif
}

// Where the words of a factor lie. A group is a strip of the left factor, or a panel of the right one.
struct Packed {
  const float* data;
  int64_t group_stride;
  int64_t line_stride;
  int64_t depth_stride;
};

// Into panels [words, kPanelColumns], padded with zeros to whole vectors. `staging` holds kLanes lines.
template <class W, class T>
Packed pack_right(float* to, float* staging, Lines<T> from, int64_t columns, int64_t depth) {
  const int64_t words = ceil_div(depth, W::kElements);
  const int64_t panel = round_up(words, 4) * kPanelColumns;
  const auto place = [&](int64_t column) { return to + column / kPanelColumns * panel + column % kPanelColumns; };
  if (from.depth_stride == 1) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      for (int64_t line = 0; line < kLanes; ++line) {
        if (column + line < columns) {
          W::copy_line(staging + line * kBlockDepth, from.at(column + line, 0), depth);
        } else {
          std::fill_n(staging + line * kBlockDepth, round_up(words, 4), 0.0F);
        }
      }
      transpose_lines(place(column), kPanelColumns, staging, words);
    }
  } else {
    constexpr int64_t kAhead = 8;  // The processor's own prefetcher does not follow such short runs.
    for (int64_t k = 0, word = 0; k < depth; k += W::kElements, ++word) {
      for_each_vector(columns, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
        for (int64_t j = 0; j < W::kElements; ++j) __builtin_prefetch(from.at(i, std::min(k + kAhead + j, depth - 1)));
        store_whole(W::across_lines(from.at(i, k), k + 1 < depth ? from.at(i, k + 1) : nullptr, count),
                    place(i) + word * kPanelColumns);
      });
    }
  }
  return {to, panel, 1, kPanelColumns};
}

// Rows that already are words are used where they lie.
template <class W, class T>
Packed pack_left(float* to, Lines<T> from, int64_t rows, int64_t depth) {
  const int64_t words = ceil_div(depth, W::kElements);
  if (from.depth_stride == 1) {
    if (W::kAsStored && depth % W::kElements == 0 && from.line_stride % W::kElements == 0) {
      const int64_t stride = from.line_stride / W::kElements;
      return {reinterpret_cast<const float*>(from.data), kStripRows * stride, stride, 1};
    }
    const int64_t stride = round_up(words, kLanes);
    for (int64_t row = 0; row < rows; ++row) W::copy_line(to + row * stride, from.at(row, 0), depth);
    return {to, kStripRows * stride, stride, 1};
  }

  // Into strips [words, kStripRows]. A few words of all rows at a time, so that reads and writes both come in runs.
  constexpr int64_t kRun = 8;
  constexpr int64_t kRoom = kTileSide + 16;
  HWY_ALIGN float lines[kRun][kRoom];
  for (int64_t first = 0; first < words; first += kRun) {
    const int64_t run = std::min(kRun, words - first);
    for (int64_t j = 0; j < run; ++j) {
      const int64_t k = (first + j) * W::kElements;
      for_each_vector(rows, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
        __builtin_prefetch(from.at(i, std::min(k + 2 * W::kElements, depth - 1)));
        store_whole(W::across_lines(from.at(i, k), k + 1 < depth ? from.at(i, k + 1) : nullptr, count), &lines[j][i]);
      });
    }
    for (int64_t row = 0; row < rows; row += kStripRows) {
      float* strip = to + row * words + first * kStripRows;
      for (int64_t j = 0; j < run; ++j) std::memcpy(strip + j * kStripRows, &lines[j][row], kStripRows * sizeof(float));
    }
  }
  return {to, kStripRows * words, 1, kStripRows};
}

// ---- Sums

template <bool kPaired>
HWY_INLINE Floats add_product(Floats left, Floats right, Floats sum) {
#if HWY_TARGET == HWY_AVX3
  if constexpr (kPaired) {
    // Highway 1.0 has no target with this instruction.
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(left.raw), "v"(right.raw));
    return sum;
  }
#endif
  return hn::MulAdd(left, right, sum);
}

// Asks for a block of memory, a cache line at a time. The next block of the right factor mostly comes from RAM, and so
// arrives while this one is multiplied.
struct Prefetcher {
  static constexpr int64_t kLine = 64;

  const char* run = nullptr;
  int64_t run_bytes = 0;
  int64_t stride = 0;  // Bytes from run to run.
  int64_t runs = 0;    // That are left.
  int64_t offset = 0;

  int64_t lines() const { return runs * ceil_div(run_bytes, kLine); }

  HWY_INLINE void next() {
    if (runs == 0) return;
    __builtin_prefetch(run + offset, 0, 2);
    offset += kLine;
    if (offset < run_bytes) return;
    offset = 0;
    if (--runs > 0) run += stride;
  }
};

template <class T>
Prefetcher prefetcher_of(Lines<T> from, int64_t lines, int64_t depth) {
  const auto* start = reinterpret_cast<const char*>(from.data);
  constexpr int64_t kSize = sizeof(T);
  if (from.depth_stride == 1) return {start, depth * kSize, from.line_stride * kSize, lines};
  return {start, lines * kSize, from.depth_stride * kSize, depth};
}

struct Patch {
  float* out;
  int64_t out_stride;
  Packed left;
  Packed right;
  int64_t words;
  float scale;
  bool add;
};

// What a patch prefetches while it multiplies: a line of the `prefetcher` for every second word, or the words that lie
// `distance` beyond those that it reads of the left factor.
enum class Fetch { kNothing, kRight, kLeft };

template <bool kPaired, int kRows, int kVectors, Fetch kFetch = Fetch::kNothing>
HWY_NOINLINE void multiply_patch(const Patch& patch, Prefetcher* prefetcher = nullptr, int64_t distance = 0) {
  constexpr bool kAhead = kFetch == Fetch::kRight;
  Prefetcher ahead = kAhead ? *prefetcher : Prefetcher();
  Floats sums[kRows][kVectors];
  SHARDFIT_UNROLLED for (int i = 0; i < kRows; ++i) {
    SHARDFIT_UNROLLED for (int j = 0; j < kVectors; ++j) {
      sums[i][j] = splat(0);
      __builtin_prefetch(patch.out + i * patch.out_stride + j * kLanes, 1);
    }
  }
  const float* left = patch.left.data;
  const float* right = patch.right.data;
  const int64_t row_stride = patch.left.line_stride;
  for (int64_t k = patch.words; k > 0; --k, left += patch.left.depth_stride, right += patch.right.depth_stride) {
    if (kAhead && k % 2 == 0) ahead.next();
    if (kFetch == Fetch::kLeft) __builtin_prefetch(left + distance, 0, 2);
    Floats columns[kVectors];
    SHARDFIT_UNROLLED for (int j = 0; j < kVectors; ++j) columns[j] = load_whole(right + j * kLanes);
    SHARDFIT_UNROLLED for (int i = 0; i < kRows; ++i) {
      float word = 0;
      std::memcpy(&word, left + i * row_stride, sizeof(word));
      const Floats row = splat(word);
      SHARDFIT_UNROLLED for (int j = 0; j < kVectors; ++j) sums[i][j] =
          add_product<kPaired>(row, columns[j], sums[i][j]);
    }
  }
  if (kAhead) *prefetcher = ahead;
  float* out = patch.out;
  const int64_t out_stride = patch.out_stride;
  const bool add = patch.add;
  const Floats scale = splat(patch.scale);
  SHARDFIT_UNROLLED for (int i = 0; i < kRows; ++i) {
    SHARDFIT_UNROLLED for (int j = 0; j < kVectors; ++j) {
      float* to = out + i * out_stride + j * kLanes;
      store_whole(add ? hn::MulAdd(sums[i][j], scale, load_whole(to)) : hn::Mul(sums[i][j], scale), to);
    }
  }
}

template <bool kPaired, int kRows = kStripRows, int kVectors = kPanelVectors>
HWY_INLINE void multiply_patch_of(const Patch& patch, int64_t rows, int64_t vectors) {
  if (rows == kRows && vectors == kVectors) return multiply_patch<kPaired, kRows, kVectors>(patch);
  if constexpr (kVectors > 1) {
    multiply_patch_of<kPaired, kRows, kVectors - 1>(patch, rows, vectors);
  } else if constexpr (kRows > 1) {
    multiply_patch_of<kPaired, kRows - 1>(patch, rows, vectors);
  }
}

// out[rows,columns] (+)= the packed left times the packed right.
template <bool kPaired>
void multiply_block(const Patch& block, int64_t rows, int64_t columns, Prefetcher next) {
  // As late as possible, so that what it fetches is still in the cache.
  const int64_t prefetching_rows =
      (2 * next.lines() / (block.words * ceil_div(columns, kPanelColumns)) + 2) * kStripRows;
  const bool left_is_far = rows * block.words > kRightBlockWords / 2;  // Beyond the second-level cache.
  for (int64_t row = 0; row < rows; row += kStripRows) {
    const int64_t height = std::min<int64_t>(kStripRows, rows - row);
    Patch patch = block;
    patch.out += row * block.out_stride;
    patch.left.data += row / kStripRows * block.left.group_stride;
    for (int64_t column = 0; column < columns; column += kPanelColumns) {
      const int64_t width = std::min(kPanelColumns, columns - column);
      const bool whole = height == kStripRows && width == kPanelColumns;
      if (whole && row + prefetching_rows >= rows && next.runs > 0) {
        multiply_patch<kPaired, kStripRows, kPanelVectors, Fetch::kRight>(patch, &next);
      } else if (whole && left_is_far &&
                 row + 2 * kStripRows <= rows) {  // Each patch fetches a line of the next strip.
        const int64_t distance = block.left.group_stride + column / kPanelColumns % kStripRows * block.left.line_stride;
        multiply_patch<kPaired, kStripRows, kPanelVectors, Fetch::kLeft>(patch, nullptr, distance);
      } else if (width % kLanes == 0) {
        multiply_patch_of<kPaired>(patch, height, width / kLanes);
      } else {
        HWY_ALIGN float sums[kStripRows][kPanelColumns];
        multiply_patch_of<kPaired>({sums[0], kPanelColumns, patch.left, patch.right, patch.words, patch.scale, false},
                                   height, ceil_div(width, kLanes));
        for (int64_t i = 0; i < height; ++i) {
          float* to = patch.out + i * patch.out_stride;
          for (int64_t j = 0; j < width; ++j) to[j] = patch.add ? to[j] + sums[i][j] : sums[i][j];
        }
      }
      patch.out += kPanelColumns;
      patch.right.data += block.right.group_stride;
    }
  }
}

// Half of the second-level cache. With few rows the next block arrives early in this one's life, and both must fit.
int64_t right_block_words(int64_t rows) {
  static const int64_t words = std::clamp<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE) / 8, 1 << 16, kRightBlockWords);
  return rows <= 128 ? std::max<int64_t>(words / 2, 1 << 16) : words;
}

template <class T, bool kPaired>
void multiply_blocks(const Product& product, float* out, int64_t out_stride, float* workspace) {
  using W = Words<T, kPaired>;
  float* staging = workspace + kRightBlockWords;
  float* packed_left = staging + 16 * kBlockDepth;
  // With a strip or two, as in the gradient of an adapter, packing would cost as much as multiplying.
  const bool right_in_place = std::is_same_v<T, float> && product.right.line_stride == 1 &&
                              product.rows <= 2 * kStripRows && product.columns % kLanes == 0;
  const int64_t most = right_in_place ? 16 : kBlockDepth * W::kElements;
  const int64_t step = round_up(ceil_div(product.depth, ceil_div(product.depth, most)), 16);
  for (int64_t k = 0; k < product.depth; k += step) {
    const int64_t depth = std::min(step, product.depth - k);
    const int64_t words = ceil_div(depth, W::kElements);
    const Packed left = pack_left<W>(packed_left, lines_of<T>(product.left).from(0, k), product.rows, depth);
    const int64_t width = right_block_words(product.rows) / (round_up(words, 4) * kPanelColumns) * kPanelColumns;
    for (int64_t column = 0; column < product.columns; column += width) {
      const int64_t columns = std::min(width, product.columns - column);
      const Lines<T> lines = lines_of<T>(product.right).from(column, k);
      const Packed right =
          right_in_place ? Packed{reinterpret_cast<const float*>(lines.data), kPanelColumns, 1, lines.depth_stride}
                         : pack_right<W>(workspace, staging, lines, columns, depth);
      const int64_t next_column = column + width < product.columns ? column + width : 0;
      const int64_t next_k = next_column > 0 ? k : k + step;
      Prefetcher next;
      if (next_k < product.depth) {
        next = prefetcher_of(lines_of<T>(product.right).from(next_column, next_k),
                             std::min(width, product.columns - next_column), std::min(step, product.depth - next_k));
      }
      multiply_block<kPaired>({out + column, out_stride, left, right, words, product.scale, product.add || k > 0},
                              product.rows, columns, next);
    }
  }
}

// A few rows, as in generating text: the time goes to reading the right factor, so it is read once, where it lies.
template <class T>
void multiply_by_dots(const Product& product, float* out, int64_t out_stride) {
  constexpr int kAtOnce = 4;
  const Lines<T> left = lines_of<T>(product.left), right = lines_of<T>(product.right);
  for (int64_t column = 0; column < product.columns; column += kAtOnce) {
    const int64_t width = std::min<int64_t>(kAtOnce, product.columns - column);
    const T* lines[kAtOnce];
    for (int j = 0; j < kAtOnce; ++j) lines[j] = right.at(column + std::min<int64_t>(j, width - 1), 0);
    for (int64_t row = 0; row < product.rows; ++row) {
      Floats sums[kAtOnce] = {splat(0), splat(0), splat(0), splat(0)};
      for_each_vector(product.depth, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
        const Floats x = load(left.at(row, 0) + i, count);
        SHARDFIT_UNROLLED for (int j = 0; j < kAtOnce; ++j) {
          __builtin_prefetch(lines[j] + i + kAtOnce * right.line_stride);
          sums[j] = hn::MulAdd(x, load(lines[j] + i, count), sums[j]);
        }
      });
      float* to = out + row * out_stride + column;
      SHARDFIT_UNROLLED for (int j = 0; j < kAtOnce; ++j) {
        if (j < width) to[j] = (product.add ? to[j] : 0) + product.scale * sum_of(sums[j]);
      }
    }
  }
}

template <class T>
void multiply_into_floats(const Product& product, float* out, int64_t out_stride, float* workspace) {
  if (product.few_rows && product.left.depth_stride == 1 && product.right.depth_stride == 1) {
    return multiply_by_dots<T>(product, out, out_stride);
  }
  if constexpr (HWY_TARGET == HWY_AVX3 && std::is_same_v<T, BFloat16>) {
    if (has_bf16_instructions()) return multiply_blocks<T, true>(product, out, out_stride, workspace);
  }
  multiply_blocks<T, false>(product, out, out_stride, workspace);
}

// A result too narrow for a vector, such as the gradient of an adapter's B, is computed as its transpose.
template <class T>
void multiply_transposed(const Product& product, float* sums, float* workspace) {
  Product turned = product;
  std::swap(turned.left, turned.right);
  std::swap(turned.rows, turned.columns);
  turned.add = false;
  multiply_into_floats<T>(turned, sums, product.rows, workspace);
  for (int64_t row = 0; row < product.rows; ++row) {
    float* to = static_cast<float*>(product.out) + row * product.out_stride;
    for (int64_t i = 0; i < product.columns; ++i) to[i] = (product.add ? to[i] : 0) + sums[i * product.rows + row];
  }
}

template <class T>
void multiply_tile_of(const Product& product, float* workspace) {
  float* sums = workspace + kProductWorkspace - kTileSide * kTileSide;
  if (product.result == DType::kFloat32) {
    if (product.columns <= 2 * kStripRows && product.left.depth_stride != 1) {
      return multiply_transposed<T>(product, sums, workspace);
    }
    return multiply_into_floats<T>(product, static_cast<float*>(product.out), product.out_stride, workspace);
  }
  // A 16-bit result is rounded once.
  const int64_t stride = round_up(product.columns, kLanes);
  T* out = static_cast<T*>(product.out);
  for (int64_t row = 0; product.add && row < product.rows; ++row) {
    Words<T, false>::copy_line(sums + row * stride, out + row * product.out_stride, product.columns);
  }
  multiply_into_floats<T>(product, sums, stride, workspace);
  for (int64_t row = 0; row < product.rows; ++row) {
    for_each_vector(product.columns, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      store(load_whole(sums + row * stride + i), out + row * product.out_stride + i, count);
    });
  }
}

void multiply_tile(const Product& product, float* workspace) {
  with_element(product.factors,
               [&](auto element) HWY_ATTR { multiply_tile_of<decltype(element)>(product, workspace); });
}

template <bool kPaired>
double multiply_in_registers() {
  constexpr int kTurns = 1 << 17;
  volatile float unknown = 1;  // To the compiler, which must then do all of the work.
  const Floats factor = splat(unknown);
  Floats sums[kStripRows][kPanelVectors];
  SHARDFIT_UNROLLED for (auto& row : sums) { SHARDFIT_UNROLLED for (Floats& sum : row) sum = splat(unknown); }
  for (int turn = 0; turn < kTurns; ++turn) {
    SHARDFIT_UNROLLED for (auto& row : sums) {
      SHARDFIT_UNROLLED for (Floats& sum : row) sum = add_product<kPaired>(factor, factor, sum);
    }
  }
  SHARDFIT_UNROLLED for (auto& row : sums) { SHARDFIT_UNROLLED for (Floats& sum : row) unknown = sum_of(sum); }
  return (kPaired ? 4.0 : 2.0) * kTurns * kStripRows * kPanelColumns;
}

double peak_runner(bool paired) {
  if constexpr (HWY_TARGET == HWY_AVX3) {
    if (paired) return multiply_in_registers<true>();
  }
  return multiply_in_registers<false>();
}

MultiplyTile multiplier() { return multiply_tile; }

}  // namespace
}  // namespace shardfit::ops::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardfit::ops::kernels {
namespace {

std::atomic<bool>& bf16_wanted() {
  static std::atomic<bool> wanted = environment("SHARDFIT_BF16_INSTRUCTIONS") != "0";
  return wanted;
}

}  // namespace

HWY_EXPORT(multiplier);
HWY_EXPORT(peak_runner);

MultiplyTile tile_multiplier() { return HWY_DYNAMIC_DISPATCH(multiplier)(); }

double run_at_peak(bool paired) { return HWY_DYNAMIC_DISPATCH(peak_runner)(paired); }

bool has_bf16_instructions() {
#if HWY_ARCH_X86
  return bf16_wanted() && __builtin_cpu_supports("avx512bf16") != 0;
#else
  return false;
#endif
}

void use_bf16_instructions(bool use) { bf16_wanted() = use; }

}  // namespace shardfit::ops::kernels
#endif
