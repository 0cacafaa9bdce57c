// Shares a loop among XLA's threads, and gives each thread memory of its own.
#pragma once

#include <sched.h>
#include <stdlib.h>
#include <time.h>

#include "call.h"

// Waking a thread pays only if it then gets about this many multiplications to do.
constexpr int64_t kWorkPerThread = 1 << 17;
constexpr int64_t kMostThreads = 256;
constexpr int64_t kLingerNanoseconds = 1000000;

// Memory that grows on demand, and lasts as long as its owner.
class Scratch {
 public:
  ~Scratch() { free(memory_); }

  // The earlier contents are lost. The result is null if there is no memory.
  float* floats(int64_t count) {
    if (count > size_ || !memory_) {
      free(memory_);
      size_ = count;
      memory_ = static_cast<float*>(aligned_alloc(kCacheLine, round_up(4 * count + 1, kCacheLine)));
    }
    return memory_;
  }

 private:
  float* memory_ = nullptr;
  int64_t size_ = 0;
};

static thread_local Scratch thread_scratch;
constexpr Error kOutOfMemory = "A jaxllm CPU kernel could not allocate its working memory";

static int64_t thread_count(const Call& call) {
  int64_t count = 1;
  XLA_FFI_ThreadPool_NumThreads_Args args{XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE, nullptr,
                                          call.ctx, &count};
  return call.succeeded(call.api->XLA_FFI_ThreadPool_NumThreads(&args))
             ? min(max<int64_t>(count, 1), kMostThreads)
             : 1;
}

static int64_t nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000 + now.tv_nsec;
}

// One turn of a waiting loop. Now and then it gives way, as the awaited thread may need this core.
INLINE void wait_a_turn(int64_t turn) {
  turn % 64 ? relax() : void(sched_yield());
}

// A helper may start long after the loop has ended, so the last thread to leave frees this.
struct Loop {
  Error (*run)(const void* body, int64_t begin, int64_t end);
  const void* body;
  int64_t count, threads, users, joined, done;
  Error error;
  int64_t taken[kMostThreads];  // How much of each thread's share has been begun.

  // A thread goes through a share of its own, so that it reads memory in order and finds its rows
  // of the call before in its cache. Then it helps with the others.
  void work(int64_t own) {
    for (int64_t i = 0; i < threads; ++i) work_on((own + i) % threads);
  }

  // Ranges get shorter and shorter, so that all threads end together.
  void work_on(int64_t share) {
    const int64_t first = count * share / threads, size = count * (share + 1) / threads - first;
    for (int64_t begin; (begin = __atomic_load_n(taken + share, __ATOMIC_RELAXED)) < size;) {
      const int64_t end = begin + ceil_div(size - begin, 2);
      if (!__atomic_compare_exchange_n(taken + share, &begin, end, false, __ATOMIC_RELAXED,
                                       __ATOMIC_RELAXED))
        continue;
      if (Error failure = run(body, first + begin, first + end))
        __atomic_store_n(&error, failure, __ATOMIC_RELAXED);
      __atomic_add_fetch(&done, end - begin, __ATOMIC_RELEASE);
    }
  }

  void leave() {
    if (!__atomic_sub_fetch(&users, 1, __ATOMIC_ACQ_REL)) free(this);
  }
};

// A step makes hundreds of short calls, and waking a thread for each would take a good part of
// them. So a helper that has finished waits briefly at a seat, where the next call finds it.
struct alignas(kCacheLine) Seat {
  static constexpr uintptr_t kEmpty = 0, kWaiting = 1, kDismissed = 2;
  uintptr_t state;  // One of those, or else the helper's next loop.

  bool change(uintptr_t from, uintptr_t to) {
    return __atomic_compare_exchange_n(&state, &from, to, false, __ATOMIC_ACQ_REL,
                                       __ATOMIC_ACQUIRE);
  }

  // Returns null if no loop came.
  Loop* wait() {
    const int64_t begun = nanoseconds();
    for (int64_t turn = 1; __atomic_load_n(&state, __ATOMIC_RELAXED) == kWaiting; ++turn) {
      wait_a_turn(turn);
      if (nanoseconds() - begun > kLingerNanoseconds) break;
    }
    const uintptr_t found = __atomic_exchange_n(&state, kEmpty, __ATOMIC_ACQ_REL);
    return found > kDismissed ? reinterpret_cast<Loop*>(found) : nullptr;
  }
};

static Seat seats[kMostThreads];

// Sends waiting helpers back to XLA. The host needs their cores when a step has ended.
static void dismiss_helpers(const Call& call) {
  for (Seat *seat = seats, *end = seats + thread_count(call); seat < end; ++seat)
    seat->change(Seat::kWaiting, Seat::kDismissed);
}

static void help(void* first) {
  for (Loop* loop = static_cast<Loop*>(first); loop;) {
    loop->work(__atomic_add_fetch(&loop->joined, 1, __ATOMIC_RELAXED));
    // There is a seat less than threads, so that the pool always has one for XLA's own work.
    Seat *seat = seats, *end = seats + loop->threads - 1;
    while (seat < end && !seat->change(Seat::kEmpty, Seat::kWaiting)) ++seat;
    loop->leave();
    loop = seat < end ? seat->wait() : nullptr;
  }
}

// The caller works too, and waits only for ranges that were begun, so a busy pool cannot hang it.
static Error run_loop(const Call& call, const Loop& settings) {
  Loop* loop = static_cast<Loop*>(malloc(sizeof(Loop)));
  if (!loop) return kOutOfMemory;
  *loop = settings;
  XLA_FFI_ThreadPool_Schedule_Args args{XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, nullptr,
                                        call.ctx, help, loop};
  for (Seat* seat = seats; seat < seats + settings.threads - 1; ++seat) {
    if (seat->change(Seat::kWaiting, reinterpret_cast<uintptr_t>(loop))) continue;
    if (!call.succeeded(call.api->XLA_FFI_ThreadPool_Schedule(&args))) loop->leave();
  }
  loop->work(0);
  for (int64_t turn = 1; __atomic_load_n(&loop->done, __ATOMIC_ACQUIRE) < settings.count; ++turn)
    wait_a_turn(turn);
  const Error error = loop->error;
  loop->leave();
  return error;
}

// Calls body(begin, end) on ranges that cover [0, count). `work` counts all its multiplications.
template <class Body>
static Error parallel_for(const Call& call, int64_t count, int64_t work, const Body& body) {
  const auto run = [](const void* body, int64_t begin, int64_t end) -> Error {
    return (*static_cast<const Body*>(body))(begin, end);
  };
  const int64_t threads = min(min(thread_count(call), count), work / kWorkPerThread);
  return run_loop(call, {run, &body, count, max<int64_t>(threads, 1), max<int64_t>(threads, 1)});
}
