// The tokens that stand for images in a row.
//
// A template is given the n-th image as n image tokens between the start and the end token. So each can be told
// afterwards, whatever the template leaves out or reorders, and only then does it get its true number.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "templates/encoding.h"

namespace shardfit {

struct ImageWords {
  std::string start;
  std::string token;
  std::string end;
  std::string gap;    // Before `start` and after `end`.
  std::string video;  // What stands for one, which is only ever served. Empty: none.

  std::string for_processor() const { return gap.empty() ? start + token + end : start; }  // Which expands that.
};

// Empty unless the model reads images, and the tokenizer has their tokens.
std::optional<ImageWords> image_words(const Tokenizer& tokenizer, const ModelFacts& model);

// Any number of threads may use it at once. The functions throw BadRow, or UserError for an image that cannot be read.
class ImageTokens {
 public:
  // Where the gaps come in: they are tokenised with the text around them, unless they come last.
  enum class Gaps { kInMessages, kAfterTemplate, kAfterTokenizer };

  ImageTokens(const DataSettings& settings, const Tokenizer& tokenizer, const ImageFormat& format, ImageWords words,
              const Path& model_folder, Gaps gaps);

  const ImageFormat& format() const { return format_; }
  const ImageWords& words() const { return words_; }
  const ImageSizer& sizer() const { return sizer_; }
  const ImageReader& reader() const { return reader_; }
  std::string fingerprint() const;

  std::vector<RowImage> measure(const std::vector<std::string>& sources) const;

  // Before the template. Puts words in the place of each mark.
  void spell(Conversation& conversation) const;

  // After it. No image's token has a label. Returns how many of `images` the row has.
  int64_t expand(EncodedRow& row, const std::vector<RowImage>& images) const;

  // For tokens that were made elsewhere. Takes the row's images off the front of `images`.
  void find(EncodedRow& row, std::span<const RowImage>& images) const;

 private:
  ImageFormat format_;
  ImageWords words_;
  ImageSizer sizer_;
  ImageReader reader_;
  bool fetches_;
  Gaps gaps_;
  std::vector<int32_t> gap_ids_;  // With Gaps::kAfterTokenizer.
};

}  // namespace shardfit
