#include "tuning/rope_scaling.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "arch/wrapper.h"
#include "base/error.h"
#include "base/text.h"

namespace shardfit {
namespace {

constexpr const char* kRopeScalingFile = "shardfit_rope_scaling.json";
constexpr const char* kPositionsKey = "max_position_embeddings";
constexpr const char* kOriginalKey = "original_max_position_embeddings";

bool has_section(const Json& keys, const char* name) { return keys.contains(name) && keys[name].is_object(); }

double number_or(const Json& keys, const char* name, double absent) {
  return keys.contains(name) && keys[name].is_number() ? keys[name].get<double>() : absent;
}

// Where a decoder's keys have the scaling of its full-attention layers, in the form that they use.
Json& scaling_in(Json& keys) {
  const bool is_new_form = has_section(keys, "rope_parameters") && !has_section(keys, "rope_scaling");
  Json& scaling = keys[is_new_form ? "rope_parameters" : "rope_scaling"];
  return has_section(scaling, "full_attention") ? scaling["full_attention"] : scaling;
}

// The new scaling takes the place of the model's own, so its factor counts from the length before that one.
RopeScaling completed(const RopeScaling& asked, Json config, int64_t max_positions) {
  const Json& own = scaling_in(has_section(config, kTextSection) ? config[kTextSection] : config);
  const bool is_stretched = own.contains("factor") && own.value("rope_type", own.value("type", Json())) == "linear";
  const double unscaled = static_cast<double>(max_positions) / (is_stretched ? number_or(own, "factor", 1) : 1);
  Json parameters = Json::parse(asked.parameters);
  const double original = std::floor(number_or(parameters, kOriginalKey, number_or(own, kOriginalKey, unscaled)));
  const double factor = number_or(parameters, "factor", std::ceil(static_cast<double>(asked.positions) / original));
  parameters["factor"] = factor;
  parameters.erase(kOriginalKey);
  if (parameters["rope_type"] == "llama3") {
    parameters.emplace("low_freq_factor", 1.0);
    parameters.emplace("high_freq_factor", 4.0);
  }
  constexpr double kAnyLength = 1e15;  // The model's reader has the real limit.
  if (parameters["rope_type"] == "yarn" || parameters["rope_type"] == "llama3") {
    parameters[kOriginalKey] = static_cast<int64_t>(std::min(original, kAnyLength));
  }
  return {parameters.dump(), static_cast<int64_t>(std::min(original * factor, kAnyLength))};
}

// These families' code reads no such key, or takes only the scaling that the model was published with.
bool takes_scaling(const ModelSpec& spec) {
  constexpr std::string_view kFixed[] = {"qwen", "chatglm", "phi3", "minicpm", "ministral3"};
  return std::ranges::count(kFixed, spec.model_type) == 0 && !spec.rotary.frequencies.empty() && !spec.long_rotary;
}

RopeScaling recorded_scaling(const std::vector<Path>& adapters) {
  RopeScaling scaling;
  for (const Path& adapter : adapters) {
    const Path file = adapter / kRopeScalingFile;
    if (!is_file(file)) continue;
    const ConfigFile record(file);
    if (!record.section("rope_scaling")) record.reject("rope_scaling", "is missing");
    scaling = {read_json_object(file).at("rope_scaling").dump(), record.integer(kPositionsKey, 1, int64_t{1} << 40)};
  }
  return scaling;
}

ModelSpec with_scaling(const Path& file, const RopeScaling& scaling) {
  Json changed = read_json_object(file);
  apply_rope_scaling(scaling, changed);
  ConfigFile config(file);
  for (const char* key : {kTextSection, "rope_scaling", "rope_parameters", kPositionsKey}) {
    if (changed.contains(key)) config = config.with(key, changed[key]);
  }
  try {
    return read_model_spec(config);
  } catch (const UserError& error) {
    throw UserError(fmt::format("rope_scaling does not suit this model. With it, {}", error.what()));
  }
}

}  // namespace

ModelSpec read_scaled_model(const Path& folder, const std::vector<Path>& adapters, Job& job) {
  const Path file = folder / "config.json";
  ModelSpec plain = read_model_spec(file);
  RopeScaling& scaling = job.model.rope_scaling;
  const RopeScaling recorded = recorded_scaling(adapters);
  const int64_t reach = recorded.parameters.empty() ? plain.max_positions : recorded.positions;
  if (!scaling.parameters.empty() && !Json::parse(scaling.parameters).contains("factor") &&
      scaling.positions <= reach) {
    job.notes.push_back(
        fmt::format("rope_scaling has no effect: the model takes {} as it is.", counted(reach, "token")));
    scaling = {};
  }
  if (scaling.parameters.empty()) {
    scaling = recorded;
    return scaling.parameters.empty() ? plain : with_scaling(file, scaling);
  }

  if (!takes_scaling(plain)) {
    throw UserError(fmt::format("rope_scaling: this {} model takes none. Remove it, and keep samples within {}.",
                                plain.model_type, counted(plain.max_positions, "token")));
  }
  scaling = completed(scaling, read_json_object(file), plain.max_positions);
  job.notes.push_back(
      fmt::format("rope_scaling is {}, for {}.{}", scaling.parameters, counted(scaling.positions, "token"),
                  job.tuning.method == Method::kLora
                      ? " PEFT does not read that from an adapter: `shardfit export` writes it into the merged model."
                      : ""));
  return with_scaling(file, scaling);
}

void apply_rope_scaling(const RopeScaling& scaling, Json& config) {
  if (scaling.parameters.empty()) return;
  const auto apply = [&scaling](Json& keys) {
    keys[kPositionsKey] = scaling.positions;
    Json& own = scaling_in(keys);
    Json parameters = Json::parse(scaling.parameters);
    for (const char* key : {"rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"}) {
      if (own.contains(key) && !parameters.contains(key)) parameters[key] = own[key];
    }
    own = std::move(parameters);
  };
  // A model that also reads images may have the decoder's keys in both places.
  if (!has_section(config, kTextSection) || config.contains(kPositionsKey)) apply(config);
  if (has_section(config, kTextSection)) apply(config[kTextSection]);
}

void record_rope_scaling(const RopeScaling& scaling, const Path& adapter) {
  if (scaling.parameters.empty()) return;
  write_json(adapter / kRopeScalingFile,
             {{"rope_scaling", Json::parse(scaling.parameters)}, {kPositionsKey, scaling.positions}});
}

}  // namespace shardfit
