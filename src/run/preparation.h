// From a Job to a PreparedJob, in stages: the cheap checks first, and the download of the weights last.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "config/load.h"
#include "launch/engine.h"
#include "tuning/tuned_model.h"

namespace shardfit {

// Every stage throws UserError.
class Preparation {
 public:
  struct Options {
    bool show_progress = true;
    Path vectors_file;          // If given, the job only computes vectors.
    bool frozen = false;        // Nothing is trained or saved: the model only computes.
    bool checks_output = true;  // Off where only the ranks together can tell whose checkpoints are in the folder.
  };

  // Reads the model's config and its tokenizer, and settles the precision, the cutoff and what is trained. Only a plan
  // can do without a tokenizer, or without the adapter that its job starts from.
  Preparation(Job job, Purpose purpose) : Preparation(std::move(job), purpose, Options{}) {}
  Preparation(Job job, Purpose purpose, const Options& options);

  // Whether the vision tower, if there is one, is part of the model. read_data() sets it by the rows.
  void use_tower(bool used);

  void read_data(int threads);
  void read_texts(const Path& file, int threads);

  void check_positions(Dataset& dataset) const;  // Adds a warning if a row is longer than the model was made for.

  // Downloads them if need be. Returns whether they showed something that an earlier plan did not know.
  bool find_weights();

  // Throws if the run could harm its inputs or an earlier result. Once the weights are found, follows their links too.
  void check_output() const;

  void make_side_files();  // After all of the above.
  void release_tokenizer();

  PreparedJob& prepared() { return prepared_; }
  const PreparedJob& prepared() const { return prepared_; }
  bool has_tokenizer() const { return tokenizer_.has_value(); }
  const Tokenizer& tokenizer() const;
  ModelFacts facts() const;
  Workload workload() const;
  TunedModel tuned_for(const Job& job) const;  // The model under this job, or a changed one. Throws UserError.

  // Those of the job, the tuning and the data.
  std::vector<std::string> notes() const;
  std::vector<std::string> warnings() const;

 private:
  void settle_cutoff();
  void check_template();
  bool see_to_stopping();
  void read_tokenizer();
  void keep_tokens_of(const Path& adapter);
  void forget_absent_adapters();
  void tune();

  PreparedJob prepared_;
  Purpose purpose_;
  bool show_progress_;
  ModelSpec described_;  // By config.json alone.
  ModelSpec stored_;     // Before any tuning.
  TuningInputs tuning_inputs_;
  TunedModel tuned_;
  bool stopping_is_checked_ = false;
  std::string head_for_stopping_;  // A module that is trained whole beside those that the job names, or empty.
  Path tokenizer_folder_;
  std::optional<Tokenizer> tokenizer_;
};

}  // namespace shardfit
