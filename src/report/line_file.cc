#include "report/line_file.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "checkpoint/own_files.h"
#include "report/python_json.h"

namespace shardfit {
namespace {

using nlohmann::json;

std::ifstream open_earlier(const Path& path, const Path& checkpoint) {
  if (checkpoint.empty()) return {};
  for (const Path& file : {checkpoint / path.filename(), checkpoint / ".." / path.filename(), path}) {
    std::error_code ignored;
    if (is_regular_file(file, ignored)) return std::ifstream(file);
  }
  return {};
}

File create(const Path& path) {
  OwnFiles(path.parent_path()).claim({path.filename()}, OwnFiles::Part::kLogs);
  write_file(path, "");  // Leaves an earlier file to whoever has it open.
  return File::create(path);
}

bool same_event(const json& line, const json& record) {
  return line.is_object() && std::ranges::all_of(std::array{"epoch", "loss", "eval_loss", "skipped"}, [&](auto key) {
           return line.value(key, json()) == record.value(key, json());
         });
}

}  // namespace

LineFile::LineFile(const Path& path, const Path& checkpoint)
    : earlier_(open_earlier(path, checkpoint)), file_(create(path)) {}

void LineFile::append(std::string line) {
  line += '\n';
  file_.append(line);
}

void LineFile::restore(const json& record, std::string rebuilt) {
  std::string line;
  const bool kept = std::getline(earlier_, line) && same_event(parse_record(line), record);
  append(kept ? std::move(line) : std::move(rebuilt));
}

}  // namespace shardfit
