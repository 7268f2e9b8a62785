#include "arch/rotary.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "arch/family.h"
#include "base/text.h"

namespace shardfit {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

float narrow(double value) { return static_cast<float>(value); }

// theta^(2i / width): the positions that turn pair i by one radian.
float period(double theta, int64_t pair, int64_t width) {
  return std::pow(narrow(theta), static_cast<float>(2 * pair) / static_cast<float>(width));
}

void scale_linearly(const ConfigFile& scaling, Rotary& rotary) {
  const float factor = narrow(scaling.positive("factor"));
  for (float& frequency : rotary.frequencies) frequency /= factor;
}

// Long waves are stretched, short ones kept, and those between blended.
void scale_as_llama3(const ConfigFile& scaling, double context, Rotary& rotary) {
  const float factor = narrow(scaling.positive("factor"));
  const double low = scaling.positive("low_freq_factor");
  const double high = scaling.positive("high_freq_factor");
  if (high < low) scaling.reject("high_freq_factor", "is less than low_freq_factor");
  for (float& frequency : rotary.frequencies) {
    const float wavelength = 1 / frequency * narrow(kTurn);
    if (wavelength > narrow(context / low)) {
      frequency /= factor;
    } else if (wavelength >= narrow(context / high)) {
      const float kept = (1 / wavelength * narrow(context) - narrow(low)) / narrow(high - low);
      frequency = (1 - kept) * frequency / factor + kept * frequency;
    }
  }
}

double yarn_multiplier(const ConfigFile& scaling, double factor) {
  const auto gain = [factor](double weight) { return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1; };
  const double above = scaling.non_negative("mscale", 0);
  const double below = scaling.non_negative("mscale_all_dim", 0);
  return scaling.positive("attention_factor", above > 0 && below > 0 ? gain(above) / gain(below) : gain(1));
}

// Pairs that turn often within the original context are kept, those that turn seldom stretched, with a ramp between.
void scale_as_yarn(const ConfigFile& scaling, double theta, int64_t width, double context, ModelSpec& spec) {
  Rotary& rotary = spec.rotary;
  const double factor = scaling.positive("factor", static_cast<double>(spec.max_positions) / context);
  const auto dimensions = static_cast<double>(width);
  const auto pair_that_turns = [&](double times) {
    return dimensions * std::log(context / (times * kTurn)) / (2 * std::log(theta));
  };
  double first = pair_that_turns(scaling.positive("beta_fast", 32));
  double last = pair_that_turns(scaling.positive("beta_slow", 1));
  if (scaling.flag("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, dimensions - 1);
  if (first == last) last += 0.001;

  for (int64_t pair = 0; pair < width / 2; ++pair) {
    const float kept = 1 - std::clamp((static_cast<float>(pair) - narrow(first)) / narrow(last - first), 0.0F, 1.0F);
    const float stretched = 1 / (narrow(factor) * period(theta, pair, width));
    rotary.frequencies[pair] = stretched * (1 - kept) + rotary.frequencies[pair] * kept;
  }
  rotary.multiplier = yarn_multiplier(scaling, factor);
}

// Each pair has a stretch of its own: one for rows within the original context, and another for longer rows.
void scale_as_longrope(const ConfigFile& scaling, double theta, int64_t width, double context, ModelSpec& spec) {
  const double factor = scaling.positive("factor", static_cast<double>(spec.max_positions) / context);
  const double multiplier =
      scaling.positive("attention_factor", factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(context)));
  const auto stretched = [&](const char* list) {
    Rotary rotary{.multiplier = multiplier};
    for (const double stretch : scaling.positives(list, width / 2)) {
      rotary.frequencies.push_back(1 / (narrow(stretch) * period(theta, std::ssize(rotary.frequencies), width)));
    }
    return rotary;
  };
  spec.rotary = stretched("short_factor");
  spec.long_rotary = stretched("long_factor");
  spec.long_rotary_above = static_cast<int64_t>(context);
}

// The positions that the model had before it was stretched. A value at the top level of the file, or the family's
// default for one, wins over the scaling's own, except where each type of layer has its scaling.
double original_context(const ConfigFile& config, const ConfigFile& scaling, const RotaryRules& rules,
                        int64_t max_positions) {
  const std::string key = "original_max_position_embeddings";
  const bool at_top = !rules.default_window_theta && (config.has(key) || rules.default_original_positions);
  const ConfigFile& holder = at_top ? config : scaling;
  const double context = holder.positive(key, rules.default_original_positions.value_or(max_positions));
  if (context < 2 || context > kMaxPositions) holder.reject(key, "must be from 2 to " + with_commas(kMaxPositions));
  return context;
}

const char* kind_key(const ConfigFile& scaling) { return scaling.has("rope_type") ? "rope_type" : "type"; }

std::string kind_of(const ConfigFile& scaling, const RotaryRules& rules) {
  const auto spelled = [&](const char* key) -> std::string {
    const std::string kind = scaling.text(key, "default");
    if (kind == "mrope" && scaling.has("mrope_section")) return "default";  // See ModelSpec::rotary_axes.
    return kind == "su" || (kind == "yarn" && rules.yarn_means_longrope) ? "longrope" : kind;
  };
  if (!scaling.has(kind_key(scaling)) && scaling.has("factor")) scaling.reject("rope_type", "is missing");
  std::string kind = spelled(kind_key(scaling));
  if (scaling.has("type") && spelled("type") != kind) scaling.reject("type", "disagrees with rope_type");
  return kind;
}

void scale(const ConfigFile& config, const ConfigFile& scaling, const RotaryRules& rules, double theta, int64_t width,
           ModelSpec& spec) {
  const std::string kind = kind_of(scaling, rules);
  const auto context = [&] { return original_context(config, scaling, rules, spec.max_positions); };
  if (kind == "linear") {
    scale_linearly(scaling, spec.rotary);
  } else if (kind == "llama3") {
    scale_as_llama3(scaling, context(), spec.rotary);
  } else if (kind == "yarn") {
    scale_as_yarn(scaling, theta, width, context(), spec);
  } else if (kind == "longrope") {
    scale_as_longrope(scaling, theta, width, context(), spec);
  } else if (kind == "dynamic") {
    // It changes nothing up to this length. Beyond it, transformers' frequencies depend on the batches that came
    // before.
    spec.position_limit = spec.max_positions;
  } else if (kind != "default") {
    forbid_training(
        config, spec,
        fmt::format("{} is {}. Use a model whose rotary scaling is default, linear, dynamic, llama3, yarn or longrope",
                    scaling.full_name(kind_key(scaling)), in_quotes(kind)));
  }
}

bool is_finite(const Rotary& rotary) {
  return std::ranges::all_of(rotary.frequencies, [](float frequency) { return std::isfinite(frequency); });
}

// `parameters` is the part of rope_parameters for layers with a window.
Rotary read_window_rotary(const ConfigFile& config, const std::optional<ConfigFile>& parameters, double default_theta,
                          int64_t width, ModelSpec& spec) {
  double theta = read_theta(config, "rope_local_base_freq", default_theta);
  if (parameters) {
    theta = read_theta(*parameters, "rope_theta", theta);
    if (kind_of(*parameters, {}) != "default") {
      forbid_training(config, spec,
                      fmt::format("{} is not default. Use a model that scales its full-attention layers only",
                                  parameters->full_name(kind_key(*parameters))));
    }
  }
  return {.frequencies = plain_frequencies(theta, width)};
}

// For a family whose layers have a rotary by type, transformers passes over what these spellings say.
void forbid_what_is_passed_over(const ConfigFile& config, const std::optional<ConfigFile>& scaling, bool by_layer_type,
                                ModelSpec& spec) {
  const std::optional<ConfigFile> old_form = config.section("rope_scaling");
  const bool has_new_form = config.section("rope_parameters").has_value();
  if (has_new_form && !by_layer_type) {
    forbid_training(config, spec, "rope_parameters is not given by layer type. Put its keys under full_attention");
  } else if (has_new_form && old_form) {
    forbid_training(config, spec, "it has both rope_scaling and rope_parameters. Merge the two into one");
  } else if (old_form && old_form->has("type") && !old_form->has("rope_type")) {
    forbid_training(config, spec, "transformers would ignore rope_scaling.type. Rename it to rope_type");
  } else if (scaling && !scaling->flag("truncate", true)) {
    forbid_training(config, spec,
                    fmt::format("transformers would ignore {}. Remove it", scaling->full_name("truncate")));
  }
}

}  // namespace

std::vector<float> plain_frequencies(double theta, int64_t width) {
  std::vector<float> frequencies(width / 2);
  for (int64_t pair = 0; pair < width / 2; ++pair) frequencies[pair] = 1 / period(theta, pair, width);
  return frequencies;
}

double read_theta(const ConfigFile& config, const std::string& key, double fallback) {
  const double theta = config.positive(key, fallback);
  if (theta <= 1) config.reject(key, "must be more than 1");
  return theta;
}

int64_t rotated_width(const ConfigFile& config, ModelSpec& spec, int64_t head_dim, double share) {
  const auto width = static_cast<int64_t>(static_cast<double>(head_dim) * share);
  if (width % 2 != 0) {
    forbid_training(
        config, spec,
        fmt::format("an odd number of each head's dimensions, {}, would be rotated in pairs. Use a head size "
                    "that makes it even",
                    width));
  }
  return width;
}

int64_t read_rotary(const ConfigFile& config, const RotaryRules& rules, int64_t head_dim, ModelSpec& spec) {
  const std::optional<ConfigFile> old_form = config.section("rope_scaling");
  std::optional<ConfigFile> new_form = config.section("rope_parameters");
  std::optional<ConfigFile> window_form;
  const bool by_layer_type = new_form && (new_form->has("full_attention") || new_form->has("sliding_attention"));
  if (by_layer_type) {
    if (!rules.default_window_theta)
      config.reject("rope_parameters", "is given by layer type, which this family lacks");
    window_form = new_form->section("sliding_attention");
    new_form = new_form->section("full_attention");
  }
  const std::optional<ConfigFile>& scaling = old_form ? old_form : new_form;
  const auto holder_of = [&](const char* key) -> const ConfigFile& {
    return scaling && scaling->has(key) ? *scaling : config;
  };

  const std::string share_key = "partial_rotary_factor";
  const ConfigFile& share_holder = holder_of(share_key.c_str());
  const double share =
      share_holder.positive(share_key, config.is_null(share_key) ? 1 : rules.default_share.value_or(1));
  if (share > 1) share_holder.reject(share_key, "must be at most 1");
  if (share != 1 && !rules.default_share) {
    forbid_training(
        config, spec,
        fmt::format("{} is not 1, and {} rotates the whole of each head. Remove it", share_key, spec.model_type));
  }
  const int64_t width = rotated_width(config, spec, head_dim, share);
  const double theta = read_theta(holder_of("rope_theta"), "rope_theta", rules.default_theta);
  spec.rotary = {.frequencies = plain_frequencies(theta, width)};
  if (scaling) scale(config, *scaling, rules, theta, width, spec);
  if (!is_finite(spec.rotary) || (spec.long_rotary && !is_finite(*spec.long_rotary))) {
    config.reject(old_form ? "rope_scaling" : "rope_parameters", "gives frequencies that are not finite");
  }
  if (rules.default_window_theta) {
    spec.window_rotary = read_window_rotary(config, window_form, *rules.default_window_theta, width, spec);
    forbid_what_is_passed_over(config, scaling, by_layer_type, spec);
  }
  // transformers would drop rope_parameters, and with it the theta that the model was trained with.
  if (old_form && new_form && new_form->positive("rope_theta", theta) != theta) {
    forbid_training(config, spec,
                    "rope_scaling hides rope_parameters, which has another rope_theta. Merge the two into one");
  }
  return width;
}

}  // namespace shardfit
