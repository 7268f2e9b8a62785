#include "rows/row_reader.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"
#include "rows/conversation.h"
#include "rows/json_value.h"
#include "rows/texts.h"
#include "tokenizer/unicode.h"

namespace shardfit {
namespace {

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";  // Files that were joined have one inside.

[[noreturn]] void refuse(const RawRow& row, const Path& file, const JsonFault& fault) {
  const std::string_view before = std::string_view(row.text).substr(0, fault.offset);
  const std::size_t newline = before.rfind('\n');
  const int64_t column = newline == std::string_view::npos ? row.column + before.size() : before.size() - newline;
  const std::string_view reason = fault.what();
  const bool encoding = reason.find("UTF-8") != std::string_view::npos;
  throw UserError(fmt::format("{}:{}:{}: the row that starts on line {} cannot be read as JSON: {}. {}", file.string(),
                              row.line + std::ranges::count(before, '\n'), column, row.line, reason,
                              encoding ? "Save the file as UTF-8." : "Correct the file at or just before that place."));
}

[[noreturn]] void refuse_size(const RawRow& row, const Path& file, FileLayout::Kind kind) {
  const char* remedy = kind == FileLayout::Kind::kTable ? " Look for a quote that is never closed." : "";
  if (kind == FileLayout::Kind::kJson) {
    remedy = " If it is an object around all the rows, keep only their list.";
    try {
      parse_data_json(row.text);
    } catch (const JsonFault& fault) {
      if (fault.offset < row.text.size()) refuse(row, file, fault);  // A missing bracket made the row run on.
    }
  }
  throw UserError(fmt::format("{}:{}:{}: this row is larger than {}, which is the limit. Shorten it.{}", file.string(),
                              row.line, row.column, format_bytes(kMaxRowSize), remedy));
}

void check_utf8(const std::string& text, const Path& file, int64_t line) {
  if (const std::size_t at = unicode::find_invalid(text); at != std::string_view::npos) {
    throw UserError(fmt::format(
        "{}:{}: the byte 0x{:02X} is not UTF-8, and the file does not say which encoding it is in. Save the "
        "file as UTF-8, or convert it, as in `iconv -f GBK -t UTF-8`.",
        file.string(), line, static_cast<unsigned char>(text[at])));
  }
}

// Whether the record has several lines, each with the header's number of cells if quotes meant nothing.
bool may_be_several(std::string_view text, const FileLayout& layout) {
  if (layout.header.size() < 2 || trim(text).find('\n') == std::string_view::npos) return false;
  const auto [separator, padded] = layout.style;
  std::size_t cells = 1;
  for (std::size_t at = 0; at <= text.size(); ++at) {
    if (at == text.size() || text[at] == '\n') {
      if (at > 0 && text[at - 1] != '\n' && cells != layout.header.size()) return false;
      cells = 1;
    } else if (text[at] == separator) {
      const bool is_punctuation = separator != '\t' && !padded && text.substr(at + 1).starts_with(' ');
      cells += is_punctuation ? 0 : 1;
    }
  }
  return true;
}

bool has_quoted_cell(std::string_view text, char separator) {
  return text.starts_with('"') || contains(text, std::string{separator, '"'});
}

Json text_row(Json text) {
  Json row;
  row["text"] = std::move(text);
  return row;
}

}  // namespace

RowReader::RowReader(const OpenFile& file, const ExpectedContent& expected)
    : stream_(file), by_position_(expected.by_position) {
  while (trim(stream_.window()).empty() && !stream_.complete()) {
    stream_.consume(stream_.window().size());
    stream_.extend();
  }
  layout_ = detect_layout(stream_, expected);
  if (!file.title.empty()) layout_.title = file.title;
  has_quotes_ = contains(stream_.window().substr(0, layout_.start), "\"");
  stream_.consume(layout_.start);
}

std::optional<RawRow> RowReader::next() {
  if (layout_.kind == FileLayout::Kind::kJson) return next_json();
  return layout_.kind == FileLayout::Kind::kTable ? next_record() : next_line();
}

Json RowReader::parse(const RawRow& row) const {
  const Path& file = stream_.path();
  if (layout_.kind == FileLayout::Kind::kLines) {
    check_utf8(row.text, file, row.line);
    return text_row(row.text);
  }
  if (layout_.kind == FileLayout::Kind::kJson) {
    try {
      Json value = parse_loose_json(row.text);
      if (value.is_string()) return text_row(std::move(value));
      return value;
    } catch (const JsonFault& fault) {
      refuse(row, file, fault);
    }
  }
  const char separator = layout_.style.separator;
  if (row.record.stray_quote && separator != '\t' && separator != '\n') {
    throw BadRow("a quote inside a quoted cell is not doubled");
  }
  JsonMembers members;
  const std::vector<std::string>& header = layout_.header;
  for (std::size_t i = 0; i < row.record.cells.size(); ++i) {
    const std::string& cell = row.record.cells[i];
    check_utf8(cell, file, row.line);
    if (i < header.size() && !header[i].empty()) {
      members.emplace_back(header[i], cell);
    } else if (i + 1 >= header.size() && !trim(cell).empty()) {
      throw BadRow("there are more cells than the header names; a cell with a separator in it needs quotes");
    }
  }
  return object_of(std::move(members));
}

// The window holds the start of a row, and no more than that row.
bool RowReader::extend_row() {
  if (std::ssize(stream_.window()) > kMaxRowSize.count) take(stream_.window().size());
  return stream_.extend();
}

RawRow RowReader::take(std::size_t bytes) {
  RawRow row{
      .text = std::string(stream_.window().substr(0, bytes)), .line = stream_.line(), .column = stream_.column()};
  if (row.size() > kMaxRowSize) refuse_size(row, stream_.path(), layout_.kind);
  stream_.consume(bytes);
  return row;
}

// Where rows go by position, a blank line above `row` would shift it and all that follow.
void RowReader::check_place(const RawRow& row, int64_t due_line) const {
  if (!by_position_ || row.line == due_line) return;
  throw UserError(fmt::format(
      "{}:{}: this line is blank. It would get no vector, and the vectors after it would not be numbered as the lines "
      "are. Remove the blank lines, as with `grep '[^[:space:]]'`.",
      stream_.path().string(), due_line));
}

std::optional<RawRow> RowReader::next_line() {
  while (!stream_.window().empty() || !stream_.complete()) {
    const std::size_t end = stream_.window().find('\n');
    if (end == std::string_view::npos && extend_row()) continue;
    RawRow row = take(end);
    stream_.consume(1);
    if (trim(row.text).empty()) continue;
    check_place(row, ++lines_taken_);
    return row;
  }
  return std::nullopt;
}

std::optional<RawRow> RowReader::next_record() {
  const int64_t first_line = stream_.line();
  while (!stream_.window().empty() || !stream_.complete()) {
    std::optional<TableRecord> record = cut_record(stream_.window(), stream_.complete(), layout_.style);
    if (!record) {
      if (extend_row()) continue;
      throw UserError(fmt::format("{}:{}: a quote in this row is never closed. Close it, or double it if it is text.",
                                  stream_.path().string(), stream_.line()));
    }
    RawRow row = take(record->size);
    const std::string_view text = trim(row.text);
    if (text.empty() || (text == "```" && (layout_.fenced || !by_position_))) continue;
    if (!by_position_ && (record->blank() || record->cells == layout_.header)) continue;
    if (layout_.header.size() == 1) check_place(row, first_line);  // A blank line is then an empty cell.
    row.may_be_several = may_be_several(row.text, layout_);
    row.follows_quotes = has_quotes_;
    has_quotes_ |= has_quoted_cell(row.text, layout_.style.separator) && !record->stray_quote;
    row.text.clear();
    row.record = std::move(*record);
    return row;
  }
  return std::nullopt;
}

int RowReader::skip_space() {
  while (true) {
    stream_.consume(stream_.window().find_first_not_of(" \n\t"));
    const std::string_view rest = stream_.window();
    if (rest.size() < kByteOrderMark.size() && stream_.extend()) continue;
    if (rest.starts_with(kByteOrderMark)) {
      stream_.consume(kByteOrderMark.size());
    } else if (is_comment_line(rest)) {
      const std::size_t end = rest.find('\n');
      if (end != std::string_view::npos || !extend_row()) stream_.consume(end);
    } else {
      return rest.empty() ? kEnd : static_cast<unsigned char>(rest.front());
    }
  }
}

void RowReader::expected(std::string_view what) {
  const int byte = skip_space();
  const std::string found = byte == kEnd   ? "the end of the file"
                            : byte >= 0x80 ? fmt::format("the byte 0x{:02X}", byte)
                                           : in_quotes(stream_.window().substr(0, 1));
  throw UserError(
      fmt::format("{}:{}:{}: expected {}, but found {}. Correct the file at or just before that place: it must hold "
                  "one JSON array of objects, or one object on each line.",
                  stream_.path().string(), stream_.line(), stream_.column(), what, found));
}

std::optional<RawRow> RowReader::next_json() {
  int byte = skip_space();
  if (state_ == State::kStart) {
    state_ = byte == '[' ? State::kInArray : State::kInSequence;
    if (byte == '[') stream_.consume(1);
  } else if (state_ != State::kAfterArray && byte == ',') {
    stream_.consume(1);
  } else if (state_ == State::kInArray && byte != ']') {
    expected("a comma or the closing ]");
  }
  byte = skip_space();
  if (state_ == State::kInArray && byte == ']') {
    state_ = State::kAfterArray;
    stream_.consume(1);
    byte = skip_space();
  }
  if (byte == kEnd && state_ != State::kInArray) return std::nullopt;
  if (state_ == State::kAfterArray) expected("nothing after the closing ]");
  if (byte != '{' && (byte != '"' || state_ != State::kInArray)) expected("the { that starts a row");
  return read_value();
}

RawRow RowReader::read_value() {
  std::size_t size = size_of_json_value(stream_.window());
  while (size == std::string_view::npos && extend_row()) size = size_of_json_value(stream_.window());
  return take(size);
}

}  // namespace shardfit
