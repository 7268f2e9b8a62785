// args.json, from which ms-swift's other commands learn a checkpoint's model, template and method.
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/redaction.h"
#include "config/dialects.h"

namespace shardfit::config {
namespace {

// A Value has lost the types of its scalars, so what looks like a number or a flag becomes one.
Json to_json(const Value& value) {
  if (value.is_scalar()) {
    if (is_one_of(value.text, "true false")) return value.text == "true";
    const std::optional<double> number = value.number();
    if (!number) return redacted(value.text);
    constexpr double kExactlyWhole = 9e15;
    return *number == std::floor(*number) && std::abs(*number) < kExactlyWhole ? Json(static_cast<int64_t>(*number))
                                                                               : Json(*number);
  }
  Json result;
  for (const Value& item : value.items) {
    if (value.is_map()) {
      result[item.name] = to_json(item);
    } else {
      result.push_back(to_json(item));
    }
  }
  return result;
}

Json to_json(const Settings& settings, const Key& key) {
  const Value value = settings.cite(key.name);
  if (key.type == Type::kSecret) return nullptr;
  if (key.type == Type::kWords) return settings.list(key.name);
  if (value.is_empty()) return nullptr;
  if (key.type == Type::kFlag) return settings.flag(key.name);
  if (key.type == Type::kNumber || !value.is_scalar()) return to_json(value);
  return key.type == Type::kProse ? value.text : redacted(value.text);
}

}  // namespace

std::string arguments_json(const Settings& settings, const Job& job) {
  Json result;
  for (const Section& section : settings.keys().sections) {
    for (const Key& key : section.keys) result[std::string(key.name)] = to_json(settings, key);
  }
  // Where the keys say less than the job knows, or say it in a way that ms-swift 4 does not read.
  result["model"] = job.model.name_or_path;
  if (settings.given("model_revision") == nullptr) result["model_revision"] = nullptr;
  if (!job.data.template_name.empty()) result["template"] = job.data.template_name;
  if (job.data.default_system) result["system"] = *job.data.default_system;
  result["new_special_tokens"] = job.data.added_special_tokens;
  result["torch_dtype"] = job.compute == DType::kBFloat16  ? "bfloat16"
                          : job.compute == DType::kFloat16 ? "float16"
                                                           : "float32";
  if (job.compute_from_model) result["torch_dtype"] = nullptr;
  if (job.data.overlong == Overlong::kKeepEnd) result["truncation_strategy"] = "left";
  if (job.data.traits().gives_score) result.update({{"task_type", "seq_cls"}, {"num_labels", 1}});
  result["train_type"] = result.at("tuner_type").get<std::string>();  // For ms-swift 3.
  return result.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

}  // namespace shardfit::config
