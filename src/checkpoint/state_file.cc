#include "checkpoint/state_file.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/text.h"
#include "weights/safetensors.h"

namespace shardfit {
namespace {

constexpr int64_t kMostElements = int64_t{1} << 50;

constexpr std::array kStateArrays{kMasters, kFirstMoments, kSecondMoments, kMomentScalePairs, kMomentCodePairs};

std::vector<int64_t> shape_of_piece(const StateArray& array, int64_t entries) {
  return array.numbers == 1 ? std::vector{entries} : std::vector{entries, array.numbers};
}

StatePiece piece_of(const std::string& name, const TensorEntry& entry, const Path& file) {
  const std::size_t slash = name.find('/');
  const std::size_t at = name.rfind('@');
  const bool named = at != std::string::npos && slash < at;
  const int64_t first = named ? parse_integer(std::string_view(name).substr(at + 1)).value_or(-1) : -1;
  const auto* array = std::ranges::find(kStateArrays, std::string_view(name).substr(0, slash), &StateArray::name);
  if (first < 0 || first > kMostElements || array == kStateArrays.end() || entry.type_name != array->type ||
      entry.shape.empty() || entry.shape != shape_of_piece(*array, entry.shape[0])) {
    throw UserError(fmt::format("{}: {} is not a piece of the optimizer's state. Resume from another checkpoint.",
                                file.string(), in_quotes(name)));
  }
  return {*array, name.substr(slash + 1, at - slash - 1), first, entry.shape[0]};
}

}  // namespace

std::string state_file_name(int rank) { return fmt::format("{}/state-{:05}.safetensors", kStateFolder, rank); }

StateWriter::StateWriter(const Path& checkpoint, int rank, const std::vector<StatePiece>& pieces)
    : name_(state_file_name(rank)), file_(File::create(checkpoint / name_)) {
  std::vector<HeaderEntry> listed;
  listed.reserve(pieces.size());
  for (const auto& [array, tensor, first, entries] : pieces) {
    listed.push_back({fmt::format("{}/{}@{}", array.name, tensor, first), array.type, shape_of_piece(array, entries),
                      array.entry * entries});
    expected_ += listed.back().size;
  }
  const std::string header = safetensors_header(listed);
  expected_ += Bytes{std::ssize(header)};
  write(std::as_bytes(std::span(header)));
}

void StateWriter::write(std::span<const std::byte> bytes) {
  checksum_.add(bytes);
  file_.write_at(written_, bytes.data(), {std::ssize(bytes)});
  written_ += Bytes{std::ssize(bytes)};
}

void StateWriter::append(std::span<const std::byte> values) noexcept {
  if (failure_) return;
  try {
    write(values);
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
      places_[{piece.array.name, piece.tensor}][piece.first] = {files_.size() - 1, entry.offset, piece.first,
                                                                piece.entries};
    }
  }
}

const StateReader::Place* StateReader::find(const StateArray& array, const std::string& tensor, int64_t entry) const {
  const auto pieces = places_.find({array.name, tensor});
  if (pieces == places_.end() || pieces->second.upper_bound(entry) == pieces->second.begin()) return nullptr;
  const Place& place = std::prev(pieces->second.upper_bound(entry))->second;
  return entry < place.first + place.entries ? &place : nullptr;
}

void StateReader::read(const StateArray& array, const std::string& tensor, int64_t first,
                       std::span<std::byte> into) const {
  while (!into.empty()) {
    const Place* place = find(array, tensor, first);
    if (place == nullptr) {
      throw UserError(fmt::format("{}: no file holds the {} of {} at element {}. Resume from another checkpoint.",
                                  checkpoint_.string(), array.name, tensor, with_commas(first * array.elements)));
    }
    const int64_t count = std::min(std::ssize(into) / array.entry.count, place->first + place->entries - first);
    File::open_for_reading(files_[place->file])
        .read_at(place->offset + array.entry * (first - place->first), into.data(), array.entry * count);
    first += count;
    into = into.subspan((array.entry * count).count);
  }
}

}  // namespace shardfit
