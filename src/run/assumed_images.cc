#include "run/assumed_images.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/text.h"
#include "templates/image_sizes.h"

namespace shardfit {

bool is_likely_to_have_images(const Job& job, const ModelSpec& spec) {
  constexpr std::array kKeys = {"image_max_pixels", "image_min_pixels", "image_resolution", "media_dir", "max_pixels"};
  const ImageSettings& images = job.data.images;
  const bool sets_a_key = std::ranges::any_of(kKeys, [&job](const char* key) { return job.origins.contains(key); }) ||
                          images.max_tokens || images.max_token_pixels || !job.tuning.freeze_tower ||
                          !job.tuning.freeze_merger;
  return spec.images && job.data.traits().has_answers &&
         (sets_a_key || spec.wrapper_type.find("_vl") != std::string::npos);
}

Workload with_assumed_images(Workload workload, const DataSettings& data, const PreparedJob& prepared,
                             std::vector<std::string>& warnings) {
  if (!prepared.spec.images) return workload;
  const ImageFormat& format = *prepared.spec.images;
  const int64_t most = ImageSizer(data, format, prepared.model_folder).most_tokens();
  const int64_t tokens = format.fixed_side > 0 ? most : std::min(most, data.cutoff_len);
  warnings.push_back(
      fmt::format("the images were not measured, so the rows are assumed to be full of images of {}, the most that "
                  "the job allows.",
                  counted(tokens, "token")));
  return assume_images(std::move(workload), format, tokens);
}

}  // namespace shardfit
