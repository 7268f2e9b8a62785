// Cuts a data file into rows without parsing them, so that other threads can. Whatever its name, it may hold a JSON
// array, JSON objects one after another, a table with a header, or a text on each line.
#pragma once

#include <optional>
#include <string>

#include "base/json.h"
#include "rows/file_layout.h"

namespace shardfit {

constexpr Bytes kMaxRowSize = mib(16);

struct RawRow {
  std::string text;    // Of JSON or a line.
  TableRecord record;  // Of a table.
  int64_t line = 0;    // Where it starts, from 1. Columns count bytes.
  int64_t column = 0;
  bool may_be_several = false;  // A quoted cell spans lines that each look like a record.
  bool follows_quotes = false;  // An earlier record has a quoted cell, so this one's quotes are hardly text.

  Bytes size() const { return {static_cast<int64_t>(text.size() + record.size)}; }
};

// Holds one row and one block of the file at a time.
class RowReader {
 public:
  RowReader(const OpenFile& file, const ExpectedContent& expected);  // Throws UserError.

  const FileLayout& layout() const { return layout_; }

  // Empty at the end. Throws UserError for what is wrong between rows; what is wrong inside one is left to parse().
  std::optional<RawRow> next();

  // An object; a plain text is its field "text". Throws UserError with file and line, or BadRow for a record that does
  // not fit the header. May be called from any thread.
  Json parse(const RawRow& row) const;

 private:
  static constexpr int kEnd = -1;
  enum class State { kStart, kInArray, kAfterArray, kInSequence };

  std::optional<RawRow> next_json();
  std::optional<RawRow> next_record();
  std::optional<RawRow> next_line();
  int skip_space();  // And comments. Returns the byte that follows.
  RawRow read_value();
  RawRow take(std::size_t bytes);
  bool extend_row();
  void check_place(const RawRow& row, int64_t due_line) const;
  [[noreturn]] void expected(std::string_view what);

  TextStream stream_;
  FileLayout layout_;
  bool by_position_;
  State state_ = State::kStart;
  int64_t lines_taken_ = 0;  // The rows so far, of a file of lines.
  bool has_quotes_ = false;  // In the header or the records so far.
};

}  // namespace shardfit
