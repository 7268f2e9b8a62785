// What became of the rows of a job's data files, and how many of them a job may lose.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "config/job.h"

namespace shardfit {

// In each warning about rows that are lost.
constexpr std::string_view kLeftOutBecause = " left out because ";

// Of training and evaluation together. A row counts once, however often it is drawn. Stored as it is in a token file.
struct RowTally {
  int64_t read = 0;
  int64_t unreadable = 0;
  int64_t unusable = 0;            // Too long, with nothing to learn, or beyond the template.
  int64_t copies_of_held_out = 0;  // Rows of the training data that the evaluation data has too.
  int64_t cut = 0;
  int64_t not_held_out = 0;  // Evaluation rows that are trained on too: all of them, or none.

  // A row that sampling passes over is not tokenised, so it is not known to be unusable.
  int64_t drawn = 0;
  int64_t drawn_and_lost = 0;

  // Of packed pretraining.
  int64_t tokens_in_blocks = 0;
  int64_t tokens_left_over = 0;

  int64_t left_out() const { return unreadable + unusable + copies_of_held_out; }
};

// Throws UserError, with the causes that `warnings` give, if more is lost than `max_dropped_rows` allows.
void check_losses(const RowTally& tally, const DataSettings& settings, const std::vector<std::string>& warnings);

}  // namespace shardfit
