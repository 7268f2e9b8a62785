#include "config/image_keys.h"

#include <fmt/core.h>

#include "base/text.h"

namespace shardfit::config {
namespace {

constexpr Range kPixelCount = whole_numbers(1, 1e12);

std::optional<int64_t> pixels_if_given(const Settings& settings, std::string_view key) {
  return settings.given(key) == nullptr ? std::nullopt : std::optional(settings.integer(key));
}

}  // namespace

Section image_keys(bool is_swift) {
  const Key urls = flag_key("allow_image_urls", "Fetch the images that rows give as http or https addresses.");
  if (is_swift) {
    return {"Images (IMAGE_MAX_TOKEN_NUM, IMAGE_MIN_TOKEN_NUM, MAX_PIXELS, MIN_PIXELS and ROOT_IMAGE_DIR are read too)",
            {
                flag_key("freeze_vit", "Leave the vision tower as it is.", "true"),
                flag_key("freeze_aligner", "Leave the merger between the tower and the decoder as it is.", "true"),
                flag_key("freeze_llm", "Leave the decoder as it is."),
                number_key("vit_lr", "", kNotNegative, "The tower's peak learning rate, if not learning_rate."),
                number_key("aligner_lr", "", kNotNegative, "The same for the merger."),
                number_key("max_pixels", "", whole_numbers(-1, 1e12), "If positive, a larger image is first shrunk."),
                urls,
            }};
  }
  return {"Images",
          {
              flag_key("freeze_vision_tower", "Leave the vision tower as it is.", "true"),
              flag_key("freeze_multi_modal_projector", "Leave the merger between the tower and the decoder as it is.",
                       "true"),
              flag_key("freeze_language_model", "Leave the decoder as it is."),
              flag_key("train_mm_proj_only", "Train the merger alone, whatever those three say."),
              text_key("media_dir", "", "The folder of the images, if not dataset_dir.").formerly("image_dir"),
              number_key("image_max_pixels", "589824", kPixelCount, "A larger image is first shrunk to this area."),
              number_key("image_min_pixels", "1024", whole_numbers(0, 1e8), "A smaller one is enlarged to this."),
              number_key("image_resolution", "", kPixelCount, "The older image_max_pixels. Up to 4096, it is a side."),
              urls,
          }};
}

ImageSettings read_llamafactory_images(Settings& settings) {
  ImageSettings images{.dir = settings.input_path("media_dir"),
                       .fetches = settings.flag("allow_image_urls"),
                       .max_pixels = pixels_if_given(settings, "image_max_pixels"),
                       .min_pixels = pixels_if_given(settings, "image_min_pixels")};
  if (images.max_pixels) settings.set_aside("image_resolution");
  if (const std::optional<int64_t> size = pixels_if_given(settings, "image_resolution")) {
    constexpr int64_t kLongestSide = 4096;
    images.max_pixels = *size > kLongestSide ? *size : *size * *size;
  }
  const int64_t most = images.max_pixels.value_or(settings.integer("image_max_pixels"));
  if (most < settings.integer("image_min_pixels")) {
    settings.refuse(images.min_pixels ? "image_min_pixels" : "image_max_pixels",
                    fmt::format("image_max_pixels, {}, is below image_min_pixels, {}. Both are areas, such as 262144 "
                                "for 512x512.",
                                most, settings.integer("image_min_pixels")));
  }
  return images;
}

bool read_swift_images(Settings& settings, const Value& keywords, ImageSettings& images, Problems& problems) {
  bool has_keyword = false;
  const auto variable = [&](const char* name) -> std::optional<Value> {
    for (const Value& keyword : keywords.items) {
      if (lower(keyword.name) != lower(name)) continue;
      has_keyword = true;
      return keyword;
    }
    const std::optional<std::string> text = environment(name);
    return text ? std::optional(scalar(name, kEnvironment, *text)) : std::nullopt;
  };
  const auto count = [&](const char* name) -> std::optional<int64_t> {
    constexpr Range kRange = whole_numbers(0, 1e12);
    const std::optional<Value> value = variable(name);
    if (!value) return std::nullopt;
    if (kRange.holds(*value)) return static_cast<int64_t>(value->number().value_or(0));
    problems.expected(*value, kRange.described());
    return std::nullopt;
  };
  if (const std::optional<Value> root = variable("ROOT_IMAGE_DIR")) images.dir = settings.locate(root->text);
  images.fetches = settings.flag("allow_image_urls");
  if (settings.integer("max_pixels") > 0) images.max_pixels = settings.integer("max_pixels");
  images.max_tokens = count("IMAGE_MAX_TOKEN_NUM");
  images.min_tokens = count("IMAGE_MIN_TOKEN_NUM");
  images.max_token_pixels = count("MAX_PIXELS");
  images.min_token_pixels = count("MIN_PIXELS");
  return has_keyword;
}

void read_tower_tuning(Settings& settings, TuningSettings& tuning) {
  if (!settings.keys().is_swift) {
    const bool merger_alone = settings.flag("train_mm_proj_only");
    tuning.freeze_tower = merger_alone || settings.flag("freeze_vision_tower");
    tuning.freeze_merger = !merger_alone && settings.flag("freeze_multi_modal_projector");
    tuning.freeze_language = merger_alone || settings.flag("freeze_language_model");
    return;
  }
  tuning.freeze_tower = settings.flag("freeze_vit");
  tuning.freeze_merger = settings.flag("freeze_aligner");
  tuning.freeze_language = settings.flag("freeze_llm");
  tuning.deepstack_is_merger = true;
  if (settings.given("vit_lr") != nullptr) tuning.tower_lr = settings.number("vit_lr");
  if (settings.given("aligner_lr") != nullptr) tuning.merger_lr = settings.number("aligner_lr");
}

}  // namespace shardfit::config
