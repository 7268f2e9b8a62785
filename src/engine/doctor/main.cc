// The entry of `shardfit doctor`, in both engine modules.
#include "doctor/examination.h"
#include "platform/platform.h"

void shardfit_examine_rank(const shardfit::ExaminationRequest& request) {
  shardfit::examine_rank(request, shardfit::module_platform());
}
