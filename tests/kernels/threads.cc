// Stresses the kernels' threading without XLA, so that ThreadSanitizer sees every thread.
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <numeric>
#include <random>

#include "sort.h"

using namespace sparse_nnx;

#define CHECK(holds) ((holds) ? void() : (std::printf("Failed: %s\n", #holds), std::exit(1)))

// As XLA's pool does, it runs a task on the caller's thread when its queue is full.
class Pool {
 public:
  Pool(int threads, size_t room) : room_(room) {
    for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { Serve(); });
  }
  ~Pool() {
    Set(closed_, true);
    for (auto& thread : threads_) thread.join();
  }
  int64_t num_threads() const { return threads_.size(); }
  void Pause(bool paused) { Set(paused_, paused); }
  size_t waiting() { return std::lock_guard(mutex_), tasks_.size(); }

  void Schedule(std::function<void()> task) {
    std::unique_lock lock(mutex_);
    if (tasks_.size() >= room_) return lock.unlock(), task();
    tasks_.push_back(std::move(task));
    changed_.notify_one();
  }

 private:
  void Set(bool& flag, bool value) {
    std::lock_guard lock(mutex_);
    flag = value;
    changed_.notify_all();
  }
  void Serve() {
    for (std::unique_lock lock(mutex_);; lock.lock()) {
      changed_.wait(lock, [&] { return closed_ || (!paused_ && !tasks_.empty()); });
      if (tasks_.empty()) return;
      auto task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
    }
  }

  const size_t room_;
  bool closed_ = false, paused_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  std::vector<std::thread> threads_;
};

// Adds ones to random rows of a table through the real update, and compares with a plain count.
void Train(Pool& pool, int seed, int steps) {
  constexpr int kRows = 5000, kWidth = 16, kIds = 20000;
  std::mt19937 random(seed);
  std::vector<float> table(kRows * kWidth), ones(kIds * kWidth, 1.0f), expected(kRows);
  std::vector<int32_t> rows(kIds);
  std::vector<Entry> entries(kIds);
  const UpdateJob job{{{table.data(), false}}, {{Op::add_f, 2, 1, {0, 1, 1}}}, {1}, {0}, 2, kWidth, kWidth, kWidth};
  for (int step = 0; step < steps; ++step) {
    for (int32_t& row : rows) ++expected[row = random() % kRows];
    const std::vector<Group> groups{{rows.data(), nullptr, nullptr, reinterpret_cast<char*>(ones.data()), kIds, kIds, 1, 0, kRows}};
    const BagNumbers numbers(groups);
    const auto blocks = numbers.Blocks(groups, kWidth);
    Team team(pool, 4);
    CHECK(Sorter(groups, entries.data(), nullptr).Sort(team) == kIds);
    const auto shares = Shares({entries.data(), nullptr, kIds, blocks.data(), numbers.shift, kWidth});
    team.Run(shares.size(), [&](int64_t i) { BestKernels().update(job, shares[i]); });
  }
  for (int row = 0; row < kRows; ++row) CHECK(table[row * kWidth] == expected[row]);
}

void ManyCallers(size_t room, int steps) {
  Pool pool(4, room);
  std::vector<std::thread> callers;
  for (int i = 0; i < 8; ++i) callers.emplace_back(Train, std::ref(pool), i, steps);
  for (auto& caller : callers) caller.join();
}

void HelpersDoNotPileUp() {
  Pool pool(4, 1000);
  pool.Pause(true);
  Train(pool, 0, 20);
  CHECK(pool.waiting() <= 4);
}

void ExceptionsReachTheCaller() {
  Pool pool(4, 1000);
  int caught = 0;
  for (int i = 0; i < 200; ++i) {
    std::vector<int> freed_after_the_call(64);
    try {
      Team(pool, 4).Run(64, [&](int64_t task) {
        std::this_thread::sleep_for(std::chrono::microseconds(10));
        if (++freed_after_the_call[task] && task >= i % 64) throw std::bad_alloc();
      });
    } catch (const std::bad_alloc&) {
      ++caught;
    }
  }
  CHECK(caught == 200);
  Train(pool, 0, 2);
}

int main(int, char** arguments) {
  for (size_t room : {0, 1, 1000}) ManyCallers(room, std::atoi(arguments[1]));
  HelpersDoNotPileUp();
  ExceptionsReachTheCaller();
  std::puts("The threading checks passed.");
}
