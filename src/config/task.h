// What is learned from the rows. config/ chooses the task, and objectives/ its loss. All other code reads the traits,
// and never asks whose they are.
#pragma once

#include <array>
#include <string_view>

namespace shardfit {

enum class Task { kChat, kPretrain, kEmbedding, kPreference, kRating, kReward };

// What one row of a data file holds.
enum class RowForm {
  kConversation,  // Whose answers are learned.
  kText,          // All of which is learned.
  kRelatedTexts,  // An anchor, a text that is like it, and others that are not.
  kPair,          // A prompt, a chosen answer and a rejected one.
  kRated          // A prompt and an answer that is desirable or not.
};

struct TaskTraits {
  std::string_view stage;  // Its name among a checkpoint's settings.
  RowForm rows = RowForm::kConversation;
  bool has_answers = false;   // A template puts prompts and answers together, and goes with the saved model.
  bool gives_vector = false;  // The model ends at the final norm of a text's last token, which a template may add.
  bool gives_score = false;   // It ends at one number for that token.
  bool has_perplexity = false;
  int extra_forwards = 0;  // Rows that a step scores for each sample, without a gradient.

  // For the model card.
  const char* purpose = "";
  const char* library = "transformers";
  const char* pipeline = "text-generation";
  const char* usage = "chat .";  // Empty: no command runs it.

  constexpr bool compares_answers() const { return rows == RowForm::kPair || rows == RowForm::kRated; }
};

inline constexpr std::array kTaskTraits = {
    TaskTraits{.stage = "sft", .has_answers = true, .purpose = "on conversations"},
    TaskTraits{.stage = "pt", .rows = RowForm::kText, .has_perplexity = true, .purpose = "on plain text"},
    TaskTraits{.stage = "embedding",
               .rows = RowForm::kRelatedTexts,
               .gives_vector = true,
               .purpose = "to embed texts",
               .library = "sentence-transformers",
               .pipeline = "sentence-similarity",
               .usage = "embed . --input texts.txt --output vectors.npy"},
    TaskTraits{.stage = "dpo", .rows = RowForm::kPair, .has_answers = true, .purpose = "on preference pairs"},
    TaskTraits{.stage = "kto",
               .rows = RowForm::kRated,
               .has_answers = true,
               .extra_forwards = 1,
               .purpose = "on rated answers"},
    TaskTraits{.stage = "rm",
               .rows = RowForm::kPair,
               .has_answers = true,
               .gives_score = true,
               .purpose = "as a reward model",
               .pipeline = "text-classification",
               .usage = ""}};

constexpr const TaskTraits& traits_of(Task task) { return kTaskTraits.at(static_cast<std::size_t>(task)); }

}  // namespace shardfit
