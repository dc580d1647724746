// Counters and errors.
#include <atomic>

#include "driver.h"

namespace {

auto& mutex = Forever<std::mutex>();
auto& counters = Forever<std::map<std::string, uint64_t>>();
std::atomic<CUresult> sticky_error{CUDA_SUCCESS};

}  // namespace

void Count(const std::string& name, uint64_t amount) {
  std::lock_guard lock(mutex);
  counters[name] += amount;
}

void CountMost(const std::string& name, uint64_t value) {
  std::lock_guard lock(mutex);
  counters[name] = std::max(counters[name], value);
}

uint64_t StandInCount(const char* name) {
  std::lock_guard lock(mutex);
  return counters[name];
}

EXPORT void StandInResetCounts() {
  std::lock_guard lock(mutex);
  counters.clear();
}

int Setting(const char* variable, int otherwise) {
  const char* text = getenv(variable);
  return text == nullptr ? otherwise : atoi(text);
}

CUresult Refuse(CUresult code, const std::string& why) {
  fprintf(stderr, "The stand-in card refuses: %s\n", why.c_str());
  return code;
}

void FailForGood(const std::string& why) { sticky_error = Refuse(CUDA_ERROR_LAUNCH_FAILED, why); }
CUresult StickyError() { return sticky_error; }

// Every call of cuda.h that these files lack ends here.
EXPORT int StandInMissing(const char* name) {
  return Refuse(CUDA_ERROR_NOT_SUPPORTED, std::string(name) + " is not implemented");
}

// NVRTC asks for the driver's private functions, and does without them.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "the stand-in card has said why on standard error";
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult, const char** text) {
  *text = "CUDA_ERROR_STAND_IN";
  return CUDA_SUCCESS;
}
