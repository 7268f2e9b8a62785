// A token count must equal the peers', so the arithmetic keeps the order of theirs.
#include "templates/image_sizes.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"
#include "rows/conversation.h"
#include "rows/json_value.h"

namespace shardfit {
namespace {

constexpr int64_t kUsualMostTokens = 16'384;
constexpr int64_t kUsualLeastTokens = 4;
constexpr int64_t kLargestArea = 200'000'000;
constexpr int64_t kMostElongation = 200;

int32_t whole_side(double length) { return static_cast<int32_t>(std::clamp(length, 1.0, 1e9)); }

ImageResize scaled_to(const ImageResize& size, int64_t area) {
  const double factor = std::sqrt(static_cast<double>(area) / static_cast<double>(size.area()));
  return {whole_side(size.width * factor), whole_side(size.height * factor)};
}

bool is_too_long(int64_t length, int64_t breadth) { return length > kMostElongation * breadth; }

}  // namespace

ImageSizer::ImageSizer(const DataSettings& settings, const ImageFormat& format, const Path& model_folder)
    : format_(format), by_tokens_(settings.rules.limits_image_tokens) {
  const ImageSettings& images = settings.images;
  const int64_t token_area = token_side() * token_side();
  if (format.fixed_side > 0) filter_ = ImageResize::kBilinear;
  most_ = kUsualMostTokens * token_area;
  least_ = (format.family == ImageFormat::Family::kQwen3 ? 64 : kUsualLeastTokens) * token_area;
  if (!by_tokens_ || format.fixed_side > 0) read_processor(model_folder);
  if (!by_tokens_) {
    first_most_ = images.max_pixels.value_or(768 * 768);
    first_least_ = images.min_pixels.value_or(32 * 32);
    return;
  }
  first_most_ = images.max_pixels.value_or(0);
  const auto area = [token_area](std::optional<int64_t> tokens, std::optional<int64_t> pixels, int64_t usual) {
    return std::min(tokens.value_or(pixels ? *pixels / token_area : usual) * token_area, kLargestArea);
  };
  most_ = area(images.max_tokens, images.max_token_pixels, kUsualMostTokens);
  least_ = area(images.min_tokens, images.min_token_pixels, kUsualLeastTokens);
}

// transformers 5 saves the image processor inside the whole one's file, and looks there first.
void ImageSizer::read_processor(const Path& folder) {
  if (folder.empty()) return;
  Path file = folder / "processor_config.json";
  Json config = is_there(file) ? member(read_json_object(file), "image_processor") : Json();
  if (!config.is_object()) {
    file = folder / "preprocessor_config.json";
    if (!is_there(file)) return;
    config = read_json_object(file);
  }
  const auto number = [&file](const Json& value, const char* key, int64_t most, int64_t usual) {
    if (value.is_null()) return usual;
    if (value.is_number() && value >= 0 && value <= most) return value.get<int64_t>();
    throw UserError(fmt::format("{}: {} must be a number from 0 to {}.", file.string(), key, with_commas(most)));
  };
  filter_ = static_cast<int32_t>(number(member(config, "resample"), "resample", 5, filter_));
  const auto limit = [&](const char* key, const char* edge, int64_t usual) {
    constexpr int64_t kAny = int64_t{1} << 40;
    const int64_t in_size = number(member(member(config, "size"), edge), edge, kAny, usual);
    return std::min(number(member(config, key), key, kAny, in_size), kLargestArea);
  };
  least_ = limit("min_pixels", "shortest_edge", int64_t{56} * 56);  // The defaults of transformers' class.
  most_ = limit("max_pixels", "longest_edge", int64_t{28} * 28 * 1280);
}

// `steps` starts with the image's own size.
void ImageSizer::add_first_steps(std::vector<ImageResize>& steps) const {
  const ImageResize own = steps.back();
  const bool is_large = first_most_ > 0 && own.area() > first_most_;
  if (by_tokens_) {
    if (!is_large) return;
    const double ratio = static_cast<double>(own.width) / own.height;
    const double height = std::sqrt(static_cast<double>(first_most_) / ratio);
    steps.push_back({whole_side(height * ratio), whole_side(height), ImageResize::kBilinear});
    return;
  }
  if (is_large) steps.push_back(scaled_to(own, first_most_));
  if (steps.back().area() < first_least_) steps.push_back(scaled_to(steps.back(), first_least_));
  if (format_.fixed_side > 0) return;

  constexpr int32_t kShortestSide = 28;
  constexpr int32_t kAllowedElongation = 180;
  ImageResize size = steps.back();
  if (std::min(size.width, size.height) < kShortestSide) {
    size = steps.emplace_back(ImageResize{std::max(size.width, kShortestSide), std::max(size.height, kShortestSide)});
  }
  if (is_too_long(size.width, size.height)) steps.push_back({size.height * kAllowedElongation, size.height});
  if (is_too_long(size.height, size.width)) steps.push_back({size.width, size.width * kAllowedElongation});
}

ImageResize ImageSizer::in_whole_tokens(const ImageResize& size) const {
  if (most_ < least_ || most_ == 0) {
    throw UserError(fmt::format(
        "the limits let an image have at most {} pixels, and at least {}. {}", with_commas(most_), with_commas(least_),
        by_tokens_ ? "Raise IMAGE_MAX_TOKEN_NUM or MAX_PIXELS, which is an area." : "Correct the processor's file."));
  }
  if (is_too_long(size.width, size.height) || is_too_long(size.height, size.width)) {
    throw BadRow(fmt::format("an image is over {} times as long as it is wide", kMostElongation));
  }
  const auto side = static_cast<double>(token_side());
  const auto area = static_cast<double>(size.area());
  const auto with = [&](const auto& tokens_along) {
    return ImageResize{whole_side(std::max(tokens_along(size.width), 1.0) * side),
                       whole_side(std::max(tokens_along(size.height), 1.0) * side), filter_};
  };
  const auto nearest = [&](double length) { return std::nearbyint(length / side); };  // Ties go to even.
  const ImageResize rounded = with(nearest);
  if (rounded.area() > most_) {
    const double shrinking = std::sqrt(area / static_cast<double>(most_));
    return with([&](double length) { return std::floor(length / shrinking / side); });
  }
  const bool vanishes = !by_tokens_ && nearest(std::min(size.width, size.height)) == 0;
  if (rounded.area() >= least_ && !vanishes) return rounded;
  const double growth = std::sqrt(static_cast<double>(least_) / area);
  return with([&](double length) { return std::ceil(length * growth / side); });
}

std::vector<ImageResize> ImageSizer::steps(int32_t width, int32_t height) const {
  std::vector<ImageResize> all = {{width, height}};
  add_first_steps(all);
  const int32_t fixed = format_.fixed_side;
  all.push_back(fixed > 0 ? ImageResize{fixed, fixed, filter_} : in_whole_tokens(all.back()));
  all.erase(all.begin());
  return all;
}

int64_t ImageSizer::most_tokens() const {
  const int32_t fixed = format_.fixed_side;
  if (fixed > 0) return format_.tokens(grid({fixed, fixed}));
  const int64_t token_area = token_side() * token_side();
  const int64_t second = std::max<int64_t>(most_ / token_area, 1);
  if (first_most_ == 0) return second;
  // Each side may be rounded up by half a token. This allows for images four times as long as wide.
  const double tokens = static_cast<double>(std::max(first_most_, least_)) / static_cast<double>(token_area);
  return std::min(second, static_cast<int64_t>(tokens + 1.25 * std::sqrt(tokens) + 1));
}

std::string ImageSizer::fingerprint() const {
  return fmt::format("{} {} {} {} {} {} {} {} {}", format_.patch, format_.merge, format_.fixed_side, by_tokens_,
                     first_most_, first_least_, most_, least_, filter_);
}

}  // namespace shardfit
