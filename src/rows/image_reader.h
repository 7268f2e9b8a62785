// Measuring and decoding images, with Pillow in the companion (python/shardfit/_companion/images.py).
#pragma once

#include <memory>
#include <mutex>
#include <semaphore>
#include <span>
#include <string>
#include <vector>

#include "base/json.h"
#include "base/units.h"

namespace shardfit {

class Companion;

constexpr Bytes kImageProcessMemory = mib(24);  // Of one process that holds no image.

// Stored as it is in a token file.
struct ImageFacts {
  int32_t width = 0;  // Upright.
  int32_t height = 0;
  std::uint64_t digest = 0;  // Of its bytes.
  int64_t stamp = 0;         // As image_stamp() gave it.
  Bytes decoding;            // The most memory that it takes until it is first resized.
};

// So is this.
struct ImageResize {
  static constexpr int32_t kBilinear = 2;  // Pillow's numbers.
  static constexpr int32_t kBicubic = 3;

  int32_t width = 0;
  int32_t height = 0;
  int32_t filter = kBicubic;

  int64_t area() const { return int64_t{width} * height; }
};

// Any number of threads may use it at once. It starts a process for each, up to a few, and ends them with its own life.
// The functions take a source (rows/image_source.h), and throw a UserError that names it.
class ImageReader {
 public:
  ImageReader();
  ~ImageReader();

  void start() const;  // A process, so that the first image need not wait for one.

  std::string fetch(const std::string& address) const;  // Returns a source that holds the bytes.
  ImageFacts measure(const std::string& source) const;

  // 8-bit RGB, [height, width, 3] of the last step.
  std::string pixels(const std::string& source, const ImageFacts& facts, std::span<const ImageResize> steps) const;

 private:
  static constexpr int kMostProcesses = 16;

  Json call(const char* function, const Json& arguments, const std::string& source) const;

  mutable std::counting_semaphore<kMostProcesses> turns_{kMostProcesses};
  mutable std::mutex mutex_;
  mutable std::vector<std::unique_ptr<Companion>> idle_;
};

}  // namespace shardfit
