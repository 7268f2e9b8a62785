#include "base/text_decoder.h"

#include <fmt/core.h>
#include <iconv.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>

#include "base/error.h"

namespace shardfit {
namespace {

struct ByteOrderMark {
  std::string_view bytes;
  const char* encoding;
};

// The first that matches counts.
constexpr std::array kByteOrderMarks = {
    ByteOrderMark{{"\xFF\xFE\0\0", 4}, "UTF-32LE"}, ByteOrderMark{{"\0\0\xFE\xFF", 4}, "UTF-32BE"},
    ByteOrderMark{"\xFF\xFE", "UTF-16LE"},          ByteOrderMark{"\xFE\xFF", "UTF-16BE"},
    ByteOrderMark{"\xEF\xBB\xBF", "UTF-8"},         ByteOrderMark{"", "UTF-8"}};

}  // namespace

void TextDecoder::Close::operator()(void* converter) const { iconv_close(converter); }

bool TextDecoder::append(std::string_view block, bool is_last, std::string& text) {
  if (encoding_.empty()) {
    const ByteOrderMark& mark =
        *std::ranges::find_if(kByteOrderMarks, [&](const ByteOrderMark& one) { return block.starts_with(one.bytes); });
    encoding_ = mark.encoding;
    block.remove_prefix(mark.bytes.size());
    if (encoding_ != "UTF-8") {
      iconv_t converter = iconv_open("UTF-8", mark.encoding);
      if (reinterpret_cast<std::intptr_t>(converter) == -1) {
        throw RunError(
            fmt::format("This system cannot read {}: {}. Save the file as UTF-8.", encoding_, system_error_text()));
      }
      converter_.reset(converter);
    }
  }
  if (!converter_) {
    text += block;
    return true;
  }

  pending_ += block;
  char* from = pending_.data();
  std::size_t unread = pending_.size();
  std::size_t room = 2 * unread;  // Two bytes of UTF-16 give at most three.
  text.resize(text.size() + room);
  char* into = text.data() + text.size() - room;
  const bool converted = iconv(converter_.get(), &from, &unread, &into, &room) != static_cast<std::size_t>(-1);
  const bool waits_for_more = !converted && errno == EINVAL && !is_last;
  text.resize(text.size() - room);
  pending_.erase(0, pending_.size() - unread);
  return converted || waits_for_more;
}

std::string read_decoded(const Path& path, Bytes limit) {
  TextDecoder decoder;
  std::string text;
  if (!decoder.append(read_file(path, limit), /*is_last=*/true, text)) {
    throw UserError(fmt::format("{}:{}: this file starts as {}, but is broken here. Save it again, as UTF-8.",
                                path.string(), std::ranges::count(text, '\n') + 1, decoder.encoding()));
  }
  if (text.find('\0') != std::string::npos) {
    throw UserError(fmt::format(
        "{}: this is not a text file, or it is UTF-16 without a byte-order mark. Check the path, or save it as UTF-8.",
        path.string()));
  }
  return text;
}

}  // namespace shardfit
