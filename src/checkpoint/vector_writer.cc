#include "checkpoint/vector_writer.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "base/error.h"
#include "base/text.h"

namespace shardfit {
namespace {

constexpr std::size_t kFlushBytes = 1 << 18;

File create_beside(const Path& path) {
  std::error_code ignored;  // Creating the file reports whatever is wrong with its folder.
  std::filesystem::create_directories(path.parent_path(), ignored);
  return File::create(fmt::format("{}.{}.partial", path.string(), getpid()));
}

// Version 1.0: a magic string, the length of the rest, and a Python dict, padded to a multiple of 64 bytes.
std::string numpy_header(int64_t rows, int64_t width) {
  constexpr int64_t kPreamble = 10;
  std::string dict = fmt::format("{{'descr': '<f4', 'fortran_order': False, 'shape': ({}, {})}}", rows, width);
  dict.resize(round_up(kPreamble + std::ssize(dict) + 1, 64) - kPreamble - 1, ' ');
  dict += '\n';
  return std::string("\x93NUMPY") + std::string{1, 0, static_cast<char>(dict.size()), 0} + dict;
}

}  // namespace

VectorWriter::VectorWriter(Path path, int64_t rows, int64_t width)
    : path_(std::move(path)),
      partial_(create_beside(path_)),
      rows_(rows),
      width_(width),
      numpy_(lower(path_.extension().string()) == ".npy") {
  if (numpy_) pending_ = numpy_header(rows, width);
}

VectorWriter::~VectorWriter() {
  std::error_code absent;
  std::filesystem::remove(partial_.path(), absent);
}

void VectorWriter::write(int64_t row, const float* values) {
  SHARDFIT_ASSERT(row == next_row_ && row < rows_);
  ++next_row_;
  const std::span vector(values, width_);
  if (!std::ranges::all_of(vector, [](float value) { return std::isfinite(value); })) {
    throw RunError(fmt::format("the vector of text {} is not finite, so {} was not written. Check the model's weights.",
                               with_commas(row + 1), path_.string()));
  }
  if (numpy_) {
    pending_.append(reinterpret_cast<const char*>(values), vector.size_bytes());
  } else {
    pending_ += fmt::format("[{}]\n", fmt::join(vector, ", "));
  }
  if (pending_.size() >= kFlushBytes) flush();
}

void VectorWriter::flush() {
  partial_.write_at(written_, pending_.data(), {std::ssize(pending_)});
  written_ += {std::ssize(pending_)};
  pending_.clear();
}

void VectorWriter::commit() {
  SHARDFIT_ASSERT(next_row_ == rows_);
  flush();
  partial_.sync();
  if (rename(partial_.path().c_str(), path_.c_str()) != 0) {
    throw RunError(fmt::format("{}: cannot be written: {}. Choose another file.", path_.string(), system_error_text()));
  }
}

}  // namespace shardfit
