#include "templates/image_tokens.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "rows/image_source.h"
#include "rows/texts.h"

namespace shardfit {
namespace {

int64_t end_of_run(const std::vector<int32_t>& ids, int64_t at) {
  return std::find_if(ids.begin() + at, ids.end(), [&](int32_t id) { return id != ids[at]; }) - ids.begin();
}

}  // namespace

std::optional<ImageWords> image_words(const Tokenizer& tokenizer, const ModelFacts& model) {
  if (!model.images) return std::nullopt;
  const ImageFormat& format = *model.images;
  const auto word = [&](int32_t id) {
    const std::string text = id >= 0 && id < tokenizer.size() ? tokenizer.token_of(id).value_or("") : "";
    std::vector<int32_t> ids;
    if (!text.empty()) tokenizer.encode(text + text, ids);
    return ids == std::vector{id, id} ? text : "";
  };
  ImageWords words{word(format.start_id), word(format.token_id), word(format.end_id),
                   format.family == ImageFormat::Family::kGemma3 ? "\n\n" : ""};
  if (words.start.empty() || words.token.empty() || words.end.empty()) return std::nullopt;
  if (const std::string frames = "<|video_pad|>"; tokenizer.id_of(frames))
    words.video = words.start + frames + words.end;
  return words;
}

ImageTokens::ImageTokens(const DataSettings& settings, const Tokenizer& tokenizer, const ImageFormat& format,
                         ImageWords words, const Path& model_folder, Gaps gaps)
    : format_(format),
      words_(std::move(words)),
      sizer_(settings, format, model_folder),
      fetches_(settings.images.fetches),
      gaps_(gaps) {
  if (gaps == Gaps::kAfterTokenizer && !words_.gap.empty()) tokenizer.encode(words_.gap, gap_ids_);
}

std::string ImageTokens::fingerprint() const {
  return fmt::format("{} {} {} {} {}\n", sizer_.fingerprint(), format_.start_id, format_.token_id, format_.end_id,
                     static_cast<int>(gaps_));
}

std::vector<RowImage> ImageTokens::measure(const std::vector<std::string>& sources) const {
  std::vector<RowImage> images;
  images.reserve(sources.size());
  for (const std::string& source : sources) {
    const bool is_on_web = is_web_image(source);
    if (is_on_web && !fetches_) {
      throw UserError(fmt::format("the image {} is on the web. Download it, or set `allow_image_urls` to true.",
                                  image_name(source)));
    }
    RowImage& image = images.emplace_back(RowImage{.source = is_on_web ? reader_.fetch(source) : source});
    ImageRecord& record = image.record;
    record.facts = reader_.measure(image.source);
    const std::vector<ImageResize> steps = sizer_.steps(record.facts.width, record.facts.height);
    SHARDFIT_ASSERT(steps.size() <= kMostResizes);
    std::ranges::copy(steps, record.resizes.begin());
    record.resize_count = static_cast<int32_t>(steps.size());
    record.place.grid = sizer_.grid(steps.back());
    record.tokens = static_cast<int32_t>(format_.tokens(record.place.grid));
  }
  return images;
}

void ImageTokens::spell(Conversation& conversation) const {
  const std::string gap = gaps_ == Gaps::kInMessages ? words_.gap : "";
  std::string tokens;
  std::size_t count = 0;
  for (Message& message : conversation.messages) {
    std::string& text = message.text;
    for (const std::string* word : {&words_.start, &words_.token, &words_.end}) {
      if (contains(text, *word)) throw BadRow(fmt::format("its text has {}, which only an image may bring", *word));
    }
    for (std::size_t at = 0; (at = text.find(kImageMark, at)) != std::string::npos; ++count) {
      tokens += words_.token;
      text.replace(at, kImageMark.size(), fmt::format("{0}{1}{2}{3}{0}", gap, words_.start, tokens, words_.end));
    }
  }
  if (count != conversation.images.size()) throw BadRow("its text has the noncharacter U+FDD0");
}

int64_t ImageTokens::expand(EncodedRow& row, const std::vector<RowImage>& images) const {
  EncodedRow full{.cut = row.cut, .remarks = std::move(row.remarks)};
  const auto add = [&](int64_t count, int32_t id, int32_t label, int64_t from) {
    full.ids.insert(full.ids.end(), count, id);
    full.labels.insert(full.labels.end(), count, label);
    if (!row.weights.empty()) full.weights.insert(full.weights.end(), count, row.weights[from]);
  };
  const auto add_gap = [&](int64_t from) {
    for (const int32_t id : gap_ids_) add(1, id, kNoLabel, from);
  };
  const int64_t size = std::ssize(row.ids);
  for (int64_t at = 0; at < size; ++at) {
    if (row.ids[at] != format_.start_id || at + 1 == size || row.ids[at + 1] != format_.token_id) {
      add(1, row.ids[at], row.labels[at], at);
      continue;
    }
    const int64_t end = end_of_run(row.ids, at + 1);
    const int64_t number = end - at - 1;
    if (number > std::ssize(images) || end == size || row.ids[end] != format_.end_id) {
      throw BadRow("its text has the tokens of an image, which only an image may bring");
    }
    add_gap(at);
    add(1, format_.start_id, kNoLabel, at);
    ImageRecord& record = full.images.emplace_back(images[number - 1]).record;
    record.place.first_token = static_cast<int32_t>(full.ids.size());
    add(record.tokens, format_.token_id, kNoLabel, at);
    add(1, format_.end_id, kNoLabel, at);
    add_gap(at);
    at = end;
  }
  row = std::move(full);
  return std::ssize(row.images);
}

void ImageTokens::find(EncodedRow& row, std::span<const RowImage>& images) const {
  for (int64_t at = 0; at < std::ssize(row.ids); ++at) {
    if (row.ids[at] != format_.token_id) continue;
    if (images.empty()) throw BadRow(R"(it has the tokens of an image that its "images" do not list)");
    const int64_t end = end_of_run(row.ids, at);
    ImageRecord& record = row.images.emplace_back(images.front()).record;
    images = images.subspan(1);
    if (end - at != record.tokens || at == 0 || end == std::ssize(row.ids)) {
      throw BadRow("an image has another number of tokens than the job's limits on pixels give it");
    }
    record.place.first_token = static_cast<int32_t>(at);
    std::fill(row.labels.begin() + at, row.labels.begin() + end, kNoLabel);
    at = end;
  }
}

}  // namespace shardfit
