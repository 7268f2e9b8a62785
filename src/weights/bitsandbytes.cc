#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>

#include "base/codes.h"
#include "base/error.h"
#include "base/text.h"
#include "weights/number_types.h"
#include "weights/quantized.h"

namespace shardfit {
namespace {

constexpr std::string_view kStateInfix = ".quant_state.bitsandbytes__";
constexpr Bytes kScale = size_of(DType::kFloat32);
constexpr Bytes kLargestState{4096};
constexpr int64_t kLargestBlock = 4096;
constexpr int64_t kLargestExtent = int64_t{1} << 28;

class BitsAndBytesCoding : public Coding {
 public:
  struct Parts {
    FileRange codes;
    FileRange scales;   // One for each block: fp32, or a code if they are nested.
    FileRange factors;  // fp32, one for each record, if they are.
    float offset = 0;
  };

  BitsAndBytesCoding(const Format& format, int64_t elements, Parts parts)
      : format_(format), elements_(elements), parts_(std::move(parts)) {}

  void read(int64_t first, std::span<float> into) const override {
    const int64_t begin = round_down(first, format_.record_elements());
    const int64_t end = std::min(round_up(first + std::ssize(into), format_.record_elements()), elements_);
    std::vector<std::uint8_t> records(format_.size(end - begin).count);
    read_records(begin, end - begin, records.data());
    unpack_elements(format_, records.data(), first - begin, into);
  }

  std::vector<FileRange> ranges() const override {
    if (format_.nested) return {parts_.codes, parts_.scales, parts_.factors};
    return {parts_.codes, parts_.scales};
  }

  Format format() const override { return format_; }

  void read_records(int64_t first, int64_t elements, std::uint8_t* into) const override {
    const auto part_of = [&](const FileRange& range, int64_t unit, int64_t bytes_each) {
      std::vector<std::uint8_t> bytes(ceil_div(elements, unit) * bytes_each);
      range.read({first / unit * bytes_each}, bytes.data(), {std::ssize(bytes)});
      return bytes;
    };
    const int64_t per_byte = format_.code == Code::kInt8 ? 1 : 2;
    const std::vector<std::uint8_t> codes = part_of(parts_.codes, per_byte, 1);
    const std::vector<std::uint8_t> floats =
        part_of(format_.nested ? parts_.factors : parts_.scales, format_.record_elements(), kScale.count);
    const std::vector<std::uint8_t> nested =
        format_.nested ? part_of(parts_.scales, format_.block, 1) : std::vector<std::uint8_t>();

    // Copies the `index`th run of `size` bytes, of which the last may be short.
    const auto copy_run = [](const std::vector<std::uint8_t>& from, int64_t index, int64_t size, std::uint8_t* to) {
      std::memcpy(to, &from[index * size], std::min(size, std::ssize(from) - index * size));
    };
    std::memset(into, 0, format_.size(elements).count);
    for (int64_t record = 0; record * kScale.count < std::ssize(floats); ++record) {
      std::uint8_t* header = into + (format_.record_size() * record).count;
      copy_run(floats, record, kScale.count, header);
      float scale = 0;
      std::memcpy(&scale, header, sizeof scale);
      if (!std::isfinite(scale)) damaged(parts_.scales.file, "a scale of its quantised weights is not finite");
      if (format_.nested) {
        std::memcpy(header + kScale.count, &parts_.offset, sizeof(float));
        copy_run(nested, record, kByteBlock, header + 2 * kScale.count);
      }
      copy_run(codes, record, format_.record_elements() / per_byte, header + format_.header_size().count);
    }
  }

 private:
  Format format_;
  int64_t elements_;
  Parts parts_;
};

// Takes the entries of one matrix out of the folder's, and checks them.
class Companions {
 public:
  Companions(FolderEntries& entries, std::string matrix, Path file)
      : entries_(entries), matrix_(std::move(matrix)), file_(std::move(file)) {}

  [[noreturn]] void fail(std::string_view problem) const {
    damaged(file_, fmt::format("the quantised tensor {} {}", in_quotes(matrix_, 200), problem));
  }

  // An empty `type` is any, and up to `slack` bytes may follow.
  FileRange take(const std::string& name, std::string_view type, Bytes size, Bytes slack = {}) const {
    const auto node = entries_.extract(name);
    if (node.empty()) fail("lacks " + in_quotes(name, 200));
    const TensorEntry& entry = node.mapped().entry;
    if ((!type.empty() && !has_type(entry, type)) || !entry.row_major || entry.size < size ||
        entry.size > size + slack) {
      fail(fmt::format("does not fit the size or type of {}", in_quotes(name, 200)));
    }
    return {node.mapped().file, entry.offset, size};
  }

  template <std::size_t kCount>
  void expect_table(const std::string& name, const std::array<float, kCount>& known) const {
    std::array<float, kCount> stored{};
    take(name, "F32", {sizeof stored}).read({}, stored.data(), {sizeof stored});
    if (std::ranges::equal(stored, known, [](float a, float b) { return std::abs(a - b) <= 1e-6F; })) return;
    throw UserError(fmt::format("{}: {} holds other codes than bitsandbytes'. Use the model's 16-bit release.",
                                file_.string(), in_quotes(name, 200)));
  }

  void put(const Format& format, std::vector<int64_t> shape, const BitsAndBytesCoding::Parts& parts) const {
    const int64_t elements = shape[0] * shape[1];
    entries_[matrix_] =
        coded_entry(std::move(shape), std::make_shared<const BitsAndBytesCoding>(format, elements, parts));
  }

 private:
  FolderEntries& entries_;
  std::string matrix_;
  Path file_;
};

void fold_four_bit(FolderEntries& entries, const std::string& state_name) {
  const std::string matrix = state_name.substr(0, state_name.find(kStateInfix));
  const Companions parts(entries, matrix, entries.at(state_name).file);
  const Bytes state_size = std::min(entries.at(state_name).entry.size, kLargestState);
  std::string text(state_size.count, ' ');
  parts.take(state_name, "U8", state_size).read({}, text.data(), state_size);
  const nlohmann::json state = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  const auto field = [&state](const char* key) { return state.contains(key) ? state[key] : nlohmann::json(); };
  const auto is_count = [](const nlohmann::json& n, int64_t most) {
    return n.is_number_integer() && n > 0 && n <= most;
  };

  const nlohmann::json type = field("quant_type");
  const nlohmann::json shape = field("shape");
  const nlohmann::json block = field("blocksize");
  const nlohmann::json offset = field("nested_offset");
  const bool nested = !offset.is_null();
  if ((type != "nf4" && type != "fp4") || !is_count(block, kLargestBlock) || block.get<int64_t>() % 32 != 0 ||
      !shape.is_array() || shape.size() != 2 || !is_count(shape[0], kLargestExtent) ||
      !is_count(shape[1], kLargestExtent) ||
      (nested &&
       (!offset.is_number() || !std::isfinite(offset.get<float>()) || field("nested_blocksize") != kByteBlock))) {
    parts.fail("has no valid quant_state");
  }

  const Format format{type == "nf4" ? Code::kNf4 : Code::kFp4, block.get<int64_t>(), nested};
  const int64_t elements = shape[0].get<int64_t>() * shape[1].get<int64_t>();
  const int64_t blocks = ceil_div(elements, format.block);
  // The codes may be typed as bnb_4bit_quant_storage, and then fill its last element up.
  BitsAndBytesCoding::Parts stored{
      .codes = parts.take(matrix, "", {ceil_div(elements, 2)}, /*slack=*/{3}),
      .scales = parts.take(matrix + ".absmax", nested ? "U8" : "F32", nested ? Bytes{blocks} : kScale * blocks)};
  parts.expect_table(matrix + ".quant_map", four_bit_values(format.code));
  if (nested) {
    stored.factors = parts.take(matrix + ".nested_absmax", "F32", kScale * ceil_div(blocks, kByteBlock));
    stored.offset = offset.get<float>();
    parts.expect_table(matrix + ".nested_quant_map", signed_code().values);
  }
  parts.put(format, shape.get<std::vector<int64_t>>(), stored);
}

void fold_int8(FolderEntries& entries, const std::string& scales_name) {
  const std::string matrix = scales_name.substr(0, scales_name.rfind('.')) + ".weight";
  const Companions parts(entries, matrix, entries.at(scales_name).file);
  const std::vector<int64_t> shape = entries.contains(matrix) ? entries.at(matrix).entry.shape : std::vector<int64_t>();
  if (shape.size() != 2 || std::ranges::min(shape) == 0 || std::ranges::max(shape) > kLargestExtent) {
    parts.fail("is no matrix");
  }
  if (const std::string name = matrix + "_format"; entries.contains(name)) {
    std::uint8_t order = 0;
    parts.take(name, "U8", {1}).read({}, &order, {1});
    if (order != 0) parts.fail("is not stored row by row");
  }
  parts.put({Code::kInt8, shape[1]}, shape,
            {.codes = parts.take(matrix, "I8", {shape[0] * shape[1]}),
             .scales = parts.take(scales_name, "F32", kScale * shape[0])});
}

}  // namespace

void fold_bitsandbytes(FolderEntries& entries) {
  std::vector<std::string> marks;
  for (const auto& [name, entry] : entries) {
    if (name.ends_with(".SCB") || name.find(kStateInfix) != std::string::npos) marks.push_back(name);
  }
  for (const std::string& name : marks) {
    if (entries.contains(name))
      (name.find(kStateInfix) == std::string::npos ? fold_int8 : fold_four_bit)(entries, name);
  }
}

}  // namespace shardfit
