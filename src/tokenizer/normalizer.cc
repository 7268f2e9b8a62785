#include "tokenizer/normalizer.h"

#include <memory>
#include <utility>

#include "base/error.h"

namespace shardfit {
namespace {

constexpr std::size_t kMaxBytes = 2'000'000'000;

void append(std::string_view text, std::string& out) {
  if (out.size() + text.size() > kMaxBytes) {
    throw UserError("the tokenizer makes more than 2 GB of this text. Split it into several rows.");
  }
  out += text;
}

}  // namespace

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  result.reserve(text.size() + text.size() / 2);
  for (std::size_t at = text.find(from); at != std::string_view::npos; at = text.find(from)) {
    append(text.substr(0, at), result);
    append(to, result);
    text.remove_prefix(at + from.size());
  }
  append(text, result);
  return result;
}

TextChange prepending(std::string prefix) {
  return [prefix = std::move(prefix)](std::string_view text, std::string& storage) -> std::string_view {
    return text.empty() ? text : std::string_view(storage.assign(prefix).append(text));
  };
}

TextChange replacing(std::string from, std::string to) {
  return [from = std::move(from), to = std::move(to)](std::string_view text, std::string& storage) -> std::string_view {
    return storage = replace_all(text, from, to);
  };
}

TextChange replacing(Pattern from, std::string to) {
  return [from = std::make_shared<const Pattern>(std::move(from)), to = std::move(to)](
             std::string_view text, std::string& storage) -> std::string_view {
    storage.clear();
    std::size_t done = 0;
    from->for_each_match(text, [&](std::size_t begin, std::size_t end) {
      append(text.substr(done, begin - done), storage);
      append(to, storage);
      done = end;
    });
    append(text.substr(done), storage);
    return storage;
  };
}

std::string_view normalize(const Normalizer& normalizer, std::string_view text, std::string& storage) {
  std::string next;
  for (const TextChange& change : normalizer) {
    if (change(text, next).data() != next.data()) continue;  // Unchanged.
    storage.swap(next);
    text = storage;
  }
  return text;
}

}  // namespace shardfit
