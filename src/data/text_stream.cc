#include "data/text_stream.h"

#include <fmt/core.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>

#include "base/error.h"

namespace shardfit {
namespace {

using namespace std::string_view_literals;

constexpr Bytes kBlockSize{256 << 10};

struct Signature {
  std::string_view bytes;
  const char* message;
};

constexpr const char* kArrow =
    "this is an Arrow file, which is not read. Convert it to JSON Lines: python -c \"import datasets; "
    "datasets.Dataset.from_file('FILE').to_json('rows.jsonl')\"";
constexpr const char* kCompressed = "this file is compressed. Unpack it first.";
constexpr std::array kSignatures = {
    Signature{"PAR1\x15",
              "this is a Parquet file, which is not read. Convert it to JSON Lines: python -c \"import datasets; "
              "datasets.Dataset.from_parquet('FILE').to_json('rows.jsonl')\""},
    Signature{"ARROW1\0"sv, kArrow},
    Signature{"\xFF\xFF\xFF\xFF", kArrow},
    Signature{"\x1F\x8B", kCompressed},
    Signature{"\x28\xB5\x2F\xFD", kCompressed},
    Signature{"\xFD\x37zXZ", kCompressed},
    Signature{"BZh91AY&SY", kCompressed},
    Signature{"PK\x03\x04", "this is a ZIP archive or an Excel workbook. Unpack it, or save the sheet as CSV UTF-8."},
    Signature{"\xD0\xCF\x11\xE0", "this is an Office document. Save the sheet as CSV UTF-8."},
    Signature{"version https://git-lfs", "this is a Git LFS pointer, not the data. Run `git lfs pull`."}};

struct TextEncoding {
  int unit = 1;
  bool big_endian = false;
  int mark = 0;  // Bytes of the byte-order mark.
};

// Without a mark, the zero bytes of a first letter in ASCII show the encoding.
TextEncoding find_encoding(std::string_view start) {
  if (start.starts_with("\xEF\xBB\xBF")) return {1, false, 3};
  if (start.starts_with("\xFF\xFE\0\0"sv)) return {4, false, 4};
  if (start.starts_with("\0\0\xFE\xFF"sv)) return {4, true, 4};
  if (start.starts_with("\xFF\xFE")) return {2, false, 2};
  if (start.starts_with("\xFE\xFF")) return {2, true, 2};
  if (start.size() >= 4 && (start[0] == 0) != (start[1] == 0) && (start[2] == 0) != (start[3] == 0)) {
    return {2, start[0] == 0, 0};
  }
  return {};
}

}  // namespace

TextStream::TextStream(const Path& path) : file_(File::open_for_reading(path)), size_(file_.size()) {
  std::string start(std::min<int64_t>(size_.count, 32), '\0');
  file_.read_at({0}, start.data(), {std::ssize(start)});
  for (const Signature& signature : kSignatures) {
    if (start.starts_with(signature.bytes)) throw UserError(fmt::format("{}: {}", path.string(), signature.message));
  }
  const TextEncoding encoding = find_encoding(start);
  unit_ = encoding.unit;
  big_endian_ = encoding.big_endian;
  loaded_ = {encoding.mark};
  extend();
}

bool TextStream::extend() {
  if (complete()) return false;
  text_.erase(0, at_);
  at_ = 0;
  const Bytes size = std::min(std::max(kBlockSize, Bytes{round_up(std::ssize(text_), 4)}), size_ - loaded_);
  std::string block(size.count, '\0');
  file_.read_at(loaded_, block.data(), size);
  loaded_ += size;
  if (unit_ > 1) block = widen(block);
  append_with_plain_line_ends(block);
  return true;
}

std::string TextStream::widen(std::string_view bytes) {
  std::string text;
  const auto refuse = [&] {
    throw UserError(fmt::format("{}:{}: this file starts as UTF-{}, but is broken here. Save it again, as UTF-8.",
                                path().string(), line_ + std::ranges::count(text_ + text, '\n'), 8 * unit_));
  };
  for (; std::ssize(bytes) >= unit_; bytes.remove_prefix(unit_)) {
    char32_t code = 0;
    for (int i = 0; i < unit_; ++i)
      code = code << 8 | static_cast<unsigned char>(bytes[big_endian_ ? i : unit_ - 1 - i]);
    const bool low = code >= 0xDC00 && code < 0xE000;
    if (low != (high_surrogate_ != 0) || code > 0x10FFFF) refuse();
    if (low) code = 0x10000 + ((high_surrogate_ - 0xD800) << 10) + (code - 0xDC00);
    high_surrogate_ = code >= 0xD800 && code < 0xDC00 ? code : 0;
    if (high_surrogate_ == 0) append_utf8(code, text);
  }
  if (!bytes.empty() || (complete() && high_surrogate_ != 0)) refuse();
  return text;
}

void TextStream::append_with_plain_line_ends(std::string_view text) {
  while (!text.empty()) {
    if (after_return_ && text.front() == '\n') text.remove_prefix(1);
    const std::size_t end = text.find('\r');
    text_.append(text.substr(0, end));
    after_return_ = end != std::string_view::npos;
    if (!after_return_) return;
    text_ += '\n';
    text.remove_prefix(end + 1);
  }
}

void TextStream::consume(std::size_t bytes) {
  std::string_view rest = window().substr(0, bytes);
  at_ += rest.size();
  for (std::size_t end = rest.find('\n'); end != std::string_view::npos; end = rest.find('\n')) {
    rest.remove_prefix(end + 1);
    ++line_;
    column_ = 1;
  }
  column_ += std::ssize(rest);
}

void append_utf8(char32_t code, std::string& text) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  const auto size = utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), bytes.data());
  text.append(bytes.begin(), bytes.begin() + size);
}

}  // namespace shardfit
