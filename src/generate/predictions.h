// Answers to a job's evaluation rows, in LLaMA-Factory's generated_predictions.jsonl.
#pragma once

#include "dataset/image_loader.h"
#include "generate/decoding.h"
#include "launch/language_model.h"

namespace shardfit {

// The job's evaluation rows as `evaluation`, each with only its last answer learned. Throws UserError.
Dataset load_questions(const Job& job, const Tokenizer& tokenizer, const ModelFacts& model, int threads);

// The tokens that the longest of them takes with its answer.
int64_t context_for(const TokenRows& questions, const ModelSpec& spec, int64_t max_new_tokens);

// Holds references.
struct PredictionTask {
  const TokenRows& questions;
  const Tokenizer& tokenizer;
  const ModelSpec& spec;
  const Decoding& decoding;
  InferenceShape shape;  // The model's.
  int64_t seed;
  ImageLoader& images;  // Of `questions`.
};

// Writes that file, which appears only once it is whole, and predict_results.json. Throws RunError.
void write_predictions(const PredictionTask& task, LanguageModel& model, const Path& folder);

}  // namespace shardfit
