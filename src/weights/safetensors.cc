#include "weights/safetensors.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "base/json_text.h"
#include "base/text.h"
#include "weights/number_types.h"

namespace shardfit {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr Bytes kLengthField = {8};
constexpr uint64_t kLargestCount = uint64_t{1} << 60;

[[noreturn]] void truncated(const Path& path, Bytes size, Bytes needed, bool exact) {
  const char* bound = exact ? "" : "at least ";
  throw UserError(fmt::format("{}: the file is truncated: it has {} of {}{}, so {}{} missing. {}", path.string(),
                              with_commas(size.count), bound, counted(needed.count, "byte"), bound,
                              counted((needed - size).count, "byte") + (needed - size == Bytes{1} ? " is" : " are"),
                              kDownloadAgain));
}

Json parse_object(std::string_view text, const Path& path) {
  try {
    Json object = parse_json_text(text, {.unique_keys = true});
    if (object.is_object()) return object;
  } catch (const JsonFault& fault) {
    if (fault.is_limit) damaged(path, fault.what());
  }
  damaged(path, "its list of tensors is not a valid JSON object");
}

std::string read_header_text(const File& file) {
  const Bytes size = file.size();
  const std::string start = read_signature(file);
  if (size <= kLengthField) truncated(file.path(), size, kLengthField + Bytes{2}, /*exact=*/false);
  if (start[kLengthField.count] != '{') {
    throw UserError(fmt::format("{}: this is not a safetensors file. {}", file.path().string(), kDownloadAgain));
  }
  uint64_t length = 0;
  std::memcpy(&length, start.data(), sizeof length);
  if (length > static_cast<uint64_t>(kMaxSafetensorsHeader.count)) {
    damaged(file.path(), fmt::format("its header claims {} bytes, and the limit is {}", length,
                                     format_bytes(kMaxSafetensorsHeader)));
  }
  const Bytes header = {static_cast<int64_t>(length)};
  if (size < kLengthField + header) truncated(file.path(), size, kLengthField + header, /*exact=*/false);
  std::string text(length, '\0');
  file.read_at(kLengthField, text.data(), header);
  return text;
}

std::optional<std::vector<int64_t>> counts_at(const Json& object, const char* key) {
  const auto list = object.find(key);
  const auto is_count = [](const Json& n) { return n.is_number_unsigned() && n.get<uint64_t>() < kLargestCount; };
  if (list == object.end() || !list->is_array() || !std::ranges::all_of(*list, is_count)) return std::nullopt;
  return list->get<std::vector<int64_t>>();
}

TensorEntry read_entry(const std::string& name, const Json& value, Bytes data_start, const Path& path) {
  const auto type_name = value.find("dtype");
  const auto shape = counts_at(value, "shape");
  const auto range = counts_at(value, "data_offsets");
  if (type_name == value.end() || !type_name->is_string() || !shape || !range || range->size() != 2 ||
      range->front() > range->back()) {
    damaged(path, fmt::format("tensor {} lacks a valid dtype, shape or data_offsets", in_quotes(name)));
  }
  TensorEntry entry{.type_name = type_name->get<std::string>(),
                    .shape = *shape,
                    .offset = data_start + Bytes{range->front()},
                    .size = {range->back() - range->front()}};

  // The size of a tensor of any other type is taken on trust; nothing reads it.
  const NumberType* type = find_number_type(&NumberType::name, entry.type_name);
  if (type == nullptr) return entry;
  entry.dtype = type->dtype;
  int64_t bytes = type->width;
  bool overflowed = false;
  for (const int64_t extent : entry.shape) overflowed |= __builtin_mul_overflow(bytes, extent, &bytes);
  if (overflowed || bytes != entry.size.count) {
    damaged(path, fmt::format("tensor {} has {}, which does not fit its shape and type", in_quotes(name),
                              counted(entry.size.count, "byte")));
  }
  return entry;
}

void check_coverage(const TensorEntries& entries, Bytes data_start, const File& file) {
  std::vector<std::tuple<int64_t, int64_t, const std::string*>> spans;
  spans.reserve(entries.size());
  for (const auto& [name, entry] : entries) spans.emplace_back(entry.offset.count, entry.size.count, &name);
  std::ranges::sort(spans);
  Bytes end = data_start;
  for (const auto& [offset, size, name] : spans) {
    if (offset != end.count) {
      damaged(file.path(),
              fmt::format("tensor {} {}", in_quotes(*name), offset < end.count ? "overlaps another" : "follows a gap"));
    }
    end += {size};
  }
  const Bytes size = file.size();
  if (size < end) truncated(file.path(), size, end, /*exact=*/true);
  if (size > end) damaged(file.path(), "it has " + counted((size - end).count, "byte") + " after its last tensor");
}

}  // namespace

TensorEntries read_safetensors_header(const Path& path) {
  const File file = File::open_for_reading(path);
  const std::string text = read_header_text(file);
  const Bytes data_start = kLengthField + Bytes{std::ssize(text)};
  const Json header = parse_object(text, path);
  TensorEntries entries;
  for (const auto& [name, value] : header.items()) {
    if (name != "__metadata__") entries.emplace(name, read_entry(name, value, data_start, path));
  }
  check_coverage(entries, data_start, file);
  return entries;
}

std::string safetensors_header(const std::vector<TensorSpec>& tensors, DType dtype,
                               const std::map<std::string, DType>& own_types) {
  std::vector<HeaderEntry> entries;
  entries.reserve(tensors.size());
  for (const TensorSpec& tensor : tensors) {
    const DType own = own_types.contains(tensor.name) ? own_types.at(tensor.name) : dtype;
    entries.push_back({tensor.name, number_type(own).name, tensor.shape, size_of(own) * tensor.elements()});
  }
  return safetensors_header(entries);
}

std::string safetensors_header(const std::vector<HeaderEntry>& entries) {
  std::string text = R"({"__metadata__":{"format":"pt"})";
  Bytes end;
  for (const HeaderEntry& entry : entries) {
    const Bytes begin = std::exchange(end, end + entry.size);
    text += fmt::format(R"(,{}:{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})", Json(entry.name).dump(),
                        entry.type, Json(entry.shape).dump(), begin.count, end.count);
  }
  text += '}';
  text.resize(round_up(std::ssize(text), 8), ' ');
  const auto length = std::bit_cast<std::array<char, 8>>(uint64_t{text.size()});
  return std::string(length.begin(), length.end()) + text;
}

std::map<std::string, std::string> read_shard_index(const Path& path) {
  const Json index = parse_object(read_file(path, kMaxSafetensorsHeader), path);
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object() || map->empty()) damaged(path, "it has no weight_map");
  std::map<std::string, std::string> shards;
  for (const auto& [name, shard] : map->items()) {
    if (!shard.is_string()) damaged(path, fmt::format("the shard of {} is not a file name", in_quotes(name)));
    const auto& file = shard.get_ref<const std::string&>();
    if (!stays_inside_folder(file)) {
      throw UserError(
          fmt::format("{}: the shard {} is not a file inside the model's folder. Correct the index, or "
                      "get the model from another source.",
                      path.string(), in_quotes(file)));
    }
    shards.emplace(name, file);
  }
  return shards;
}

}  // namespace shardfit
