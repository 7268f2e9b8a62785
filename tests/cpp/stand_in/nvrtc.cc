// libnvrtc. A program's "machine code" is its name. The real one takes seconds in each rank, and tests/cpp/cuda runs
// it.
#include <nvrtc.h>

#include <cstring>
#include <string>

#include "stand_in/card.h"

struct _nvrtcProgram {
  std::string name;
};

extern "C" {

nvrtcResult nvrtcGetNumSupportedArchs(int* count) { return *count = 1, NVRTC_SUCCESS; }
nvrtcResult nvrtcGetSupportedArchs(int* known) { return *known = stand_in::settings().capability, NVRTC_SUCCESS; }

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char*, const char* name, int, const char* const*,
                               const char* const*) {
  *program = new _nvrtcProgram{name};
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) { return delete *program, NVRTC_SUCCESS; }
nvrtcResult nvrtcCompileProgram(nvrtcProgram, int, const char* const*) { return NVRTC_SUCCESS; }

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, std::size_t* size) {
  *size = program->name.size() + 1;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* code) {
  std::memcpy(code, program->name.c_str(), program->name.size() + 1);
  return NVRTC_SUCCESS;
}

}  // extern "C"
