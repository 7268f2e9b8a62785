// Telling that a row is about a picture, a film or a sound which none of the fields that are read brings.
#pragma once

#include <string>
#include <string_view>

#include "base/json.h"

namespace shardfit {

// Ends the cause of a row that a job loses only if it sets `max_dropped_rows`.
constexpr std::string_view kNeverTrainedOn = " are not trained on";

bool names_image_file(std::string_view text);  // By the ending of a path or an address.

// A field such as "image_path" that holds an image, a path of one, or a list of those. Empty if there is none.
std::string field_with_image(const Json& row);

// Throws BadRow if the text has <video> or <audio>, and a field of whatever name has such a file.
void refuse_tagged_media(const Json& row);

}  // namespace shardfit
