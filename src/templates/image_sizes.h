// The size at which a model sees an image. Each dialect resizes twice, and rounds in its own way both times.
#pragma once

#include <string>
#include <vector>

#include "base/image_format.h"
#include "config/job.h"
#include "rows/image_reader.h"

namespace shardfit {

constexpr std::size_t kMostResizes = 5;

class ImageSizer {
 public:
  // Reads the limits in the processor's file. Throws UserError.
  ImageSizer(const DataSettings& settings, const ImageFormat& format, const Path& model_folder);

  // From 1 to kMostResizes. The last gives whole tokens. Throws BadRow for a shape that the dialect refuses.
  std::vector<ImageResize> steps(int32_t width, int32_t height) const;

  ImageGrid grid(const ImageResize& last) const { return {last.height / format_.patch, last.width / format_.patch}; }
  int64_t most_tokens() const;  // Of one image, but for some that are far longer than wide.
  std::string fingerprint() const;

 private:
  void read_processor(const Path& folder);
  void add_first_steps(std::vector<ImageResize>& steps) const;
  ImageResize in_whole_tokens(const ImageResize& size) const;
  int64_t token_side() const { return int64_t{format_.patch} * format_.merge; }

  ImageFormat format_;
  bool by_tokens_;          // DataRules::limits_image_tokens.
  int64_t first_most_ = 0;  // Areas in pixels. 0: no limit.
  int64_t first_least_ = 0;
  int64_t most_ = 0;
  int64_t least_ = 0;
  int32_t filter_ = ImageResize::kBicubic;  // Of the last step.
};

}  // namespace shardfit
