#include "base/error.h"
#include "cli/commands.h"

namespace shardfit {

int doctor_command(Arguments /*arguments*/) { throw UserError("doctor is not built yet."); }

}  // namespace shardfit
