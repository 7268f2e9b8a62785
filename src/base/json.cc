#include "base/json.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_text.h"
#include "base/text_decoder.h"

namespace shardfit {

void throw_json_error(std::string_view text, const std::string& source, std::size_t byte, std::string_view reason) {
  const std::string_view before = text.substr(0, byte == 0 ? 0 : byte - 1);
  const std::size_t column = before.size() - (before.rfind('\n') + 1) + 1;
  throw UserError(fmt::format("{}:{}:{}: this is not valid JSON: {}. Correct the file at or just before that place.",
                              source, std::ranges::count(before, '\n') + 1, column, json_error_cause(reason)));
}

Json parse_json(std::string_view text, const std::string& source) {
  try {
    return parse_json_text(text, {.comments = true, .few_keys = true});
  } catch (const JsonFault& fault) {
    if (fault.is_limit)
      throw UserError(fmt::format("{}: {}. Check that this is the right file.", source, fault.what()));
    throw_json_error(text, source, fault.offset + 1, fault.what());
  }
}

Json read_json_object(const Path& path) {
  Json value = parse_json(read_decoded(path, mib(16)), path.string());
  if (!value.is_object()) {
    throw UserError(
        fmt::format("{}: expected a JSON object ({{...}}), but found {}. Check that this is the right file.",
                    path.string(), value.type_name()));
  }
  return value;
}

void write_json(const Path& path, const Json& value) {
  write_file(path, value.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + "\n");
}

}  // namespace shardfit
