#include "rows/image_source.h"

#include <sys/stat.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>
#include <memory>

#include "base/redaction.h"
#include "base/text.h"
#include "rows/conversation.h"

namespace shardfit {
namespace {

// By how JPEG, PNG, WebP, GIF, BMP, TIFF and AVIF begin.
bool is_bare_base64(std::string_view text) {
  constexpr std::size_t kShortestImage = 40;
  constexpr std::array kStarts = {"/9j/", "iVBORw0K", "UklGR", "R0lGOD", "Qk", "SUkq", "TU0A", "AAAA"};
  return text.size() >= kShortestImage && text.find('.') == std::string_view::npos &&
         std::ranges::any_of(kStarts, [text](const char* start) { return text.starts_with(start); });
}

// `form` is UTF8PROC_COMPOSE or UTF8PROC_DECOMPOSE. A Mac names its files in the second, and people type the first.
std::string with_accents(const std::string& name, utf8proc_option_t form) {
  utf8proc_uint8_t* text = nullptr;
  const auto size = utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(name.data()), std::ssize(name), &text, form);
  const std::unique_ptr<utf8proc_uint8_t, void (*)(void*)> owner(text, std::free);
  return size < 0 ? name : std::string(reinterpret_cast<const char*>(text), size);
}

}  // namespace

bool is_web_image(std::string_view source) {
  const std::string start = lower(source.substr(0, 8));
  return start.starts_with("http://") || start.starts_with("https://");
}

std::string locate_image(std::string_view written, std::span<const Path> folders, bool stays_inside) {
  constexpr std::string_view kFileScheme = "file://";
  written = trim(written);
  if (is_inline_image(written) || is_web_image(written)) return std::string(written);
  const bool may_be_base64 = is_bare_base64(written);  // Or a file that is named by a hash.
  if (may_be_base64 && written.size() > NAME_MAX) return std::string(kInlineImageStart).append(written);
  if (written.starts_with(kFileScheme)) written.remove_prefix(kFileScheme.size());
  if (written.find('\0') != std::string_view::npos) throw BadRow("an image is neither a path nor base64");

  std::string with_slashes(written);  // As a path from Windows would be here.
  std::ranges::replace(with_slashes, '\\', '/');
  if (stays_inside && !stays_inside_folder(Path(with_slashes).lexically_normal().string())) {
    throw BadRow("it comes from a hub, and its image lies outside the folder of images");
  }
  if (const std::optional<std::string> home = environment("HOME"); home && !stays_inside && written.starts_with("~/")) {
    return (std::filesystem::current_path() / *home / written.substr(2)).string();
  }
  const auto within = [](const Path& folder, std::string_view name) {
    return (std::filesystem::current_path() / folder / name).string();
  };
  for (const std::string& name : {std::string(written), with_slashes, with_accents(with_slashes, UTF8PROC_COMPOSE),
                                  with_accents(with_slashes, UTF8PROC_DECOMPOSE)}) {
    for (const Path& folder : folders) {
      if (std::string path = within(folder, name); is_file(path)) return path;
    }
  }
  return may_be_base64 ? std::string(kInlineImageStart).append(written) : within(folders.front(), written);
}

std::string image_name(std::string_view source) {
  if (is_inline_image(source)) return "that the row holds";
  if (is_web_image(source)) source = source.substr(0, source.find('?'));
  return in_quotes(redacted(source), 400);
}

int64_t image_stamp(std::string_view source) {
  struct stat status {};
  if (!source.starts_with('/') || stat(std::string(source).c_str(), &status) != 0) return 0;
  constexpr std::uint64_t kPrime = 1'000'000'007;
  std::uint64_t stamp = status.st_size;
  for (const int64_t part : {status.st_mtim.tv_sec, status.st_mtim.tv_nsec}) stamp = stamp * kPrime + part;
  return static_cast<int64_t>(stamp | 1U);
}

}  // namespace shardfit
