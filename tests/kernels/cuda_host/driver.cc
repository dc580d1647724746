// Stands in for the NVIDIA driver. An "image" is the path of a kernel that was built for the host.
//
// If the kernel's lanes talk to each other, each gets a fiber, which waits at a shuffle until all
// the lanes of its mask are there. Every other launch takes warps and lanes in reverse. Shared
// memory, memory ordering and the card's rounding are not modelled.
#include <dlfcn.h>
#include <ucontext.h>

#include <mutex>

struct Position {
  unsigned x;
};
Position threadIdx, blockIdx;

namespace {

constexpr int kInvalidValue = 1, kInvalidImage = 200, kNotFound = 500, kLaunchFailed = 719;

struct Kernel {
  void (*run)(const void* parameter);
  bool synchronizes;
};

struct Lane {
  ucontext_t context;
  unsigned waits_for;  // A mask, or 0 while it can run.
  float offered, seen[32];
  bool done;
  alignas(64) char stack[1 << 17];
} lanes[32];

ucontext_t scheduler;
const Kernel* kernel;
const void* parameter;
bool failed, reversed;

Lane& Wait(unsigned mask, float value) {
  Lane& lane = lanes[threadIdx.x % 32];
  failed |= !(mask >> threadIdx.x % 32 & 1);
  lane.waits_for = mask, lane.offered = value;
  swapcontext(&lane.context, &scheduler);
  return lane;
}

void RunLane() {
  kernel->run(parameter);
  lanes[threadIdx.x % 32].done = true;
}

// Lets the lanes of each complete mask go on. False if there is none.
bool Release() {
  bool any = false;
  for (const Lane& lane : lanes) {
    const unsigned mask = lane.waits_for;
    bool complete = mask != 0;
    for (int i = 0; i < 32; ++i) complete &= !(mask >> i & 1) || lanes[i].waits_for == mask;
    for (int i = 0; i < 32 && complete; ++i) {
      if (!(mask >> i & 1)) continue;
      lanes[i].waits_for = 0, any = true;
      for (int j = 0; j < 32; ++j) lanes[i].seen[j] = lanes[j].offered;
    }
  }
  return any;
}

void RunWarp(unsigned first_thread) {
  for (Lane& lane : lanes) {
    lane.done = false, lane.waits_for = 0;
    if (!kernel->synchronizes) continue;
    getcontext(&lane.context);
    lane.context.uc_stack.ss_sp = lane.stack, lane.context.uc_stack.ss_size = sizeof lane.stack;
    lane.context.uc_link = &scheduler;
    makecontext(&lane.context, RunLane, 0);
  }
  do {
    for (int turn = 0; turn < 32; ++turn) {
      threadIdx.x = first_thread + (reversed ? 31 - turn : turn);
      Lane& lane = lanes[threadIdx.x % 32];
      if (lane.done || lane.waits_for != 0) continue;
      kernel->synchronizes ? void(swapcontext(&scheduler, &lane.context)) : RunLane();
    }
  } while (Release());
  for (const Lane& lane : lanes) failed |= !lane.done;  // A lane of its mask never came.
}

}  // namespace

float __shfl_xor_sync(unsigned mask, float value, int away) {
  const unsigned other = threadIdx.x % 32 ^ away;
  failed |= !(mask >> other & 1);
  return Wait(mask, value).seen[other];
}

void __syncwarp(unsigned mask) { Wait(mask, 0); }

extern "C" {

void SetReversed(bool value) { reversed = value; }

int cuGetErrorString(int code, const char** text) {
  *text = code == kLaunchFailed ? "lanes disagree about a mask" : "the stand-in refused";
  return 0;
}
int cuStreamGetCtx(void*, void**) { return 0; }
int cuCtxPushCurrent_v2(void*) { return 0; }
int cuCtxPopCurrent_v2(void**) { return 0; }
int cuKernelGetFunction(void**, void* found) { return found != nullptr ? 0 : kInvalidValue; }

int cuLibraryLoadData(void** library, const char* path, void*, void*, unsigned, void*, void*, unsigned) {
  return (*library = dlopen(path, RTLD_NOW)) != nullptr ? 0 : kInvalidImage;
}

int cuLibraryGetKernel(void** found, void* library, const char* name) {
  *found = dlsym(library, "host_kernel");
  return dlsym(library, name) != nullptr ? 0 : kNotFound;
}

int cuLaunchKernel(void* found, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned,
                   unsigned, unsigned, void*, void** parameters, void**) {
  static std::mutex mutex;
  std::lock_guard<std::mutex> lock(mutex);
  if (blocks == 0 || threads > 1024) return kInvalidValue;
  kernel = static_cast<const Kernel*>(found), parameter = parameters[0], failed = false;
  for (unsigned turn = 0, warps = blocks * threads / 32; turn < warps; ++turn) {
    const unsigned warp = reversed ? warps - 1 - turn : turn;
    blockIdx.x = warp * 32 / threads;
    RunWarp(warp * 32 % threads);
  }
  reversed = !reversed;
  return failed ? kLaunchFailed : 0;
}

}  // extern "C"
