// A file of text as UTF-8 with "\n" for every kind of line end, read a block at a time.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "base/files.h"
#include "base/text_decoder.h"

namespace shardfit {

constexpr Bytes kTextBlockSize{256 << 10};

struct OpenFile {
  Path name;
  std::function<std::string()> read;  // The next bytes. Empty at the end.
  std::string title;                  // What stood above the rows, if it has been taken off.
};

class TextStream {
 public:
  // Reads the first block. A byte-order mark declares UTF-16 or UTF-32; UTF-8 is passed on unchecked. Throws
  // UserError, with a way to convert it, for a file that is known not to be text.
  explicit TextStream(OpenFile file);

  // What has been read and not yet consumed. Valid until extend().
  std::string_view window() const { return std::string_view(text_).substr(at_); }
  bool complete() const { return complete_; }  // Whether the window reaches the end of the file.

  // Reads at least as much again, so that scanning the window afresh each time stays linear. False at the end.
  bool extend();
  void consume(std::size_t bytes);

  const Path& path() const { return file_.name; }
  int64_t line() const { return line_; }  // Of the window's start, from 1. Columns count bytes.
  int64_t column() const { return column_; }

 private:
  void append_with_plain_line_ends(std::string_view text);

  OpenFile file_;
  bool started_ = false;
  bool complete_ = false;
  TextDecoder decoder_;
  bool after_return_ = false;
  std::string text_;
  std::size_t at_ = 0;
  int64_t line_ = 1;
  int64_t column_ = 1;
};

std::string text_extension(const Path& path);  // In lower case. ".csv" for rows.csv.gz too.

// Whether its name is that of a compressed file, a table that is not text, or a workbook.
bool is_binary_format(const Path& path);

void append_utf8(char32_t code, std::string& text);

}  // namespace shardfit
