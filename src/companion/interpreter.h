// Which Python runs the companion, and what it may import.
#pragma once

#include <string>
#include <vector>

#include "base/files.h"

namespace shardfit {

// SHARDFIT_PYTHON, or else the first that exists of: the Python of SHARDFIT_TORCH's environment, the one that a source
// build was made with, the one beside the program, and a bare "python3", for PATH to resolve.
Path find_python();

// The program's variables as NAME=value, without the working folder in PYTHONPATH: a json.py among the user's files is
// not a library.
std::vector<std::string> python_environment();

}  // namespace shardfit
