#include "base/json.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"

namespace shardfit {

void throw_json_error(std::string_view text, const std::string& source, std::size_t byte, std::string_view reason) {
  const std::string_view before = text.substr(0, byte == 0 ? 0 : byte - 1);
  const std::size_t column = before.size() - (before.rfind('\n') + 1) + 1;
  // nlohmann's text is "[id] parse error at ...: syntax error while ... - the cause; last read: <any bytes>".
  reason = reason.substr(0, reason.find("; last read"));
  if (const std::size_t dash = reason.find(" - "); dash != std::string_view::npos) reason.remove_prefix(dash + 3);
  throw UserError(fmt::format("{}:{}:{}: this is not valid JSON: {}. Correct the file at or just before that place.",
                              source, std::ranges::count(before, '\n') + 1, column, reason));
}

Json parse_json(std::string_view text, const std::string& source) {
  constexpr int kMaxKeys = 100'000;           // In one object. Reading it takes the square of their number.
  std::array<int, kMaxJsonDepth + 2> keys{};  // Of the open object at each depth.
  const auto limit = [&](int depth, Json::parse_event_t event, Json& /*value*/) {
    if (depth > kMaxJsonDepth) {
      throw UserError(fmt::format("{}: values are nested more than {} deep. Check that this is the right file.", source,
                                  kMaxJsonDepth));
    }
    if (event == Json::parse_event_t::object_start) keys.at(depth + 1) = 0;
    if (event == Json::parse_event_t::key && ++keys.at(depth) > kMaxKeys) {
      throw UserError(fmt::format("{}: an object has more than {} keys. Check that this is the right file.", source,
                                  with_commas(kMaxKeys)));
    }
    return true;
  };
  try {
    return Json::parse(text, limit, /*allow_exceptions=*/true, /*ignore_comments=*/true);
  } catch (const Json::parse_error& error) {
    throw_json_error(text, source, error.byte, error.what());
  } catch (const Json::out_of_range&) {
    throw UserError(fmt::format("{}: a number is too large for a double. Correct it.", source));
  }
}

Json read_json_object(const Path& path) {
  Json value = parse_json(read_file(path, mib(16)), path.string());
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
