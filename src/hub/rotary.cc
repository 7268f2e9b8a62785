#include "hub/rotary.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/text.h"

namespace shardfit {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
constexpr double kDefaultTheta = 10000;

float narrow(double value) { return static_cast<float>(value); }

// theta^(2i / head_dim): the positions that turn pair i by one radian.
float period(double theta, int64_t pair, int64_t head_dim) {
  return std::pow(narrow(theta), static_cast<float>(2 * pair) / static_cast<float>(head_dim));
}

void scale_linearly(const ConfigFile& scaling, Rotary& rotary) {
  const float factor = narrow(scaling.positive("factor"));
  for (float& frequency : rotary.frequencies) frequency /= factor;
}

// Long waves are stretched, short ones kept, and those between blended.
void scale_as_llama3(const ConfigFile& scaling, int64_t max_positions, Rotary& rotary) {
  const float factor = narrow(scaling.positive("factor"));
  const double low = scaling.positive("low_freq_factor");
  const double high = scaling.positive("high_freq_factor");
  const double context = scaling.positive("original_max_position_embeddings", max_positions);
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
void scale_as_yarn(const ConfigFile& scaling, double theta, int64_t head_dim, int64_t max_positions, Rotary& rotary) {
  const double factor = scaling.positive("factor");
  const double context = scaling.positive("original_max_position_embeddings", max_positions);
  const auto width = static_cast<double>(head_dim);
  const auto pair_that_turns = [&](double times) {
    return width * std::log(context / (times * kTurn)) / (2 * std::log(theta));
  };
  double first = pair_that_turns(scaling.positive("beta_fast", 32));
  double last = pair_that_turns(scaling.positive("beta_slow", 1));
  if (scaling.flag("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, width - 1);
  if (first == last) last += 0.001;

  for (int64_t pair = 0; pair < head_dim / 2; ++pair) {
    const float kept = 1 - std::clamp((static_cast<float>(pair) - narrow(first)) / narrow(last - first), 0.0F, 1.0F);
    const float stretched = 1 / (narrow(factor) * period(theta, pair, head_dim));
    rotary.frequencies[pair] = stretched * (1 - kept) + rotary.frequencies[pair] * kept;
  }
  rotary.multiplier = yarn_multiplier(scaling, factor);
}

void scale(const ConfigFile& scaling, double theta, int64_t head_dim, int64_t max_positions, Rotary& rotary) {
  const std::string key = scaling.has("rope_type") ? "rope_type" : "type";
  if (!scaling.has(key) && scaling.has("factor")) scaling.reject("rope_type", "is missing");
  const std::string kind = scaling.text(key, "default");
  if (scaling.text("type", kind) != kind) scaling.reject("type", "disagrees with rope_type");

  if (kind == "linear") {
    scale_linearly(scaling, rotary);
  } else if (kind == "llama3") {
    scale_as_llama3(scaling, max_positions, rotary);
  } else if (kind == "yarn") {
    scale_as_yarn(scaling, theta, head_dim, max_positions, rotary);
  } else if (kind != "default") {
    rotary.obstacle = fmt::format("{} is {}. Use a model whose rotary scaling is default, linear, llama3 or yarn",
                                  scaling.full_name(key), in_quotes(kind));
  }
}

}  // namespace

std::vector<float> plain_frequencies(double theta, int64_t head_dim) {
  std::vector<float> frequencies(head_dim / 2);
  for (int64_t pair = 0; pair < head_dim / 2; ++pair) frequencies[pair] = 1 / period(theta, pair, head_dim);
  return frequencies;
}

Rotary read_rotary(const ConfigFile& config, int64_t head_dim, int64_t max_positions) {
  const std::optional<ConfigFile> old_form = config.section("rope_scaling");
  const std::optional<ConfigFile> new_form = config.section("rope_parameters");
  const std::optional<ConfigFile>& scaling = old_form ? old_form : new_form;
  const auto holder_of = [&](const char* key) -> const ConfigFile& {
    return scaling && scaling->has(key) ? *scaling : config;
  };

  const ConfigFile& theta_holder = holder_of("rope_theta");
  const double theta = theta_holder.positive("rope_theta", kDefaultTheta);
  if (theta <= 1) theta_holder.reject("rope_theta", "must be more than 1");
  Rotary rotary{.frequencies = plain_frequencies(theta, head_dim)};
  if (scaling) scale(*scaling, theta, head_dim, max_positions, rotary);

  if (!std::ranges::all_of(rotary.frequencies, [](float frequency) { return std::isfinite(frequency); })) {
    config.reject(old_form ? "rope_scaling" : "rope_parameters", "gives frequencies that are not finite");
  }
  if (holder_of("partial_rotary_factor").positive("partial_rotary_factor", 1) != 1) {
    rotary.obstacle = "partial_rotary_factor is not 1. Use a model that rotates the whole of each head";
  }
  if (head_dim % 2 != 0) {
    rotary.obstacle =
        fmt::format("its heads have an odd size, {}, and are rotated in pairs. Use an even head_dim", head_dim);
  }
  // transformers would drop rope_parameters, and with it the theta that the model was trained with.
  if (old_form && new_form && new_form->positive("rope_theta", theta) != theta) {
    rotary.obstacle = "rope_scaling hides rope_parameters, which has another rope_theta. Merge the two into one";
  }
  return rotary;
}

}  // namespace shardfit
