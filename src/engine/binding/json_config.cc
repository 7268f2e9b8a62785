#include "binding/json_config.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "config/deepspeed_file.h"
#include "config/document.h"

namespace shardfit {
namespace {

Json plain_json(const config::Value& value) {
  if (value.kind == config::Value::Kind::kNull) return nullptr;
  if (value.is_scalar()) {
    if (value.text == "true" || value.text == "false") return value.text == "true";
    if (const auto whole = parse_integer(value.text)) return *whole;
    if (const auto number = value.number()) return *number;
    return value.text;
  }
  Json result = value.is_map() ? Json::object() : Json::array();
  for (const config::Value& item : value.items) {
    if (value.is_map()) {
      result[item.name] = plain_json(item);
    } else {
      result.push_back(plain_json(item));
    }
  }
  return result;
}

}  // namespace

std::string read_json_config(const std::string& source, bool is_path) {
  config::Problems problems;
  const config::Source origin{is_path ? source : "the DeepSpeed configuration", /*has_lines=*/is_path};
  config::Value root =
      config::parse_json_document(is_path ? config::read_settings_text(source) : source, origin, problems);
  if (!root.is_map()) throw UserError(origin.name + ": expected a JSON object in braces.");
  Json result = Json::object();
  result["config"] = plain_json(root);

  // The optimizer's own constructor judges its block. TRL adds keys with dots, which DeepSpeed passes over.
  std::erase_if(root.items, [](const config::Value& item) {
    return item.name == "optimizer" || item.name == "torch_autocast" || item.name.starts_with("zero_optimization.");
  });
  const config::DeepSpeedFile file(root, problems);
  problems.throw_if_any();
  result["warnings"] = problems.warnings;
  result["without_effect"] = file.without_effect();
  return result.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace shardfit
