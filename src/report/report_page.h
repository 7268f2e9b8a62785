// report.html: one page that needs no other file and no network.
#pragma once

#include <string>
#include <vector>

#include "report/run_folder.h"

namespace shardfit {

// Logs what the runs' readers warn of. Throws UserError.
std::string report_page(const std::vector<RunFiles>& runs);

}  // namespace shardfit
