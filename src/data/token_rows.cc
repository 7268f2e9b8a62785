#include <fmt/core.h>

#include <algorithm>
#include <limits>

#include "base/error.h"
#include "data/dataset.h"

namespace shardfit {
namespace {

template <class T>
Bytes held_by(const std::vector<T>& items) {
  return {static_cast<int64_t>(items.capacity() * sizeof(T))};
}

}  // namespace

int32_t count_targets(std::span<const int32_t> labels) {
  return labels.empty() ? 0 : std::ssize(labels) - 1 - std::ranges::count(labels.subspan(1), kNoLabel);
}

void TokenRows::add(std::span<const int32_t> ids, std::span<const int32_t> labels, const std::string& file,
                    int64_t line) {
  SHARDFIT_ASSERT(ids.size() == labels.size() && std::ssize(ids) <= std::numeric_limits<int32_t>::max());
  if (files_.empty() || files_.back() != file) files_.push_back(file);
  append(ids, labels, line, std::ssize(files_) - 1);
}

void TokenRows::append(std::span<const int32_t> ids, std::span<const int32_t> labels, int64_t line, int32_t file) {
  places_.push_back({std::ssize(ids_), line, file});
  sizes_.push_back({static_cast<int32_t>(ids.size()), count_targets(labels)});
  ids_.insert(ids_.end(), ids.begin(), ids.end());
  labels_.insert(labels_.end(), labels.begin(), labels.end());
}

TokenRows TokenRows::select(const RowList& rows) const {
  int64_t tokens = 0;
  for (const int64_t row : rows) tokens += sizes_.at(row).tokens;
  TokenRows chosen;
  chosen.files_ = files_;
  chosen.ids_.reserve(tokens);
  chosen.labels_.reserve(tokens);
  chosen.sizes_.reserve(rows.size());
  chosen.places_.reserve(rows.size());
  for (const int64_t row : rows) chosen.append(ids(row), labels(row), places_[row].line, places_[row].file);
  return chosen;
}

std::span<const int32_t> TokenRows::ids(int64_t row) const {
  const int64_t first = places_.at(row).first_token;
  return std::span(ids_).subspan(first, sizes_[row].tokens);
}

std::span<const int32_t> TokenRows::labels(int64_t row) const {
  const int64_t first = places_.at(row).first_token;
  return std::span(labels_).subspan(first, sizes_[row].tokens);
}

std::string TokenRows::origin(int64_t row) const {
  const Place& place = places_.at(row);
  return fmt::format("{}:{}", files_[place.file], place.line);
}

Bytes TokenRows::memory() const {
  Bytes total = held_by(ids_) + held_by(labels_) + held_by(sizes_) + held_by(places_) + held_by(files_);
  for (const std::string& file : files_) total += Bytes{static_cast<int64_t>(file.capacity())};
  return total;
}

}  // namespace shardfit
