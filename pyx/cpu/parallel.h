// A parallel loop over a process-wide pool of threads. Each extension module that includes this has its own pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <condition_variable>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <new>
#include <thread>

#include "operating_system.h"

namespace ngpnet::cpu {

constexpr int max_threads = 256;

// NGPNET_THREADS if it is a positive number, else the cores that this thread may run on.
inline int thread_count() noexcept {
  const char* setting = std::getenv("NGPNET_THREADS");
  const long long chosen = setting ? std::strtoll(setting, nullptr, 10) : 0;
  return int(std::clamp<long long>(chosen > 0 ? chosen : usable_cores(), 1, max_threads));
}

// A caller always works on its own loop, and idle threads join any loop that has a seat left. So loops can run at
// once, and each finishes even if no thread can be started.
class ThreadPool {
 public:
  struct Loop {
    void (*call)(const void* body, int64_t task, int worker);
    const void* body;
    int64_t n_tasks;
    int n_workers;
    std::atomic<int64_t> next_task{0};
    std::fenv_t rounding = {};    // the caller's, lest a result depend on which thread computes it
    int seated = 1, helping = 0;  // these and `older` are guarded by the pool's mutex
    Loop* older = nullptr;

    void work(int worker) {
      for (int64_t task = next_task++; task < n_tasks; task = next_task++) call(body, task, worker);
    }
  };

  // Never destroyed, since its threads outlive main. A forked child has none of them, and starts afresh.
  static ThreadPool& shared() noexcept {
    alignas(ThreadPool) static char storage[sizeof(ThreadPool)];
    static ThreadPool* const pool = [] {
      call_in_forked_children([] { new (storage) ThreadPool; });
      return new (storage) ThreadPool;
    }();
    return *pool;
  }

  void run(Loop& loop) noexcept {
    std::fegetenv(&loop.rounding);
    std::unique_lock lock(mutex);
    while (n_threads < loop.n_workers - 1 && start_thread()) ++n_threads;
    loop.older = newest;
    newest = &loop;
    lock.unlock();
    for (int worker = 1; worker < loop.n_workers; ++worker) loop_posted.notify_one();
    loop.work(0);
    lock.lock();
    Loop** link = &newest;
    while (*link != &loop) link = &(*link)->older;
    *link = loop.older;
    helper_left.wait(lock, [&] { return loop.helping == 0; });
  }

 private:
  std::mutex mutex;
  std::condition_variable loop_posted, helper_left;
  Loop* newest = nullptr;
  int n_threads = 0;

  bool start_thread() {
    [[maybe_unused]] const SignalsBlocked blocked{};  // so that signals reach the application's own threads
    try {
      std::thread([this] { serve(); }).detach();
      return true;
    } catch (const std::exception&) {
      return false;
    }
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex);
    for (;;) {
      Loop* loop = newest;
      while (loop && loop->seated == loop->n_workers) loop = loop->older;
      if (!loop) {
        loop_posted.wait(lock);
        continue;
      }
      const int worker = loop->seated++;
      ++loop->helping;
      lock.unlock();
      std::fesetenv(&loop->rounding);
      loop->work(worker);
      lock.lock();
      if (--loop->helping == 0) helper_left.notify_all();
    }
  }
};

// Calls `body(task, worker)` for each task in [0, n_tasks), and returns when all are done. Calls that overlap in time
// have different values of `worker`, below `n_workers`. The body must not throw.
template <class Body> void parallel_for(int64_t n_tasks, int n_workers, const Body& body) noexcept {
  const auto call = [](const void* f, int64_t task, int worker) { (*static_cast<const Body*>(f))(task, worker); };
  ThreadPool::Loop loop{call, &body, n_tasks, int(std::min<int64_t>(n_workers, n_tasks))};
  loop.n_workers > 1 ? ThreadPool::shared().run(loop) : loop.work(0);
}

// Calls `body(begin, end)` on the runs of `grain` indices that make up [0, n), whatever the number of threads.
template <class Body> void parallel_ranges(int64_t n, int64_t grain, const Body& body) noexcept {
  parallel_for((n + grain - 1) / grain, n > grain ? thread_count() : 1,
               [&](int64_t task, int) { body(task * grain, std::min(n, (task + 1) * grain)); });
}

}  // namespace ngpnet::cpu
