#include "templates/image_limits.h"

#include <fmt/core.h>

#include <array>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "rows/json_value.h"

namespace shardfit {
namespace {

constexpr const char* kByTokensKey = "by_tokens";  // DataRules::limits_image_tokens.

struct RecordedLimit {
  using Field = std::optional<int64_t> ImageSettings::*;

  const char* key;
  Field field;
  Field in_other_unit = field;  // Giving that one also replaces the record.
};

constexpr std::array kRecordedLimits = {
    RecordedLimit{"image_max_pixels", &ImageSettings::max_pixels},
    RecordedLimit{"image_min_pixels", &ImageSettings::min_pixels},
    RecordedLimit{"IMAGE_MAX_TOKEN_NUM", &ImageSettings::max_tokens, &ImageSettings::max_token_pixels},
    RecordedLimit{"IMAGE_MIN_TOKEN_NUM", &ImageSettings::min_tokens, &ImageSettings::min_token_pixels},
    RecordedLimit{"MAX_PIXELS", &ImageSettings::max_token_pixels},
    RecordedLimit{"MIN_PIXELS", &ImageSettings::min_token_pixels},
};

}  // namespace

Json record_of_image_limits(const DataSettings& settings) {
  Json record = {{kByTokensKey, settings.rules.limits_image_tokens}};
  for (const RecordedLimit& limit : kRecordedLimits) {
    if (const std::optional<int64_t> value = settings.images.*limit.field) record[limit.key] = *value;
  }
  return record;
}

void adopt_image_limits(const Path& folder, DataSettings& settings) {
  const Path file = folder / "tokenizer_config.json";
  if (!is_file(file)) return;
  const Json record = member(read_json_object(file), kImageLimitsKey);
  if (!record.is_object()) return;
  settings.rules.limits_image_tokens = member(record, kByTokensKey) == true;
  const ImageSettings given = settings.images;
  for (const RecordedLimit& limit : kRecordedLimits) {
    constexpr int64_t kLargest = 1'000'000'000'000;
    const Json& value = member(record, limit.key);
    if (value.is_null() || given.*limit.field || given.*limit.in_other_unit) continue;
    if (!value.is_number_integer() || value < 0 || value > kLargest) {
      throw UserError(fmt::format("{}: {}.{} must be a whole number that is not negative. Correct or remove it.",
                                  file.string(), kImageLimitsKey, limit.key));
    }
    settings.images.*limit.field = value.get<int64_t>();
  }
}

}  // namespace shardfit
