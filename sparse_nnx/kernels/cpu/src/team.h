// Spreads the phases of one kernel call over XLA's thread pool.
#ifndef SPARSE_NNX_TEAM_H_
#define SPARSE_NNX_TEAM_H_

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "xla/ffi/api/ffi.h"

namespace sparse_nnx {

// Treats denormals as zero, as XLA does, so that no result depends on the thread that made it.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(Get()) { Set(saved_ | kFlags); }
  ~FlushDenormals() { Set(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlags = 0x8040;
  static uint64_t Get() { return _mm_getcsr(); }
  static void Set(uint64_t state) { _mm_setcsr(static_cast<unsigned>(state)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlags = 1 << 24;
  static uint64_t Get() {
    uint64_t state;
    asm volatile("mrs %0, fpcr" : "=r"(state));
    return state;
  }
  static void Set(uint64_t state) { asm volatile("msr fpcr, %0" : : "r"(state)); }
#else
  static constexpr uint64_t kFlags = 0;
  static uint64_t Get() { return 0; }
  static void Set(uint64_t) {}
#endif
  uint64_t saved_;
};

// Helpers are woken once and then stay for every phase, as waking costs more than a short phase.
// The caller works too and waits only for tasks that have begun, so a busy pool can't block it.
class Team {
 public:
  Team(xla::ffi::ThreadPool& pool, int64_t useful_threads) : shared_(std::make_shared<Shared>()) {
    for (int64_t i = 1; i < std::min(useful_threads, pool.num_threads()); ++i) {
      pool.Schedule([shared = shared_] { Help(*shared); });
    }
  }
  ~Team() { shared_->closed = true; }

  // Calls task(0) to task(count - 1), and returns when all are done. At most kPhases times.
  void Run(int64_t count, std::function<void(int64_t)> task) {
    Phase& phase = shared_->phases.at(shared_->published);
    phase.count = count;
    phase.task = &task;
    ++shared_->published;
    Work(phase);
    while (phase.done < count) std::this_thread::yield();
  }

 private:
  static constexpr int kPhases = 4;
  struct Phase {
    int64_t count = 0;
    const std::function<void(int64_t)>* task = nullptr;
    std::atomic<int64_t> next{0}, done{0};
  };
  struct Shared {
    std::array<Phase, kPhases> phases;
    std::atomic<int> published{0};
    std::atomic<bool> closed{false};
  };

  static void Work(Phase& phase) {
    FlushDenormals flush;
    for (int64_t i; (i = phase.next++) < phase.count; ++phase.done) (*phase.task)(i);
  }
  static void Help(Shared& shared) {
    for (int seen = 0; !shared.closed;) {
      if (seen < shared.published) {
        Work(shared.phases[seen++]);
      } else {
        std::this_thread::yield();
      }
    }
  }

  std::shared_ptr<Shared> shared_;
};

}  // namespace sparse_nnx

#endif  // SPARSE_NNX_TEAM_H_
