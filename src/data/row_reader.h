// Cuts a file of JSON objects into rows without parsing them, so that other threads can. Whatever the file's name,
// it may hold one array of objects, or objects one after another as in JSON Lines.
#pragma once

#include <optional>
#include <string>

#include "base/files.h"
#include "base/json.h"

namespace shardfit {

constexpr Bytes kMaxRowSize = mib(16);

struct RawRow {
  std::string text;
  int64_t line = 0;  // Where it starts, from 1. Columns count bytes.
  int64_t column = 0;
};

// Throws UserError with file, line and column.
Json parse_row(const RawRow& row, const Path& file);

// Holds one row and one block of the file at a time.
class RowReader {
 public:
  explicit RowReader(const Path& path);  // Throws UserError.

  // Empty at the end. Throws UserError for what is wrong between rows; what is wrong inside one is left to parse_row.
  std::optional<RawRow> next();

 private:
  static constexpr int kEnd = -1;
  enum class State { kStart, kInArray, kAfterArray, kInLines };

  int peek();
  void advance();
  int skip_space();  // Returns the byte that follows.
  RawRow read_object();
  [[noreturn]] void expected(std::string_view what);

  File file_;
  Bytes size_;
  Bytes loaded_;
  std::string block_;
  std::size_t at_ = 0;  // In block_.
  int64_t line_ = 1;
  int64_t column_ = 1;
  State state_ = State::kStart;
};

}  // namespace shardfit
