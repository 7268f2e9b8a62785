#include "base/error.h"
#include "cli/commands.h"

namespace shardfit {

int report_command(Arguments /*arguments*/) { throw UserError("report is not built yet."); }

}  // namespace shardfit
