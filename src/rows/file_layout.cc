#include "rows/file_layout.h"

#include <fmt/core.h>

#include <algorithm>
#include <tuple>

#include "base/error.h"
#include "base/text.h"
#include "rows/json_value.h"
#include "tokenizer/unicode.h"

namespace shardfit {
namespace {

constexpr std::size_t kMostTitleLines = 20;
constexpr std::size_t kMostColumns = 1000;
constexpr std::size_t kRecordsSampled = 50;
constexpr std::string_view kSeparators = ",\t;|";

struct Line {
  std::size_t start;
  std::string_view text;  // Trimmed, and not empty.
};

std::vector<Line> first_lines(std::string_view head) {
  std::vector<Line> lines;
  for (std::size_t at = 0; at < head.size() && lines.size() <= kMostTitleLines;) {
    const std::size_t end = std::min(head.find('\n', at), head.size());
    if (const std::string_view text = trim(head.substr(at, end - at)); !text.empty()) lines.push_back({at, text});
    at = end + 1;
  }
  return lines;
}

bool opens_json_rows(std::string_view text) {
  text = trim(text);
  const std::string_view rest = trim(text.substr(1));
  if (text.front() == '{') return rest.find_first_of("\"'}") == 0;
  return text.front() == '[' && (rest.empty() || rest == "]" || rest.find_first_of("{\"") == 0);
}

std::string title_above(const std::vector<Line>& lines, std::size_t start) {
  for (const Line& line : lines) {
    if (line.start >= start) break;
    if (!is_comment_line(line.text) && !line.text.starts_with("sep=")) return std::string(line.text);
  }
  return "";
}

// Whether most of the records that `text` starts with have that many cells.
bool has_columns(std::string_view text, bool complete, TableStyle style, std::size_t columns) {
  std::size_t records = 0;
  std::size_t even = 0;
  while (!text.empty() && records < kRecordsSampled) {
    const std::optional<TableRecord> record = cut_record(text, complete, style);
    if (!record) break;
    text.remove_prefix(record->size);
    if (record->blank()) continue;
    ++records;
    even += record->cells.size() == columns ? 1 : 0;
  }
  return 3 * even >= 2 * records;
}

bool is_expected(const std::string& name, const ExpectedContent& expected) {
  return std::ranges::any_of(expected.fields, [&](const std::string& field) { return same_name(name, field); });
}

// Without those that go on with a quoted cell, whichever the separator is.
std::vector<Line> outside_quotes(const TextStream& stream, std::vector<Line> lines) {
  for (std::size_t at = 0; at < lines.size(); ++at) {
    const std::size_t start = lines[at].start;
    for (const char separator : kSeparators) {
      const auto record = cut_record(stream.window().substr(start), stream.complete(), {separator, true});
      const std::size_t end = start + (record ? record->size : 0);
      std::erase_if(lines, [&](const Line& line) { return line.start > start && line.start < end; });
    }
  }
  return lines;
}

// The header is the line and separator that give the most known names. Where the file could be prose, which also has
// such words between commas, the lines below must have its columns.
std::optional<FileLayout> find_table(const TextStream& stream, const std::vector<Line>& lines,
                                     const ExpectedContent& expected, bool may_be_prose) {
  const std::string_view head = stream.window();
  std::optional<FileLayout> best;
  std::tuple<int64_t, int64_t, int64_t> best_score;
  for (const Line& line : outside_quotes(stream, lines)) {
    for (const char separator : kSeparators) {
      const std::string_view text = head.substr(line.start);
      const std::optional<TableRecord> record = cut_record(text, stream.complete(), {separator, true});
      if (!record || record->cells.size() > kMostColumns) continue;
      const bool padded = line.text.find(std::string{separator, ' '}) != std::string_view::npos;
      FileLayout table{
          .kind = FileLayout::Kind::kTable, .start = line.start + record->size, .style = {separator, padded}};
      for (const std::string& cell : record->cells) table.header.emplace_back(trim(cell));
      const auto known =
          std::ranges::count_if(table.header, [&](const auto& name) { return is_expected(name, expected); });
      const std::tuple score(known, -static_cast<int64_t>(line.start), std::ssize(table.header));
      if (known == 0 || score <= best_score) continue;

      if (table.header.size() == 1) {
        if (may_be_prose && (line.start != lines.front().start || !same_name(table.header.front(), "text"))) continue;
        table.style = {'\n'};
      } else if (may_be_prose &&
                 !has_columns(head.substr(table.start), stream.complete(), table.style, table.header.size())) {
        continue;
      }
      table.title = title_above(lines, line.start);
      table.fenced = head.substr(0, line.start).find("```") != std::string_view::npos;
      best = std::move(table);
      best_score = score;
    }
  }
  return best;
}

void check_header(const Path& path, const std::vector<std::string>& header, const ExpectedContent& expected) {
  for (const std::string& name : header) {
    if (unicode::find_invalid(name) != std::string_view::npos) {
      throw UserError(fmt::format("{}: the header is not UTF-8. Save the file as UTF-8.", path.string()));
    }
    if (is_expected(name, expected) && std::ranges::count(header, name) > 1) {
      throw UserError(fmt::format("{}: two columns are named {}. Rename one.", path.string(), in_quotes(name)));
    }
  }
}

bool looks_tabular(const TextStream& stream, const Line& first) {
  return std::ranges::any_of(kSeparators, [&](char separator) {
    const std::string_view text = stream.window().substr(first.start);
    const std::optional<TableRecord> record = cut_record(text, stream.complete(), {separator});
    return record && record->cells.size() > 1 &&
           has_columns(text, stream.complete(), {separator}, record->cells.size());
  });
}

}  // namespace

bool is_comment_line(std::string_view line) {
  return line.starts_with("//") || line.starts_with('#') || line.starts_with("```");
}

FileLayout detect_layout(const TextStream& stream, const ExpectedContent& expected) {
  const std::string_view head = stream.window();
  const std::string name = stream.path().string();
  const std::vector<Line> lines = first_lines(head);
  if (lines.empty()) return {};
  const std::string extension = text_extension(stream.path());
  if (head.substr(0, 4096).find('\0') != std::string_view::npos) {
    throw UserError(fmt::format(
        "{}: this has zero bytes, so it is not text, or it is UTF-16 without a byte-order mark. Save the rows as JSON "
        "Lines or CSV, in UTF-8, or as Parquet.",
        name));
  }
  if (expected.by_position && extension == ".txt") return {.kind = FileLayout::Kind::kLines};
  const auto first = std::ranges::find_if(lines, [](const Line& line) { return !is_comment_line(line.text); });
  if (first != lines.end() && opens_json_rows(head.substr(first->start))) return {.start = first->start};

  const bool named_json = extension.ends_with("json") || extension == ".jsonl";
  const bool named_table = extension == ".csv" || extension == ".tsv";
  std::optional<FileLayout> table;
  if (named_table || !expected.by_position)
    table = find_table(stream, lines, expected, expected.plain_text && !named_table);
  if (table) {
    check_header(stream.path(), table->header, expected);
    return std::move(*table);
  }
  if (named_json || (!expected.plain_text && !named_table)) {
    // A line with a brace is a broken row sooner than a title, and is left for the parser to explain.
    for (const Line& line : lines) {
      if (line.text.starts_with('[') || line.text.find_first_of("{}") != std::string_view::npos) {
        return {.start = line.start, .title = title_above(lines, line.start)};
      }
    }
  }
  if (expected.plain_text && !(named_table && looks_tabular(stream, lines.front()))) {
    return {.kind = FileLayout::Kind::kLines};
  }
  throw UserError(fmt::format(
      "{}: this is not JSON, and none of its first lines is a header that names a known column, such as {} or {}. It "
      "starts with {}. If it is a table, add or rename the header, or map its names with \"columns\".{}",
      name, in_quotes(expected.fields.at(0)), in_quotes(expected.fields.at(1)), in_quotes(lines.front().text),
      expected.plain_text ? " If it is plain text, name it .txt."
                          : " Plain text is for pretraining: `stage: pt`, or `shardfit pt`."));
}

}  // namespace shardfit
