#include "rows/text_stream.h"

#include <fmt/core.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/text.h"
#include "config/value.h"

namespace shardfit {
namespace {

struct Signature {
  std::string_view bytes;
  const char* message;
};

constexpr std::array kSignatures = {
    Signature{"\xD0\xCF\x11\xE0", "this is an old or encrypted Office document. Save it as .xlsx, without a password."},
    Signature{"version https://git-lfs", "this is a Git LFS pointer, not the data. Run `git lfs pull`."}};

}  // namespace

TextStream::TextStream(OpenFile file) : file_(std::move(file)) { extend(); }

std::string text_extension(const Path& path) {
  const std::string last = lower(path.extension().string());
  return config::is_one_of(last, ".gz .zst .zstd .bz2 .xz .zip") ? lower(path.stem().extension().string()) : last;
}

bool is_binary_format(const Path& path) {
  return config::is_one_of(lower(path.extension().string()),
                           ".gz .zst .zstd .bz2 .xz .zip .parquet .arrow .feather .xlsx");
}

bool TextStream::extend() {
  if (complete()) return false;
  text_.erase(0, at_);
  at_ = 0;
  std::string block;
  while (!complete_ && std::ssize(block) < std::max(kTextBlockSize.count, std::ssize(text_))) {
    const std::string more = file_.read();
    block += more;
    complete_ = more.empty();
  }
  for (const Signature& signature : kSignatures) {
    if (started_ || !block.starts_with(signature.bytes)) continue;
    throw UserError(fmt::format("{}: {}", path().string(), signature.message));
  }
  started_ = true;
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
