// Stands in for the NVIDIA driver. An "image" is the path of a kernel that was built for the host.
//
// Blocks run one at a time, and each thread is a fiber. A lane waits at a shuffle or a ballot until
// all the lanes of its mask are there. A warp runs on alone until it meets a block barrier, so one
// that is missing gives wrong results. Every other launch takes blocks, warps and lanes in reverse.
// Memory ordering and the card's rounding are not modelled.
#include <dlfcn.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <mutex>
#include <string>

struct Position {
  unsigned x;
};
Position threadIdx, blockIdx, gridDim;

namespace {

constexpr int kInvalidValue = 1, kInvalidImage = 200, kNotFound = 500, kLaunchFailed = 719;
constexpr unsigned kMostThreads = 1024, kStackBytes = 1 << 17;

using Kernel = void (*)(const void* parameter);
enum State { kReady, kInExchange, kAtBarrier, kDone };

// swapcontext makes a system call and these jumps don't, but AddressSanitizer only follows it.
struct Context {
  ucontext_t whole;
  void* jump[5];
  bool can_jump;
};

__attribute__((noinline)) void Jump(Context& to) { __builtin_longjmp(to.jump, 1); }

__attribute__((noinline)) void Switch(Context& from, Context& to) {
#ifdef __SANITIZE_ADDRESS__
  swapcontext(&from.whole, &to.whole);
#else
  from.can_jump = true;
  if (__builtin_setjmp(from.jump) == 0) to.can_jump ? Jump(to) : void(setcontext(&to.whole));
#endif
}

struct Thread {
  Context context;
  State state;
  unsigned mask, offered, seen[33];  // The last of `seen` is a ballot.
} threads[kMostThreads];

Context scheduler;
Kernel kernel;
const void* parameter;
bool failed, reversed;

unsigned InTurn(unsigned turn, unsigned count) { return reversed ? count - 1 - turn : turn; }

void Wait(State state) {
  Thread& thread = threads[threadIdx.x];
  thread.state = state;
  Switch(thread.context, scheduler);
}

// A fiber serves the same thread of every block.
void Serve() {
  for (;; Wait(kDone)) kernel(parameter);
}

void MakeFibers() {
  for (Thread& thread : threads) {
    ucontext_t& context = thread.context.whole;
    thread.context.can_jump = false;
    getcontext(&context);
    context.uc_stack.ss_sp = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    context.uc_stack.ss_size = kStackBytes;
    makecontext(&context, Serve, 0);
  }
}

// Lets the lanes of each complete mask go on. False if there is none.
bool Release(Thread* warp) {
  bool any = false;
  for (int lane = 0; lane < 32; ++lane) {
    if (warp[lane].state != kInExchange) continue;
    const unsigned mask = warp[lane].mask;
    unsigned present = 0, seen[33] = {};
    for (int i = 0; i < 32; ++i) {
      if (!(mask >> i & 1) || warp[i].state != kInExchange || warp[i].mask != mask) continue;
      present |= 1u << i, seen[i] = warp[i].offered, seen[32] |= (seen[i] & 1) << i;
    }
    for (int i = 0; i < 32 && present == mask; ++i) {
      if (!(mask >> i & 1)) continue;
      warp[i].state = kReady, any = true;
      __builtin_memcpy(warp[i].seen, seen, sizeof seen);
    }
  }
  return any;
}

void RunWarp(unsigned first) {
  do {
    for (unsigned turn = 0; turn < 32; ++turn) {
      threadIdx.x = first + InTurn(turn, 32);
      if (threads[threadIdx.x].state == kReady) Switch(scheduler, threads[threadIdx.x].context);
    }
  } while (Release(threads + first));
}

void RunBlock(unsigned count) {
  for (unsigned done = 0; done < count && !failed;) {
    for (unsigned i = 0; i < count; ++i) threads[i].state = kReady;
    for (unsigned turn = 0; turn < count / 32; ++turn) RunWarp(32 * InTurn(turn, count / 32));
    unsigned waiting = 0;
    for (unsigned i = 0; i < count; ++i) done += threads[i].state == kDone, waiting += threads[i].state == kAtBarrier;
    failed |= done != count && waiting != count;  // Some thread never came.
  }
}

}  // namespace

const unsigned* Exchange(unsigned mask, unsigned offered, unsigned needed) {
  Thread& thread = threads[threadIdx.x];
  failed |= ((needed | 1u << threadIdx.x % 32) & ~mask) != 0;
  thread.mask = mask, thread.offered = offered;
  Wait(kInExchange);
  return thread.seen;
}

void __syncthreads() { Wait(kAtBarrier); }

extern "C" {

int cuGetErrorString(int code, const char** text) {
  *text = code == kLaunchFailed ? "threads disagree about a mask or a barrier" : "the stand-in refused";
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
  return (*found = dlsym(library, (std::string("host_") + name).c_str())) != nullptr ? 0 : kNotFound;
}

int cuLaunchKernel(void* found, unsigned blocks, unsigned, unsigned, unsigned count, unsigned,
                   unsigned, unsigned, void*, void** parameters, void**) {
  static std::mutex mutex;
  std::lock_guard<std::mutex> lock(mutex);
  if (blocks == 0 || count > kMostThreads || count % 32 != 0) return kInvalidValue;
  if (kernel == nullptr || failed) MakeFibers();  // A failed launch leaves some inside its kernel.
  kernel = reinterpret_cast<Kernel>(found), parameter = parameters[0], failed = false, gridDim.x = blocks;
  for (unsigned turn = 0; turn < blocks && !failed; ++turn) {
    blockIdx.x = InTurn(turn, blocks);
    RunBlock(count);
  }
  reversed = !reversed;
  return failed ? kLaunchFailed : 0;
}

}  // extern "C"
