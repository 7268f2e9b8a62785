// do_predict: answers to a job's evaluation rows, by the model that the job names or by the one that it has trained.
#pragma once

#include "plan/inference.h"
#include "run/preparation.h"

namespace shardfit {

// One process answers, once the ranks have ended, and within what they were allowed.
class Prediction {
 public:
  // Reads the rows and plans, so that a job which could not predict is refused before it trains. `inputs` has its
  // tokenizer, and `node` is this machine with the job's ranks. Throws UserError and DoesNotFit.
  Prediction(const Preparation& inputs, const Hardware& node);

  // With the model or the adapter that the job has saved in `result`, and into that folder.
  void run_on_result(const Path& result) const;

 private:
  friend int predict_only(const Job& job);

  InferencePlan plan_for(const PreparedJob& model) const;
  void run(Preparation& model, const Path& folder) const;

  Job job_;
  Hardware node_;
  Dataset questions_;
};

// All of a job that does not train. Returns the exit status, or throws.
int predict_only(const Job& job);

}  // namespace shardfit
