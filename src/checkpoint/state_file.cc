#include "checkpoint/state_file.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "weights/safetensors.h"

namespace shardfit {
namespace {

constexpr Bytes kElement = size_of(DType::kFloat32);
constexpr int64_t kMostElements = int64_t{1} << 50;

StatePiece piece_of(const std::string& name, const TensorEntry& entry, const Path& file) {
  const std::size_t slash = name.find('/');
  const std::size_t at = name.rfind('@');
  const bool named = at != std::string::npos && slash < at;
  const int64_t first = named ? parse_integer(std::string_view(name).substr(at + 1)).value_or(-1) : -1;
  if (first < 0 || first > kMostElements || entry.dtype != DType::kFloat32 || entry.shape.size() != 1) {
    throw UserError(fmt::format("{}: {} is not a piece of the optimizer's state. Resume from another checkpoint.",
                                file.string(), in_quotes(name)));
  }
  return {name.substr(0, slash), name.substr(slash + 1, at - slash - 1), first, entry.shape[0]};
}

}  // namespace

std::string state_file_name(int rank) { return fmt::format("{}/state-{:05}.safetensors", kStateFolder, rank); }

StateWriter::StateWriter(const Path& checkpoint, int rank, const std::vector<StatePiece>& pieces)
    : name_(state_file_name(rank)), file_(File::create(checkpoint / name_)) {
  std::vector<TensorSpec> listed;
  for (const StatePiece& piece : pieces) {
    listed.push_back({fmt::format("{}/{}@{}", piece.array, piece.tensor, piece.first), {piece.elements}});
    expected_ += kElement * piece.elements;
  }
  const std::string header = safetensors_header(listed, DType::kFloat32);
  expected_ += Bytes{std::ssize(header)};
  write(std::as_bytes(std::span(header)));
}

void StateWriter::write(std::span<const std::byte> bytes) {
  checksum_.add(bytes);
  file_.write_at(written_, bytes.data(), {std::ssize(bytes)});
  written_ += Bytes{std::ssize(bytes)};
}

void StateWriter::append(std::span<const float> values) noexcept {
  if (failure_) return;
  try {
    write(std::as_bytes(values));
  } catch (const std::exception&) {
    failure_ = std::current_exception();
  }
}

CheckedFile StateWriter::finish() {
  if (failure_) std::rethrow_exception(failure_);
  SHARDFIT_ASSERT(written_ == expected_);
  file_.sync();
  return {name_, CheckedFile::Role::kState, written_, checksum_.hex()};
}

StateReader::StateReader(const Path& checkpoint, const Manifest& manifest,
                         const std::function<bool(const StatePiece&)>& wanted)
    : checkpoint_(checkpoint) {
  for (const CheckedFile& listed : manifest.files) {
    if (listed.role != CheckedFile::Role::kState) continue;
    const Path& file = files_.emplace_back(checkpoint / listed.name);
    for (const auto& [name, entry] : read_safetensors_header(file)) {
      const StatePiece piece = piece_of(name, entry, file);
      if (!wanted(piece)) continue;
      places_[{piece.array, piece.tensor}][piece.first] = {files_.size() - 1, entry.offset, piece.elements};
    }
  }
}

void StateReader::read(std::string_view array, const std::string& tensor, int64_t first, std::span<float> into) const {
  if (const auto pieces = places_.find({std::string(array), tensor}); pieces != places_.end()) {
    while (!into.empty() && pieces->second.upper_bound(first) != pieces->second.begin()) {
      const auto& [start, place] = *std::prev(pieces->second.upper_bound(first));
      const int64_t count = std::min(std::ssize(into), start + place.elements - first);
      if (count <= 0) break;
      File::open_for_reading(files_[place.file])
          .read_at(place.offset + kElement * (first - start), into.data(), kElement * count);
      first += count;
      into = into.subspan(count);
    }
  }
  if (into.empty()) return;
  throw UserError(fmt::format("{}: no file holds the {} of {} at element {}. Resume from another checkpoint.",
                              checkpoint_.string(), array, tensor, with_commas(first)));
}

}  // namespace shardfit
