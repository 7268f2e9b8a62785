#include "report/event_file.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/text.h"

namespace shardfit {
namespace {

constexpr std::string_view kPrefix = "events.out.tfevents.";

// Field numbers in TensorBoard's event.proto and summary.proto. Five fields do not pay for a protobuf library.
enum EventField { kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5, kSessionLog = 7 };
enum ValueField { kTag = 1, kSimpleValue = 2 };
constexpr int kSummaryValue = 1;
constexpr int kSessionStatus = 1;
constexpr int kSessionStart = 1;

enum WireType { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

template <typename T>
std::string little_endian(T value) {
  static_assert(std::endian::native == std::endian::little);
  const auto bytes = std::bit_cast<std::array<char, sizeof(T)>>(value);
  return {bytes.begin(), bytes.end()};
}

std::string key(int field, WireType type) { return varint(field << 3 | type); }

std::string delimited(int field, std::string_view bytes) {
  return (key(field, kDelimited) + varint(bytes.size())).append(bytes);
}

// The checksum of a TFRecord: CRC-32C, rotated and offset.
std::string masked_crc(std::string_view bytes) {
  uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1) * 0x82f63b78U;
  }
  return little_endian(std::rotr(~crc, 15) + 0xa282ead8U);
}

double now() { return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count(); }

// The latest time in the names of the event files in `folder`.
std::optional<int64_t> latest_stamp(const Path& folder) {
  std::optional<int64_t> latest;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(kPrefix)) latest = std::max(latest, parse_integer(name.substr(kPrefix.size(), 10)));
  }
  return latest;
}

// TensorBoard reads a folder's files in the order of their names, also after a restart within the same second.
File create_last_in(const Path& folder) {
  std::error_code ignored;  // Creating the file reports whatever is wrong with its folder.
  create_directories(folder, ignored);
  const int64_t stamp = std::max(static_cast<int64_t>(now()), latest_stamp(folder).value_or(0) + 1);
  return File::create(folder / fmt::format("{}{:010}.shardfit.{}", kPrefix, stamp, getpid()));
}

}  // namespace

EventFile::EventFile(const Path& folder)
    : follows_others_(latest_stamp(folder).has_value()), file_(create_last_in(folder)) {
  write_event(0, delimited(kFileVersion, "brain.Event:2"));
}

void EventFile::start_at(int64_t step) {
  write_event(step, delimited(kSessionLog, key(kSessionStatus, kVarint) + varint(kSessionStart)));
}

void EventFile::add(const nlohmann::json& record) {
  std::string summary;
  const auto scalar = [&summary](const std::string& tag, double value) {
    summary += delimited(kSummaryValue,
                         delimited(kTag, tag) + key(kSimpleValue, kFixed32) + little_endian(static_cast<float>(value)));
  };
  for (const auto& [name, value] : record.items()) {
    const std::string tag = name.starts_with("eval_") ? "eval/" + name.substr(5) : "train/" + name;
    if (value.is_null()) scalar(tag, NAN);
    if (value.is_number() && name != "step")
      scalar(tag, std::isfinite(value.get<double>()) ? value.get<double>() : NAN);
  }
  if (record.contains("skipped")) {
    scalar("train/skipped", 1);
    scalar("train/loss", NAN);  // Or the curve would run through the step as if nothing had happened.
  }
  write_event(record.at("step"), delimited(kSummary, summary));
}

void EventFile::write_event(int64_t step, std::string_view payload) {
  const std::string event =
      (key(kWallTime, kFixed64) + little_endian(now()) + key(kStep, kVarint) + varint(step)).append(payload);
  const std::string length = little_endian<uint64_t>(event.size());
  file_.append(length + masked_crc(length) + event + masked_crc(event));
}

}  // namespace shardfit
