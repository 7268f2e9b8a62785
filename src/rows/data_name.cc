#include "rows/data_name.h"

#include <algorithm>

#include "base/text.h"
#include "config/value.h"

namespace shardfit {

DataName parse_data_name(const std::string& written, const std::function<bool(const std::string&)>& is_known) {
  DataName parsed;
  Location& location = parsed.location;
  std::string& name = location.name = written;
  for (const std::string_view prefix : {"hf::", "ms::", "hf://datasets/", "hf://"}) {
    if (location.hub || !lower(name).starts_with(prefix) || is_known(name)) continue;
    location.hub = prefix == "ms::" ? Hub::kModelScope : Hub::kHuggingFace;
    name.erase(0, prefix.size());
  }
  const auto take_after = [&](char mark) -> std::optional<std::string> {
    const std::size_t at = name.rfind(mark);
    if (at == std::string::npos || is_known(name)) return std::nullopt;
    std::string rest = name.substr(at + 1);
    name.resize(at);
    return rest;
  };
  parsed.samples = take_after('#');
  location.split = take_after('@').value_or("");
  location.subsets = split_list(take_after(':').value_or(""), '/');
  return parsed;
}

bool looks_like_hub_id(const std::string& name) {
  const Path path = name;
  return std::ranges::count(name, '/') == 1 && name.find_first_of("./~") != 0 && path.has_filename() &&
         !is_there(path.parent_path()) &&
         !config::is_one_of(lower(path.extension().string()),
                            ".json .jsonl .csv .tsv .txt .parquet .arrow .xlsx .xls .gz .zst .bz2 .xz .zip");
}

}  // namespace shardfit
