// The commands. Each returns its exit status, or throws.
#pragma once

#include "cli/arguments.h"

namespace shardfit {

int train_command(const Arguments& arguments, Dialect dialect);
int run_command(Arguments arguments);
int plan_command(Arguments arguments);
int estimate_command(Arguments arguments);
int preview_command(Arguments arguments);
int export_command(const Arguments& arguments);
int embed_command(Arguments arguments);
int chat_command(Arguments arguments);
int report_command(Arguments arguments);
int doctor_command(Arguments arguments);
int completion_command(const Arguments& arguments);

}  // namespace shardfit
