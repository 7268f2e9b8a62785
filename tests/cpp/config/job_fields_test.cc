#include "config/job_fields.h"

#include <gtest/gtest.h>

#include "config/field_list.h"

namespace shardfit {
namespace {

TEST(JobFields, AMemberThatIsNotListedIsNoticed) {
  struct Two {
    std::optional<int> first;
    std::vector<std::string> second;
  } const two;
  config::FieldList list(kOnUpdate);
  list.add(kOnUpdate, "first", two.first);
  EXPECT_THROW(list.close(two), std::logic_error);
  list.pass_over(two.second);
  EXPECT_NO_THROW(list.close(two));
}

TEST(JobFields, AFieldShowsOnlyWhereItBears) {
  Job job;
  job.data.cutoff_len = 77;
  EXPECT_NE(job_fields(job, kOnEncoding), job_fields(Job{}, kOnEncoding));
  EXPECT_EQ(job_fields(job, ~unsigned{kOnEncoding}), job_fields(Job{}, ~unsigned{kOnEncoding}));
  EXPECT_EQ(job_settings(job, 2).at("total_train_batch_size"), 16);
}

}  // namespace
}  // namespace shardfit
