#include "state_io/moment_reader.h"

#include <cstring>

#include "base/codes.h"

namespace shardfit {
namespace {

constexpr int64_t kConvertedAtOnce = 256 * kByteBlock;  // Small, because no plan counts it.

// Of the first moment, 0, or the second, 1.
const ByteCode& code_of_moment(int which) { return which == 0 ? signed_code() : unsigned_code(); }

template <class Value>
std::vector<Value> read_entries(const StateReader& reader, const StateArray& array, const std::string& tensor,
                                Range elements) {
  const int64_t first = elements.begin / array.elements;
  std::vector<Value> values((ceil_div(elements.end, array.elements) - first) * array.numbers);
  reader.read(array, tensor, first, std::as_writable_bytes(std::span(values)));
  return values;
}

std::vector<float> widened_moment(const StateReader& reader, int which, const std::string& tensor, Range elements) {
  const auto codes = read_entries<std::uint8_t>(reader, kMomentCodePairs, tensor, elements);
  const auto scales = read_entries<float>(reader, kMomentScalePairs, tensor, elements);
  const ByteCode& code = code_of_moment(which);
  std::vector<float> values(elements.size());
  for (int64_t i = 0; i < elements.size(); ++i) {
    values[i] = code.values[codes[2 * i + which]] * scales[(elements.begin % kByteBlock + i) / kByteBlock * 2 + which];
  }
  return values;
}

struct NarrowedMoments {
  std::vector<std::uint8_t> codes;
  std::vector<float> scales;
};

NarrowedMoments narrowed_moments(const StateReader& reader, const std::string& tensor, Range elements) {
  NarrowedMoments both{std::vector<std::uint8_t>(2 * elements.size()),
                       std::vector<float>(2 * ceil_div(elements.size(), kByteBlock))};
  for (const int which : {0, 1}) {
    const auto values = read_entries<float>(reader, which == 0 ? kFirstMoments : kSecondMoments, tensor, elements);
    for (const Range block : chunks_of({0, elements.size()}, kByteBlock)) {
      both.scales[block.begin / kByteBlock * 2 + which] = code_of_moment(which).narrow(
          std::span(values).subspan(block.begin, block.size()), &both.codes[2 * block.begin + which], /*stride=*/2);
    }
  }
  return both;
}

}  // namespace

void read_in_any_width(const StateReader& reader, const StateArray& array, const std::string& tensor, Range elements,
                       std::span<std::byte> into) {
  const bool wants_narrow = array == kMomentCodePairs || array == kMomentScalePairs;
  if (array == kMasters || !reader.holds(wants_narrow ? kFirstMoments : kMomentCodePairs, tensor, elements.begin)) {
    reader.read(array, tensor, elements.begin / array.elements, into);
    return;
  }
  const auto emit = [&into](const auto& values) {
    const std::span<const std::byte> bytes = std::as_bytes(std::span(values));
    std::memcpy(into.data(), bytes.data(), bytes.size());
    into = into.subspan(bytes.size());
  };
  for (const Range chunk : chunks_of(elements, kConvertedAtOnce)) {
    if (array == kMomentCodePairs) {
      emit(narrowed_moments(reader, tensor, chunk).codes);
    } else if (array == kMomentScalePairs) {
      emit(narrowed_moments(reader, tensor, chunk).scales);
    } else {
      emit(widened_moment(reader, array == kFirstMoments ? 0 : 1, tensor, chunk));
    }
  }
}

}  // namespace shardfit
