// The optimizer's part of a checkpoint: a safetensors file for each rank, of flat pieces. A piece is named
// "<array>/<tensor>@<first entry>", which says nothing of the layout, so that any other layout can read it.
#pragma once

#include <exception>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/format.h"
#include "checkpoint/manifest.h"
#include "dataset/checksum.h"

namespace shardfit {

// What a checkpoint may hold of a tensor, in row-major order.
struct StateArray {
  std::string_view name;
  std::string_view type = "F32";
  int64_t numbers = 1;  // Of one entry.
  Bytes entry{4};
  int64_t elements = 1;  // That one entry stands for.

  friend bool operator==(const StateArray&, const StateArray&) = default;
};

constexpr StateArray kMasters{"masters"};  // Absent where the model's own files are fp32.
constexpr StateArray kFirstMoments{"first_moments"};
constexpr StateArray kSecondMoments{"second_moments"};
// 8-bit moments take the place of those two. An entry is for the first moment and then the second.
constexpr StateArray kMomentScalePairs{"moment_scales", "F32", 2, {8}, kByteBlock};
constexpr StateArray kMomentCodePairs{"moment_codes", "U8", 2, {2}};

struct StatePiece {
  StateArray array;
  std::string tensor;
  int64_t first = 0;
  int64_t entries = 0;
};

std::string state_file_name(int rank);  // Within the checkpoint.

class StateWriter {
 public:
  // Throws RunError.
  StateWriter(const Path& checkpoint, int rank, const std::vector<StatePiece>& pieces);

  // The pieces' values, in order. A failure waits for finish(), so that the caller's queued work runs to its end.
  void append(std::span<const std::byte> values) noexcept;
  void append(std::span<const float> values) noexcept { append(std::as_bytes(values)); }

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

  bool holds(const StateArray& array, const std::string& tensor, int64_t entry) const {
    return find(array, tensor, entry) != nullptr;
  }

  // The entries from `first` on. Throws UserError if the files lack any of them.
  void read(const StateArray& array, const std::string& tensor, int64_t first, std::span<std::byte> into) const;
  void read(const StateArray& array, const std::string& tensor, int64_t first, std::span<float> into) const {
    read(array, tensor, first, std::as_writable_bytes(into));
  }

 private:
  struct Place {
    std::size_t file;
    Bytes offset;
    int64_t first;
    int64_t entries;
  };

  const Place* find(const StateArray& array, const std::string& tensor, int64_t entry) const;

  Path checkpoint_;
  std::vector<Path> files_;
  std::map<std::pair<std::string_view, std::string>, std::map<int64_t, Place>>
      places_;  // By array, tensor, first entry.
};

}  // namespace shardfit
