#include "data/row_reader.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"
#include "data/json_value.h"

namespace shardfit {
namespace {

constexpr Bytes kBlockSize{256 << 10};
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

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

[[noreturn]] void refuse_size(const RawRow& row, const Path& file) {
  try {
    parse_data_json(row.text);
  } catch (const JsonFault& fault) {
    if (fault.offset < row.text.size()) refuse(row, file, fault);  // A missing bracket made the row run on.
  }
  throw UserError(
      fmt::format("{}:{}:{}: this row is larger than {}, which is the limit. Shorten it. If it is an object around all "
                  "the rows, keep only their list.",
                  file.string(), row.line, row.column, format_bytes(kMaxRowSize)));
}

}  // namespace

Json parse_row(const RawRow& row, const Path& file) {
  try {
    return parse_data_json(row.text);
  } catch (const JsonFault& fault) {
    refuse(row, file, fault);
  }
}

RowReader::RowReader(const Path& path) : file_(File::open_for_reading(path)), size_(file_.size()) {
  peek();
  if (block_.starts_with(kByteOrderMark)) at_ = kByteOrderMark.size();
  if (block_.starts_with("\xFF\xFE") || block_.starts_with("\xFE\xFF") ||
      block_.substr(0, 2).find('\0') != std::string::npos) {
    throw UserError(fmt::format("{}: this is UTF-16, or not text at all. Save it as UTF-8.", path.string()));
  }
  if (block_.starts_with("version https://git-lfs")) {
    throw UserError(fmt::format("{}: this is a Git LFS pointer, not the data. Run `git lfs pull`.", path.string()));
  }
}

int RowReader::peek() {
  if (at_ == block_.size()) {
    const Bytes size = std::min(kBlockSize, size_ - loaded_);
    if (size.count == 0) return kEnd;
    block_.resize(size.count);
    file_.read_at(loaded_, block_.data(), size);
    loaded_ += size;
    at_ = 0;
  }
  return static_cast<unsigned char>(block_[at_]);
}

void RowReader::advance() {
  ++column_;
  if (block_[at_++] == '\n') {
    ++line_;
    column_ = 1;
  }
}

int RowReader::skip_space() {
  int byte = peek();
  for (; byte == ' ' || byte == '\n' || byte == '\r' || byte == '\t'; byte = peek()) advance();
  return byte;
}

void RowReader::expected(std::string_view what) {
  const int byte = peek();
  const std::string found = byte == kEnd   ? "the end of the file"
                            : byte >= 0x80 ? fmt::format("the byte 0x{:02X}", byte)
                                           : in_quotes(block_.substr(at_, 1));
  throw UserError(
      fmt::format("{}:{}:{}: expected {}, but found {}. Correct the file at or just before that place: it must hold "
                  "one JSON array of objects, or one object on each line.",
                  file_.path().string(), line_, column_, what, found));
}

std::optional<RawRow> RowReader::next() {
  int byte = skip_space();
  if (state_ == State::kStart && byte != '[') state_ = State::kInLines;
  if (state_ == State::kInLines) return byte == kEnd ? std::nullopt : std::optional(read_object());

  if (state_ == State::kStart) {
    state_ = State::kInArray;
    advance();
    if (skip_space() != ']') return read_object();
    byte = ']';
  }
  if (state_ == State::kInArray) {
    if (byte != ',' && byte != ']') expected("a comma or the closing ]");
    advance();
    if (skip_space() == ']' && byte == ',') expected("another row after the comma");
    if (byte == ',') return read_object();
    state_ = State::kAfterArray;
  }
  if (peek() != kEnd) expected("nothing after the closing ]");
  return std::nullopt;
}

RawRow RowReader::read_object() {
  if (peek() != '{') expected("the { that starts a row");
  RawRow row{.line = line_, .column = column_};
  int64_t depth = 0;
  bool in_string = false;
  bool escaped = false;
  for (int byte = peek(); byte != kEnd; byte = peek()) {
    if (std::ssize(row.text) == kMaxRowSize.count) refuse_size(row, file_.path());
    row.text += static_cast<char>(byte);
    advance();
    if (in_string) {
      if (byte == '\n') break;  // A quote is missing, and the brackets that follow mean nothing.
      in_string = escaped || byte != '"';
      escaped = !escaped && byte == '\\';
    } else if (byte == '"') {
      in_string = true;
    } else if (byte == '{' || byte == '[') {
      ++depth;
    } else if ((byte == '}' || byte == ']') && --depth == 0) {
      break;
    }
  }
  return row;
}

}  // namespace shardfit
