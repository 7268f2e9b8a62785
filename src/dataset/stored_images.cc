#include "dataset/stored_images.h"

#include <sys/mman.h>
#include <unistd.h>

#include "dataset/token_file.h"
#include "rows/image_source.h"

namespace shardfit {
namespace {

constexpr int64_t kCountSize = sizeof(int64_t);  // Also the alignment.
constexpr int64_t kStoredImageSize = sizeof(StoredImage);
static_assert(std::has_unique_object_representations_v<StoredImage>, "Padding would put stray bytes into the file.");

Bytes start_of_images(const RowPlace& place) {
  const int64_t lists = 1 + place.has_labels + place.has_weights;
  return {round_up((place.first_token + lists * place.size.tokens) * int64_t{sizeof(int32_t)}, kCountSize)};
}

void align_for_images(Spool& file) {
  while (file.size().count % kCountSize != 0) file.append_one('\0');
}

}  // namespace

// The pages that held an image's bytes are given back, or a process would end up with the whole data set resident.
std::string StoredImage::source() const {
  const char* start = reinterpret_cast<const char*>(this) + source_distance;
  std::string copy(start, source_size);
  const int64_t page = sysconf(_SC_PAGESIZE);
  const auto before = static_cast<int64_t>(reinterpret_cast<std::uintptr_t>(start) % page);
  if (source_size > page) madvise(const_cast<char*>(start) - before, before + source_size, MADV_DONTNEED);
  return copy;
}

void write_images(Spool& file, const std::vector<RowImage>& images) {
  if (images.empty()) return;
  align_for_images(file);
  file.append_one<int64_t>(std::ssize(images));
  int64_t distance = kStoredImageSize * std::ssize(images);
  for (const RowImage& image : images) {
    file.append_one(StoredImage{image.record, distance, std::ssize(image.source)});
    distance += std::ssize(image.source) - kStoredImageSize;
  }
  for (const RowImage& image : images) file.append(std::span(image.source.data(), image.source.size()));
  align_for_images(file);
}

std::vector<RowImage> read_images(const File& file, const RowPlace& place) {
  if (place.size.patches == 0) return {};
  Bytes at = start_of_images(place);
  int64_t count = 0;
  file.read_at(at, &count, {kCountSize});
  at += {kCountSize};
  std::vector<RowImage> images(count);
  for (RowImage& image : images) {
    StoredImage stored;
    file.read_at(at, &stored, {kStoredImageSize});
    image = {stored.record, std::string(stored.source_size, '\0')};
    file.read_at(at + Bytes{stored.source_distance}, image.source.data(), {stored.source_size});
    at += {kStoredImageSize};
  }
  return images;
}

std::span<const StoredImage> view_images(const Mapping& file, const RowPlace& place) {
  if (place.size.patches == 0) return {};
  const int64_t* count = &file.as<int64_t>()[start_of_images(place).count / kCountSize];
  return {reinterpret_cast<const StoredImage*>(count + 1), static_cast<std::size_t>(*count)};
}

bool has_stale_images(const Dataset& dataset) {
  for (const TokenRows* rows : {&dataset.train, &dataset.evaluation}) {
    for (int64_t row = 0; row < rows->count(); ++row) {
      for (const StoredImage& image : rows->stored_images(row)) {
        const int64_t stamp = image.record.facts.stamp;
        if (stamp != 0 && image_stamp(image.source()) != stamp) return true;
      }
    }
  }
  return false;
}

}  // namespace shardfit
