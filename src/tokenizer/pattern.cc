#include "tokenizer/pattern.h"

#include <fmt/core.h>
#include <oniguruma.h>

#include <array>
#include <mutex>
#include <new>

#include "base/error.h"
#include "base/text.h"
#include "tokenizer/unicode.h"

namespace shardfit {
namespace {

// A repetition takes one entry of some tens of bytes for each character that it passes.
constexpr unsigned kBacktrackEntries = 1U << 22;

const OnigUChar* bytes_of(std::string_view text) { return reinterpret_cast<const OnigUChar*>(text.data()); }

std::string error_text(int status, OnigErrorInfo* details) {
  std::array<OnigUChar, ONIG_MAX_ERROR_MESSAGE_LEN> message{};
  const int size = onig_error_code_to_str(message.data(), status, details);
  return {message.begin(), message.begin() + size};
}

}  // namespace

Pattern::Pattern(std::string_view pattern, Syntax syntax, const std::string& place) : regex_(nullptr, onig_free) {
  static std::mutex compiling;  // Oniguruma fills its global tables on first use.
  const std::scoped_lock lock(compiling);
  OnigEncoding encoding = ONIG_ENCODING_UTF8;
  onig_initialize(&encoding, 1);
  onig_set_match_stack_limit_size(kBacktrackEntries);
  onig_set_parse_depth_limit(200);

  OnigRegex regex = nullptr;
  OnigErrorInfo details{};
  const int status = onig_new(&regex, bytes_of(pattern), bytes_of(pattern) + pattern.size(), ONIG_OPTION_NONE, encoding,
                              syntax == Syntax::kRegex ? ONIG_SYNTAX_DEFAULT : ONIG_SYNTAX_ASIS, &details);
  if (status != ONIG_NORMAL) {
    throw UserError(fmt::format("{}: {} is not a valid regular expression: {}. Restore the model's own file.", place,
                                in_quotes(pattern), error_text(status, &details)));
  }
  regex_.reset(regex);
}

void Pattern::for_each_match(std::string_view text, const std::function<void(std::size_t, std::size_t)>& report) const {
  const auto free_region = [](OnigRegion* region) { onig_region_free(region, /*free_self=*/1); };
  const std::unique_ptr<OnigRegion, decltype(free_region)> region(onig_region_new());
  if (!region) throw std::bad_alloc();
  const OnigUChar* const first = bytes_of(text);
  const OnigUChar* const last = first + text.size();

  std::size_t previous_end = std::string_view::npos;
  for (std::size_t at = 0; at < text.size();) {
    const int status = onig_search(regex_.get(), first, last, first + at, last, region.get(), ONIG_OPTION_NONE);
    if (status == ONIG_MISMATCH) return;
    if (status == ONIGERR_MEMORY) throw std::bad_alloc();
    if (status < 0) {
      throw UserError(fmt::format(
          "the tokenizer's pattern gave up on the text that starts {} ({}). It cannot split a run of more than about "
          "four million letters, symbols or spaces: shorten or remove this text.",
          in_quotes(text.substr(at), 40), error_text(status, nullptr)));
    }
    const std::size_t begin = region->beg[0];
    const std::size_t end = region->end[0];
    if (end == previous_end) {  // An empty match right after another does not count.
      at += unicode::first_character(text.substr(at)).size;
    } else {
      report(begin, end);
      at = previous_end = end;
    }
  }
}

}  // namespace shardfit
