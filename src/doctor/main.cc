// The entry of `shardfit doctor`, in both engine modules.
#include "comm/platform.h"
#include "doctor/examination.h"

void shardfit_examine_rank(const shardfit::ExaminationRequest& request) {
  shardfit::examine_rank(request, shardfit::module_platform());
}
