#include "generate/predictions.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/random.h"
#include "base/text.h"
#include "dataset/stored_images.h"
#include "generate/answer.h"
#include "generate/answer_text.h"
#include "generate/prompts.h"

namespace shardfit {
namespace {

SplitRow split(const TokenRows& questions, int64_t row, const ModelSpec& spec) {
  return split_at_last_answer(questions.ids(row), questions.labels(row), spec);
}

// Takes the lines in any order, and writes them in the order of their rows.
class OrderedLines {
 public:
  explicit OrderedLines(Path path) : path_(std::move(path)), file_(File::create(Path(path_) += ".partial")) {}

  void add(int64_t row, std::string line) {
    waiting_[row] = std::move(line);
    while (const auto next = waiting_.extract(written_)) {
      const Bytes size{std::ssize(next.mapped())};
      file_.write_at(size_, next.mapped().data(), size);
      size_ += size;
      ++written_;
    }
  }

  void commit() const {
    file_.sync();
    std::error_code error;
    std::filesystem::rename(file_.path(), path_, error);
    if (error) {
      throw RunError(fmt::format("{}: cannot be written: {}. The answers are in {}.", path_.string(), error.message(),
                                 file_.path().string()));
    }
  }

 private:
  Path path_;
  File file_;
  std::map<int64_t, std::string> waiting_;
  int64_t written_ = 0;
  Bytes size_;
};

// Keeps every slot of the model busy: when a row's answer ends, the next row takes its place.
class Predictor {
 public:
  Predictor(const PredictionTask& task, LanguageModel& model, OrderedLines& lines)
      : task_(task), model_(model), lines_(lines), slots_(task.shape.sequences) {}

  void run() {
    while (answered_ < task_.questions.count()) {
      show_status(fmt::format("Answering: {} of {}", with_commas(answered_), counted(task_.questions.count(), "row")));
      const std::vector<LanguageModel::Sequence> sequences = fill_slots();
      std::span<float> logits = model_.next_logits(sequences);
      for (const LanguageModel::Sequence& sequence : sequences) {
        std::unique_ptr<Work>& work = slots_[sequence.slot];
        work->answer.extend(logits.first(task_.spec.vocabulary));
        logits = logits.subspan(task_.spec.vocabulary);
        if (work->answer.ended()) finish(*std::exchange(work, nullptr));
      }
    }
  }

  int64_t tokens() const { return tokens_; }
  int64_t cut_off() const { return cut_off_; }

 private:
  struct Work {
    int64_t row;
    Answer answer;
    std::vector<std::uint8_t> pixels;
    std::vector<SequenceImage> images;  // Views of those.
  };

  void load_images(Work& work) const {
    const std::span<const StoredImage> stored = task_.questions.stored_images(work.row);
    Bytes size;
    for (const StoredImage& image : stored) size += image.record.rgb_size();
    work.pixels.resize(size.count);
    task_.images.take(task_.questions, work.row, work.pixels);
    std::span<const std::uint8_t> rest = work.pixels;
    for (const StoredImage& image : stored) {
      const ImageRecord& record = image.record;
      if (record.place.first_token >= std::ssize(work.answer.prompt())) break;
      work.images.push_back({record.place, rest.first(record.rgb_size().count)});
      rest = rest.subspan(record.rgb_size().count);
    }
  }

  std::vector<LanguageModel::Sequence> fill_slots() {
    std::vector<LanguageModel::Sequence> sequences;
    for (int64_t slot = 0; slot < std::ssize(slots_); ++slot) {
      std::unique_ptr<Work>& work = slots_[slot];
      if (!work && started_ < task_.questions.count()) {
        const int64_t row = started_++;
        const std::span<const int32_t> prompt = split(task_.questions, row, task_.spec).prompt;
        const std::uint64_t key = random_bits(random_key(task_.seed, "predictions"), row);
        work = std::make_unique<Work>(
            Work{row, {{prompt.begin(), prompt.end()}, task_.decoding, task_.shape.context, key}});
        load_images(*work);
        if (started_ < task_.questions.count()) task_.images.expect(task_.questions, started_);
      }
      if (work) sequences.push_back({slot, work->answer.ids(), work->images});
    }
    return sequences;
  }

  // The line is spaced as Python's json.dumps() would.
  void finish(const Work& work) {
    const auto quoted = [&](std::span<const int32_t> ids, bool skip_special_tokens) {
      return Json(text_of(ids, task_.tokenizer, skip_special_tokens)).dump();
    };
    const bool skip = task_.decoding.skip_special_tokens;
    lines_.add(work.row, fmt::format("{{\"prompt\": {}, \"predict\": {}, \"label\": {}}}\n",
                                     quoted(work.answer.prompt(), false), quoted(work.answer.generated(), skip),
                                     quoted(split(task_.questions, work.row, task_.spec).answer, skip)));
    ++answered_;
    tokens_ += std::ssize(work.answer.generated());
    cut_off_ += work.answer.stopped() ? 0 : 1;
  }

  const PredictionTask& task_;
  LanguageModel& model_;
  OrderedLines& lines_;
  std::vector<std::unique_ptr<Work>> slots_;  // Null where free.
  int64_t started_ = 0;
  int64_t answered_ = 0;
  int64_t tokens_ = 0;
  int64_t cut_off_ = 0;
};

}  // namespace

Dataset load_questions(const Job& job, const Tokenizer& tokenizer, const ModelFacts& model, int threads) {
  DataSettings data = job.data;
  data.train_on_prompt = data.packing = false;
  data.mask_history = data.as_questions = true;
  Dataset questions = load_evaluation(std::move(data), job.embedding, tokenizer, model, threads);
  if (questions.evaluation.count() == 0) {
    throw UserError(
        "the job holds out no row, so there is nothing to answer. Hold out more, or give rows to evaluate on.");
  }
  return questions;
}

int64_t context_for(const TokenRows& questions, const ModelSpec& spec, int64_t max_new_tokens) {
  int64_t longest = 0;
  for (int64_t row = 0; row < questions.count(); ++row) {
    const auto [prompt, answer] = split(questions, row, spec);
    if (prompt.empty() || answer.empty()) {
      throw UserError(
          fmt::format("{}: this row has no prompt, so it cannot be answered. Remove it, or raise the cutoff.",
                      questions.origin(row)));
    }
    longest = std::max(longest, std::ssize(prompt));
  }
  return spec.position_limit > 0 ? std::min(longest + max_new_tokens, spec.position_limit) : longest + max_new_tokens;
}

void write_predictions(const PredictionTask& task, LanguageModel& model, const Path& folder) {
  const auto start = std::chrono::steady_clock::now();
  const Path path = folder / "generated_predictions.jsonl";
  OrderedLines lines(path);
  Predictor predictor(task, model, lines);
  predictor.run();
  lines.commit();

  const int64_t rows = task.questions.count();
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  write_json(folder / "predict_results.json", {{"predict_runtime", seconds},
                                               {"predict_samples", rows},
                                               {"predict_samples_per_second", static_cast<double>(rows) / seconds},
                                               {"predict_tokens", predictor.tokens()},
                                               {"predict_cut_off", predictor.cut_off()}});
  log_line(fmt::format("Answered {} with {} in {:.1f} s, into {}.", counted(rows, "row"),
                       counted(predictor.tokens(), "token"), seconds, path.string()));
  if (predictor.cut_off() > 0) {
    log_note(fmt::format("{} had not ended within max_new_tokens, or within the model's positions.",
                         counted(predictor.cut_off(), "answer")));
  }
}

}  // namespace shardfit
