#include "rows/image_reader.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "companion/companion.h"
#include "rows/image_source.h"

namespace shardfit {

ImageReader::ImageReader() = default;
ImageReader::~ImageReader() = default;

// A process that a call fails in is not used again.
Json ImageReader::call(const char* function, const Json& arguments, const std::string& source) const {
  turns_.acquire();
  const std::shared_ptr<void> turn(nullptr, [this](void* /*nothing*/) { turns_.release(); });
  std::unique_ptr<Companion> python;
  if (const std::scoped_lock lock(mutex_); !idle_.empty()) {
    python = std::move(idle_.back());
    idle_.pop_back();
  }
  if (!python) {
    python = std::make_unique<Companion>("images");
    python->call("start", nullptr);  // What fails here is no image's fault.
  }
  Json result;
  try {
    result = python->call(function, arguments);
  } catch (const UserError& error) {
    throw UserError(fmt::format("the image {} {}", image_name(source), error.what()));
  } catch (const RunError& error) {
    throw UserError(fmt::format("the image {} cannot be decoded. {}", image_name(source), error.what()));
  }
  const std::scoped_lock lock(mutex_);
  idle_.push_back(std::move(python));
  return result;
}

void ImageReader::start() const { call("start", nullptr, ""); }

std::string ImageReader::fetch(const std::string& address) const {
  return call("fetch", {{"address", address}}, address).get<std::string>();
}

ImageFacts ImageReader::measure(const std::string& source) const {
  const bool is_inline = is_inline_image(source);
  if (!is_inline && !is_file(source)) {
    throw UserError(
        fmt::format("there is no image {}. Correct the path, or name the folder of the images: as `media_dir`, or "
                    "with ms-swift's flags in ROOT_IMAGE_DIR.",
                    image_name(source)));
  }
  const int64_t stamp = image_stamp(source);  // First, so that a change while it is read shows.
  const Json found = call("measure", {{"source", source}}, source);
  ImageFacts facts{.width = found.at("width").get<int32_t>(),
                   .height = found.at("height").get<int32_t>(),
                   .digest = found.at("digest").get<std::uint64_t>(),
                   .stamp = stamp};
  constexpr int64_t kCopiesOfText = 8;  // On its way through JSON, on both sides.
  facts.decoding = Bytes{found.at("bytes_per_pixel").get<int64_t>()} * facts.width * facts.height +
                   Bytes{std::ssize(source)} * kCopiesOfText;
  return facts;
}

std::string ImageReader::pixels(const std::string& source, const ImageFacts& facts,
                                std::span<const ImageResize> steps) const {
  Json arguments = {{"source", source}, {"digest", facts.digest}, {"steps", Json::array()}};
  for (const ImageResize& step : steps) arguments["steps"].push_back({step.width, step.height, step.filter});
  Json result = call("pixels", arguments, source);
  return std::move(result.get_ref<std::string&>());
}

}  // namespace shardfit
