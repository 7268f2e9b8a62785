#include "tokenizer/pre_tokenizer.h"

#include <string>

#include "tokenizer/normalizer.h"
#include "tokenizer/unicode.h"

namespace shardfit {
namespace {

using Behavior = SplitStep::Behavior;

// Whether a stretch joins the one before it, given which of the two are matches.
bool joins(Behavior behavior, bool previous, bool current) {
  return (behavior == Behavior::kContiguous && previous == current) ||
         (behavior == Behavior::kMergedWithPrevious && current && !previous) ||
         (behavior == Behavior::kMergedWithNext && previous && !current);
}

// Turns the matches of the first of `steps` into pieces, and passes those to the others.
class Cutter {
 public:
  Cutter(std::span<const SplitStep> steps, std::string_view text, bool is_first, const WordSink& sink)
      : step_(steps.front()), later_steps_(steps.subspan(1)), text_(text), is_first_(is_first), sink_(sink) {}

  void add_match(std::size_t begin, std::size_t end) {
    if (begin > end_) add_stretch(begin, step_.invert);
    add_stretch(end, !step_.invert);
  }

  void finish() {
    if (text_.size() > end_) add_stretch(text_.size(), step_.invert);
    pass_on();
  }

 private:
  void add_stretch(std::size_t end, bool is_match) {
    if (!joins(step_.behavior, was_match_, is_match)) pass_on();
    end_ = end;
    was_match_ = is_match;
  }

  void pass_on() {
    const bool removed = was_match_ && step_.behavior == Behavior::kRemoved;
    if (begin_ < end_ && !removed) {
      split_words(later_steps_, text_.substr(begin_, end_ - begin_), is_first_ && begin_ == 0, sink_);
    }
    begin_ = end_;
  }

  const SplitStep& step_;
  std::span<const SplitStep> later_steps_;
  std::string_view text_;
  bool is_first_;
  const WordSink& sink_;
  std::size_t begin_ = 0, end_ = 0;  // The piece that may still grow.
  bool was_match_ = false;           // Of its last stretch.
};

}  // namespace

void split_words(std::span<const SplitStep> steps, std::string_view text, bool is_first, const WordSink& sink) {
  if (steps.empty()) return sink(text);
  const SplitStep& step = steps.front();
  std::string changed;
  if (std::string_view(step.space) != " ") text = changed = replace_all(text, " ", step.space);
  const bool prefixed =
      step.prefix == SplitStep::Prefix::kAlways || (step.prefix == SplitStep::Prefix::kFirstPiece && is_first);
  if (prefixed && !text.starts_with(step.space)) text = changed = step.space + std::string(text);

  Cutter cutter(steps, text, is_first, sink);
  if (step.pattern) {
    step.pattern->for_each_match(text, [&cutter](std::size_t begin, std::size_t end) { cutter.add_match(begin, end); });
  } else if (step.digits) {
    for (std::size_t at = 0; at < text.size();) {
      const auto [code, size] = unicode::first_character(text.substr(at));
      if (unicode::is_number(code)) cutter.add_match(at, at + size);
      at += size;
    }
  }
  cutter.finish();
}

}  // namespace shardfit
