// The end of a run: its result files, and the summary on the screen.
#pragma once

#include <array>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "checkpoint/own_files.h"
#include "report/records.h"

namespace shardfit {

struct PhaseColumn {
  const char* key;  // In train_results.json.
  const char* label;
  double PhaseSeconds::*seconds;
};

constexpr std::array<PhaseColumn, 5> kPhases{
    {{"forward", "forward", &PhaseSeconds::forward},
     {"backward", "backward", &PhaseSeconds::backward},
     {"update", "update", &PhaseSeconds::update},
     {"waiting_for_ranks", "waiting for ranks", &PhaseSeconds::waiting_for_ranks},
     {"waiting_for_copies", "waiting for copies", &PhaseSeconds::waiting_for_copies}}};

inline double per_second(int64_t count, double seconds) { return seconds > 0 ? count / seconds : 0; }

// "1.2345" or "not finite".
std::string loss_text(double loss);
std::string metrics_text(const EvaluationRecord& record);

// Under the Trainer's names, as in eval_results.json.
nlohmann::json results_of(const EvaluationRecord& record);

// train_results.json, all_results.json and, after an evaluation, eval_results.json. `results` has the Trainer's keys.
void write_results(OwnFiles& own, nlohmann::json results, const RunTotals& totals, bool with_perplexity);

// `first_step` is the checkpoint's step after a resume, otherwise 0. `last_good` is the last step that was not skipped.
void print_outcome(const RunOutcome& outcome, const RunTotals& totals, int64_t first_step, const StepRecord& last_good);
void print_resources(const RunTotals& totals);  // Ends with planned beside measured memory.

}  // namespace shardfit
