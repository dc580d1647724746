// Spreads the phases of one kernel call over XLA's thread pool.
#ifndef SPARSE_NNX_TEAM_H_
#define SPARSE_NNX_TEAM_H_

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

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

// Runs the phases of one call on the caller's thread and on helpers from a pool.
//
// Helpers are woken once and then stay for every phase, as waking costs more than a short phase.
// The caller works too, and waits only for tasks that have begun. So it never depends on a helper
// being started, and a busy pool can't block it.
class Team {
 public:
  template <typename Pool>
  Team(Pool& pool, int64_t useful_threads) : shared_(std::make_shared<Shared>()) {
    const int64_t threads = pool.num_threads();
    // Helpers that still wait in the queue show that the pool is busy. More would only pile up.
    for (int64_t i = 1; i < std::min(useful_threads, threads) && Queued::count < threads; ++i) {
      pool.Schedule([shared = shared_, queued = std::make_shared<Queued>()]() mutable {
        queued.reset();
        // A pool whose queue is full runs the task at once, on the thread that scheduled it.
        if (std::this_thread::get_id() != shared->caller) Help(*shared);
      });
    }
  }

  // Calls task(0) to task(count - 1), and returns when all are done. At most kPhases times.
  // If tasks throw, the rest are skipped, and the first exception is thrown here.
  void Run(int64_t count, const std::function<void(int64_t)>& task) {
    Shared& shared = *shared_;
    Phase& phase = shared.phases.at(shared.published);
    phase.count = count;
    phase.task = &task;
    ++shared.published;
    shared.Notify();
    Work(shared, phase);
    shared.Await([&] { return phase.done == count; });
    if (shared.failed) std::rethrow_exception(std::exchange(shared.error, nullptr));
  }

 private:
  static constexpr int kPhases = 4;
  static constexpr std::chrono::microseconds kLongestSpin{100};

  // Counts a helper for as long as it waits in a pool's queue.
  struct Queued {
    static inline std::atomic<int64_t> count{0};
    Queued() { ++count; }
    ~Queued() { --count; }
  };

  struct Phase {
    int64_t count = 0;
    const std::function<void(int64_t)>* task = nullptr;
    std::atomic<int64_t> next{0}, done{0};
  };

  struct Shared {
    const std::thread::id caller = std::this_thread::get_id();
    std::array<Phase, kPhases> phases;
    std::atomic<int> published{0}, sleepers{0};
    std::atomic<bool> closed{false}, failed{false};
    std::exception_ptr error;  // Written by the one thread that sets `failed`.
    std::mutex mutex;
    std::condition_variable changed;

    // Spins briefly and then sleeps, since the thread that it waits for may need this core.
    template <typename Condition>
    void Await(Condition holds) {
      const auto deadline = std::chrono::steady_clock::now() + kLongestSpin;
      while (!holds() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
      if (holds()) return;
      std::unique_lock<std::mutex> lock(mutex);
      ++sleepers;
      changed.wait(lock, holds);
      --sleepers;
    }

    void Notify() {
      if (sleepers == 0) return;
      std::lock_guard<std::mutex> lock(mutex);
      changed.notify_all();
    }
  };

  // Lets the helpers go when the team ends, also if its constructor throws.
  struct Closer {
    Shared& shared;
    ~Closer() {
      shared.closed = true;
      shared.Notify();
    }
  };

  static void Work(Shared& shared, Phase& phase) {
    FlushDenormals flush;
    for (int64_t i; (i = phase.next++) < phase.count;) {
      try {
        if (!shared.failed) (*phase.task)(i);
      } catch (...) {
        if (!shared.failed.exchange(true)) shared.error = std::current_exception();
      }
      if (++phase.done == phase.count) shared.Notify();
    }
  }

  static void Help(Shared& shared) {
    for (int seen = 0;; Work(shared, shared.phases[seen++])) {
      shared.Await([&] { return shared.closed || seen < shared.published; });
      if (shared.closed) return;
    }
  }

  std::shared_ptr<Shared> shared_;
  Closer closer_{*shared_};
};

}  // namespace sparse_nnx

#endif  // SPARSE_NNX_TEAM_H_
