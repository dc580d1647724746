// What the files of the mock driver share. Device memory is host memory, and a stream is a thread.
#ifndef STAND_IN_DRIVER_H_
#define STAND_IN_DRIVER_H_

#include <cuda.h>

#include <condition_variable>
#include <cstring>
#include <deque>
#include <functional>
#include <mutex>

#include "machine.h"

#define EXPORT extern "C"

using Work = std::function<void()>;

// State is never destroyed, since streams' threads outlive the process's destructors.
template <typename T>
T& Forever() {
  return *new T;
}

// devices.cc

struct CUctx_st {
  int device;
};
int DeviceCount();
CUcontext ContextOf(int device);
CUcontext& CurrentContext();

// reports.cc

// Adds to a counter that the tests can read, or raises it to a value.
void Count(const std::string& name, uint64_t amount = 1);
void CountMost(const std::string& name, uint64_t value);
EXPORT uint64_t StandInCount(const char* name);
int Setting(const char* variable, int otherwise);
// Says why on standard error, and returns the code.
CUresult Refuse(CUresult code, const std::string& why);
// As on a card, a kernel that fails spoils every later call.
void FailForGood(const std::string& why);
CUresult StickyError();

// memory.cc

constexpr int kPinned = -1, kAnyDevice = -2;
struct Allocation {
  uint64_t from, size;
  int device;  // Or one of the two above.
};
std::optional<Allocation> FindAllocation(uint64_t address);
void* AllocateGlobals(size_t size);
Work Copy(uint64_t to, uint64_t from, size_t bytes);
Work Fill(uint64_t to, unsigned value, size_t element_bytes, size_t count);

// streams.cc

struct CUstream_st {
  CUcontext context;
  std::deque<Work> queue;  // The first is running.
  std::condition_variable has_work;
  CUgraph capture = nullptr;        // While set, work becomes nodes of it,
  std::vector<CUgraphNode> latest;  // after these.
};
CUstream Resolve(CUstream stream);  // The default stream of the context, for a null one.
CUresult Enqueue(CUstream stream, Work work);
CUresult Synchronize(CUstream stream);
void SynchronizeContext();
int RunningDevice();  // That of the stream whose work is calling.

// kernels.cc

CUresult PrepareLaunch(CUfunction function, std::array<unsigned, 3> grid,
                       std::array<unsigned, 3> block, unsigned shared_bytes, void** parameters,
                       Work* work);

// graphs.cc

CUgraphNode AddNode(CUgraph graph, std::vector<CUgraphNode> after, Work work);
bool IsCapturing();  // On this thread.

#endif  // STAND_IN_DRIVER_H_
