// A small valid job on disk, to which tests add lines and arguments.
#pragma once

#include "config/load.h"
#include "support/files.h"

namespace shardfit::test {

using Words = std::vector<std::string>;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

class JobTest : public testing::Test {
 protected:
  static constexpr const char* kFiveLines =
      "model_name_or_path: org/model\ndo_train: true\nfinetuning_type: full\ndataset: a\noutput_dir: out\n";

  // `lines` start at line 6 of job.yaml.
  Job load(const std::string& lines, Words arguments = {}, Purpose purpose = Purpose::kTrain) {
    arguments.insert(arguments.begin(), dir_.write("job.yaml", kFiveLines + lines));
    return load_job(arguments, purpose, [this](const ResourceSettings& resources) {
      ++times_counted_;
      return resources.nproc.value_or(2);
    });
  }
  std::string refused(const std::string& lines, const Words& arguments = {}, Purpose purpose = Purpose::kTrain) {
    return refusal([&] { load(lines, arguments, purpose); });
  }

  TempDir dir_;
  int times_counted_ = 0;
};

// Sets a variable, or leaves it unset, and removes it again.
class Variable {
 public:
  explicit Variable(const char* name, const char* value = nullptr) : name_(name) {
    value != nullptr ? setenv(name, value, 1) : unsetenv(name);
  }
  Variable(const Variable&) = delete;
  Variable& operator=(const Variable&) = delete;
  ~Variable() { unsetenv(name_); }

 private:
  const char* name_;
};

inline int eight_ranks(const ResourceSettings& /*resources*/) { return 8; }

}  // namespace shardfit::test
