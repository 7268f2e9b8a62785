// Readers for the course of a run, in both dialects: where it starts, which model it keeps, and what it generates.
#pragma once

#include "config/settings.h"

namespace shardfit::config {

// A key that is neither given nor has a default stays unset.
GenerationSettings read_generation(const Settings& settings);

// Fills in `trains`, `predicts` and `generation`. It comes before the data is read.
void read_prediction(Settings& settings, Job& job);

// These need the job's data and output.
void choose_rows_to_evaluate(Settings& settings, Purpose purpose, Job& job);
void read_best_model(Settings& settings, Job& job, Problems& problems);
ResumeSettings read_resume(Settings& settings, const Job& job);

}  // namespace shardfit::config
