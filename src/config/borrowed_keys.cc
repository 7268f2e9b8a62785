#include "config/borrowed_keys.h"

#include <algorithm>

#include "config/hub_access.h"
#include "config/rope_keys.h"
#include "config/trainer.h"

namespace shardfit::config {

Section borrowed(std::string_view title, Dialect dialect, std::string_view names) {
  Section section{title, {}};
  for (const Section& source : keys_of(dialect).sections) {
    for (const Key& key : source.keys) {
      if (is_one_of(key.name, names)) section.keys.push_back(key.formerly(""));
    }
  }
  return section;
}

void accept_training_keys(KeyTable& table, std::string_view honoured) {
  for (const Dialect dialect : {Dialect::kLlamaFactory, Dialect::kSwift}) {
    for (const auto& [name, key] : keys_of(dialect).by_name) {
      const Role role = is_one_of(name, honoured) ? Role::kHonoured : Role::kNoEffect;
      table.by_name.emplace(
          name, Key{.name = name, .type = key.may_stand_alone() ? Type::kFlagOrWord : Type::kAnything, .role = role});
    }
  }
}

ModelSettings read_model(const Settings& settings) {
  ModelSettings model{.name_or_path = settings.input_path("model_name_or_path").string(),
                      .revision = settings.text("model_revision"),
                      .cache_dir = settings.path("cache_dir")};
  read_hub_access(settings, /*as_trainer=*/false, model);
  return model;
}

RopeScaling read_scaling_of_training(Settings& settings) {
  const int64_t positions =
      std::max({settings.integer("cutoff_len"), settings.integer("max_length"), settings.integer("max_model_len")});
  RopeScaling scaling = read_rope_scaling(settings, positions);
  if (scaling.parameters.empty()) settings.set_aside("cutoff_len");
  return scaling;
}

std::vector<Path> read_adapters(const Settings& settings) {
  std::vector<Path> adapters = read_paths(settings, "adapter_name_or_path");
  for (Path& adapter : read_paths(settings, "adapters")) adapters.push_back(std::move(adapter));
  return adapters;
}

void enter_adapter_folder(const Settings& settings, std::vector<Path>& adapters) {
  if (settings.given("adapter_folder") == nullptr) return;
  for (Path& adapter : adapters) adapter /= settings.text("adapter_folder");
}

std::optional<DType> read_dtype(const Settings& settings) {
  const std::string name = settings.text("infer_dtype");
  if (name == "auto") return std::nullopt;
  return name.starts_with('b') ? DType::kBFloat16 : name.ends_with("16") ? DType::kFloat16 : DType::kFloat32;
}

}  // namespace shardfit::config
