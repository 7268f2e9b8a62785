#include "base/error.h"
#include "cli/commands.h"

namespace shardfit {

int chat_command(Arguments /*arguments*/) { throw UserError("chat is not built yet."); }

}  // namespace shardfit
