// Tells from its start how a data file is laid out. The extension only settles what the content leaves open.
#pragma once

#include <string>
#include <vector>

#include "rows/table_record.h"
#include "rows/text_stream.h"

namespace shardfit {

// What the job can use.
struct ExpectedContent {
  std::vector<std::string> fields;  // A table's header names at least one of these, in any case.
  bool plain_text = false;

  // Results are matched to the file by position, so nothing is guessed away: a .txt is lines, only a .csv or .tsv is a
  // table, and its empty records and those that equal the header are rows.
  bool by_position = false;
};

struct FileLayout {
  enum class Kind { kJson, kTable, kLines };
  Kind kind = Kind::kJson;
  std::size_t start = 0;  // Of the first row.
  std::string title;      // The first line above the rows, unless it is a header, a comment or a code fence.

  TableStyle style;
  std::vector<std::string> header;  // Trimmed.
  bool fenced = false;              // A code fence opens above the header.
};

// Looks at the stream's window. Throws UserError if the file is none of these, or could be two.
FileLayout detect_layout(const TextStream& stream, const ExpectedContent& expected);

// A line that opens with // or #, or a Markdown code fence.
bool is_comment_line(std::string_view line);

}  // namespace shardfit
