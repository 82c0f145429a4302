// All that the C++ needs from the operating system beyond the standard library.
#pragma once

#include <cstdint>
#include <thread>

#ifdef _WIN32
#ifndef NOMINMAX
#define NOMINMAX
#endif
#define NOGDI
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace ngpnet {

// The cores that this thread may run on, or 0 if that is unknown.
inline int usable_cores() noexcept {
#ifdef __linux__
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
#endif
  return int(std::thread::hardware_concurrency());
}

#ifdef _WIN32

// Windows has no fork, and gives Ctrl-C a thread of its own.
inline void call_in_forked_children(void (*)()) noexcept {}
struct SignalsBlocked {};

inline bool is_mapped(uint64_t address) noexcept {
  MEMORY_BASIC_INFORMATION region;
  return VirtualQuery(reinterpret_cast<void*>(address), &region, sizeof region) && region.State == MEM_COMMIT;
}

#else

inline void call_in_forked_children(void (*handler)()) noexcept { pthread_atfork(nullptr, nullptr, handler); }

// A thread that is started while this lives never gets a signal.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
  }
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &previous, nullptr); }

 private:
  sigset_t previous;
};

// This `msync` does nothing, but fails on a page that is not mapped.
inline bool is_mapped(uint64_t address) noexcept {
  return msync(reinterpret_cast<void*>(address & -uint64_t(sysconf(_SC_PAGESIZE))), 1, MS_ASYNC) == 0;
}

#endif

}  // namespace ngpnet
