// Puts one lock around all the functions of a DriverTable.

#include <pthread.h>

#include "driver_table.h"

namespace {

// No member takes more than four arguments, and each travels in an integer register.
using Member = Status (*)(uint64_t, uint64_t, uint64_t, uint64_t);
constexpr int n_members = sizeof(DriverTable) / sizeof(Member);

Member originals[n_members];
pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;

template <int member> Status call_in_turn(uint64_t a, uint64_t b, uint64_t c, uint64_t d) {
  pthread_mutex_lock(&turn);
  const Status status = originals[member](a, b, c, d);
  pthread_mutex_unlock(&turn);
  return status;
}

template <int member> void wrap_from(Member* table) {
  originals[member] = table[member];
  table[member] = call_in_turn<member>;
  if constexpr (member + 1 < n_members) wrap_from<member + 1>(table);
}

}  // namespace

// For one table in a process.
extern "C" void wrap_table(Member* table) { wrap_from<0>(table); }
