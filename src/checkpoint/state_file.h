// The optimizer's part of a checkpoint: a safetensors file for each rank, of flat fp32 pieces. A piece is named
// "<array>/<tensor>@<first element>", which says nothing of the layout, so that any other layout can read it.
#pragma once

#include <exception>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/manifest.h"
#include "dataset/checksum.h"

namespace shardfit {

constexpr std::string_view kMasters = "masters";  // Absent where the model's own files are fp32.
constexpr std::string_view kFirstMoments = "first_moments";
constexpr std::string_view kSecondMoments = "second_moments";

// Elements of one tensor, in row-major order.
struct StatePiece {
  std::string array;
  std::string tensor;
  int64_t first = 0;
  int64_t elements = 0;
};

std::string state_file_name(int rank);  // Within the checkpoint.

class StateWriter {
 public:
  // Throws RunError.
  StateWriter(const Path& checkpoint, int rank, const std::vector<StatePiece>& pieces);

  // The pieces' values, in order. A failure waits for finish(), so that the caller's queued work runs to its end.
  void append(std::span<const float> values) noexcept;

  // Returns once the file is on disk. Throws RunError.
  CheckedFile finish();

 private:
  void write(std::span<const std::byte> bytes);

  std::string name_;
  File file_;
  Checksum checksum_;
  Bytes written_;
  Bytes expected_;
  std::exception_ptr failure_;
};

class StateReader {
 public:
  // Reads headers only, and remembers the pieces that are `wanted`. Throws UserError.
  StateReader(const Path& checkpoint, const Manifest& manifest, const std::function<bool(const StatePiece&)>& wanted);

  // Throws UserError if the files lack any of these elements.
  void read(std::string_view array, const std::string& tensor, int64_t first, std::span<float> into) const;

 private:
  struct Place {
    std::size_t file;
    Bytes offset;
    int64_t elements;
  };

  Path checkpoint_;
  std::vector<Path> files_;
  std::map<std::pair<std::string, std::string>, std::map<int64_t, Place>> places_;  // By array, tensor, first element.
};

}  // namespace shardfit
