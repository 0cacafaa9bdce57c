// What the files that stand in for CUDA's libraries share: the card, one lock, the counts, and the
// way that work is run or captured.
#pragma once
#include <cuda.h>

#include <mutex>

#include "kernel.h"
#include "memory.h"

#define API extern "C"

// Defines a function that has nothing to do here.
#define SUCCEEDS(signature) \
  API CUresult signature { return CUDA_SUCCESS; }

struct Card {
  const char *id, *name;
  int sm;  // The compute capability, such as 90 for 9.0.
  int cores, threads_per_core, shared_kib, l2_mib, memory_mib, bus_bits, memory_mhz;
};

// Returns the card that SIMULATOR_CARD names.
const Card& card();
CUcontext only_context();

bool is_dry();
bool is_tracing();

// Holds the driver's one lock, which a thread may take more than once.
struct Lock : std::lock_guard<std::recursive_mutex> {
  Lock();
};

// Adds to what `counts()` in counters.py reports. `count` also prints the event in a trace.
void count(const std::string& what);
void add_to_count(const std::string& what, u64 times);

// Adds what every loaded kernel has executed to the counts, if a profile is wanted.
void count_instructions();

using Work = std::function<void()>;

// Does some work now. A fault is printed and, as on a card, makes all later work fail.
CUresult attempt(const Work& work);

// Returns CUDA_SUCCESS until there has been a fault.
CUresult status();
const char* fault_message();

// Does some work now and counts it as `what`, unless the stream is being captured into a graph.
CUresult submit(CUstream stream, const char* what, Work work);

struct CUstream_st {
  CUgraph capture = nullptr;
};

// Returns the graph that a stream is being captured into, if any.
CUgraph capture_of(CUstream stream);
CUresult add_node(CUgraphNode* node, CUgraph graph, Work work, CUgraph child = nullptr);

// These return work that a stream does at once, or that a graph keeps.
enum class Side { kHost, kCard };
Work copying(u64 to, Side to_side, u64 from, Side from_side, u64 size);
Work filling(u64 to, u32 value, u32 element_bytes, u64 count);
Work launching(CUfunction function, Dimensions grid, Dimensions block, u32 shared, void** values);
