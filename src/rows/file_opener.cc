#include "rows/file_opener.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <memory>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "rows/text_stream.h"

namespace shardfit {
namespace {

// Parquet, Arrow's file and stream, gzip, Zstandard (also pzstd's), xz, ZIP (which a workbook is) and bzip2.
bool is_encoded(std::string_view start) {
  using namespace std::string_view_literals;
  constexpr std::array kStarts = {"PAR1\x15"sv,         "ARROW1\0"sv,    "\xFF\xFF\xFF\xFF"sv, "\x1F\x8B"sv,
                                  "\x28\xB5\x2F\xFD"sv, "\xFD\x37zXZ"sv, "PK\x03\x04"sv,       "P*M\x18"sv};
  return std::ranges::any_of(kStarts, [&](std::string_view each) { return start.starts_with(each); }) ||
         (start.starts_with("BZh") && start.find("1AY&SY") == 4);
}

}  // namespace

OpenFile FileOpener::open(std::size_t index, const ExpectedContent& expected) {
  const Path& name = files_.files.at(index);
  Path path = name;
  if (const std::optional<HubFiles>& hub = files_.hub) {
    Json repository = repository_of(*hub, access_);
    const Json cached = call("download", {{"repository", repository},
                                          {"path", hub->paths.at(index)},
                                          {"sha256", hub->checksums.at(index)},
                                          {"only_cached", streams_}});
    if (cached.is_null()) return decode(name, hub->paths.at(index), std::move(repository), expected);
    path = cached.get<std::string>();
  }
  const auto file = std::make_shared<const File>(File::open_for_reading(path));
  const auto block_at = [file, size = file->size()](Bytes offset) {
    std::string block(std::min(kTextBlockSize, size - offset).count, '\0');
    file->read_at(offset, block.data(), {std::ssize(block)});
    return block;
  };
  const std::string start = block_at({0});
  if (!files_.sheet.empty() && !start.starts_with("PK")) {
    throw UserError(fmt::format("{}: this is no workbook, so it has no sheet or subset to choose.", name.string()));
  }
  if (start.empty() && is_binary_format(name)) {  // Among other shards it would pass for one without rows.
    throw UserError(fmt::format("{}: this file is damaged or cut short: it has no bytes. Download or save it again.",
                                name.string()));
  }
  if (is_encoded(start)) return decode(name, path, nullptr, expected);
  return {name, [block_at, offset = Bytes{}]() mutable {
            std::string block = block_at(offset);
            offset += Bytes{std::ssize(block)};
            return block;
          }};
}

Json FileOpener::call(std::string_view function, const Json& arguments) {
  if (!python_) python_.emplace("rows");
  return python_->call(function, arguments);
}

OpenFile FileOpener::decode(const Path& name, const std::string& path, Json repository,
                            const ExpectedContent& expected) {
  const Json title = call("start", {{"path", path},
                                    {"name", name.string()},
                                    {"repository", std::move(repository)},
                                    {"sheet", files_.sheet},
                                    {"fields", expected.fields},
                                    {"by_position", expected.by_position}});
  const auto read = [this] {
    Json block = call("read", nullptr);
    return std::move(block.get_ref<std::string&>());
  };
  return {name, read, title.get<std::string>()};
}

}  // namespace shardfit
