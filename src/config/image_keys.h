// The keys for images, and for the parts of a model that read them.
#pragma once

#include "config/settings.h"

namespace shardfit::config {

Section image_keys(bool is_swift);

// Those of both dialects that say how an image is found and resized, which `chat` takes too.
constexpr std::string_view kLlamaFactoryImageKeys =
    "media_dir allow_image_urls image_max_pixels image_min_pixels image_resolution";
constexpr std::string_view kSwiftImageKeys = "max_pixels";

ImageSettings read_llamafactory_images(Settings& settings);

// ms-swift's variables, from `keywords` (its model_kwargs) or else the environment. Returns whether `keywords` has any.
bool read_swift_images(Settings& settings, const Value& keywords, ImageSettings& images, Problems& problems);

// Which of the tower, the merger and the decoder are trained, and how fast.
void read_tower_tuning(Settings& settings, TuningSettings& tuning);

}  // namespace shardfit::config
