#include "rows/text_stream.h"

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

}  // namespace

TextStream::TextStream(const Path& path) : file_(File::open_for_reading(path)), size_(file_.size()) {
  std::string start(std::min<int64_t>(size_.count, 32), '\0');
  file_.read_at({0}, start.data(), {std::ssize(start)});
  for (const Signature& signature : kSignatures) {
    if (start.starts_with(signature.bytes)) throw UserError(fmt::format("{}: {}", path.string(), signature.message));
  }
  extend();
}

bool TextStream::extend() {
  if (complete()) return false;
  text_.erase(0, at_);
  at_ = 0;
  const Bytes size = std::min(std::max(kBlockSize, Bytes{std::ssize(text_)}), size_ - loaded_);
  std::string block(size.count, '\0');
  file_.read_at(loaded_, block.data(), size);
  loaded_ += size;
  std::string decoded;
  const bool is_sound = decoder_.append(block, complete(), decoded);
  append_with_plain_line_ends(decoded);
  if (!is_sound) {
    throw UserError(fmt::format("{}:{}: this file starts as {}, but is broken here. Save it again, as UTF-8.",
                                path().string(), line_ + std::ranges::count(text_, '\n'), decoder_.encoding()));
  }
  return true;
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
