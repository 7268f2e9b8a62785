// Gives a rank its rows' pixels. Threads of its own have Python processes decode the images ahead of their use.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "dataset/dataset.h"

namespace shardfit {

// Fills in what loading the data set's images takes: `decoders`, `decoded_ahead` and `decoding`.
void plan_decoding(Dataset& dataset);

// Invariant: it holds at most dataset.decoding, its processes included. Without images it starts nothing.
//
// One thread uses it. It is made after the fork, and the data set outlives it.
class ImageLoader {
 public:
  ImageLoader(const Dataset& dataset, const DataSettings& settings);
  ~ImageLoader();

  // Images are decoded in the order of these calls, as far ahead as there is room.
  void expect(const TokenRows& rows, int64_t row);
  void forget();

  // Waits for the row's images, and writes them end to end, each as [height, width, 3]. The row need not have been
  // expected. Throws RunError if a file has changed since it was measured.
  void take(const TokenRows& rows, int64_t row, std::span<std::uint8_t> rgb);

 private:
  class Queue;
  std::unique_ptr<Queue> queue_;
};

}  // namespace shardfit
