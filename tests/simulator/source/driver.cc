// The driver's lock, counts and faults, and its streams and events. A stream does its work at once.
#include "driver.h"

#include <atomic>
#include <chrono>

struct CUevent_st {
  std::chrono::steady_clock::time_point time;
};

namespace {

struct State {
  std::recursive_mutex mutex;
  std::map<std::string, u64> counts;
  std::atomic<CUresult> status = CUDA_SUCCESS;
  std::string fault_message;
};

// It is never destroyed, because XLA calls the driver while the process exits.
State& state() {
  static State& only = *new State;
  return only;
}

}  // namespace

bool is_dry() {
  static const bool dry = setting("SIMULATOR_DRY");
  return dry;
}

bool is_tracing() {
  static const bool tracing = setting("SIMULATOR_TRACE");
  return tracing;
}

Lock::Lock() : lock_guard(state().mutex) {}

void add_to_count(const std::string& what, u64 times) {
  Lock lock;
  state().counts[what] += times;
}

void count(const std::string& what) {
  add_to_count(what, 1);
  if (is_tracing()) fprintf(stderr, "simulator: %s\n", what.c_str());
}

// Returns what has been counted since the last call, as lines of a number and a name.
API const char* simulator_counts() {
  Lock lock;
  static std::string text;
  count_instructions();
  text.clear();
  for (auto& [what, times] : std::exchange(state().counts, {}))
    text += std::to_string(times) + " " + what + "\n";
  return text.c_str();
}

CUresult status() { return state().status; }

const char* fault_message() {
  return status() ? state().fault_message.c_str() : "the simulator refused the call";
}

CUresult attempt(const Work& work) {
  Lock lock;
  try {
    if (!status()) work();
  } catch (std::exception& error) {
    state().fault_message = std::string("simulator: FAULT: ") + error.what();
    state().status = CUDA_ERROR_ILLEGAL_ADDRESS;
    fprintf(stderr, "%s\n", fault_message());
  }
  return status();
}

// building.py makes every function that no file here defines call this.
API void simulator_lacks(const char* function) {
  attempt([&] { fault("the simulator lacks the function %s", function); });
}

CUgraph capture_of(CUstream stream) {
  bool is_default = !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
  return is_default ? nullptr : stream->capture;
}

CUresult submit(CUstream stream, const char* what, Work work) {
  if (CUgraph graph = capture_of(stream)) return add_node(nullptr, graph, std::move(work));
  count(what);
  return attempt(work);
}

API CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR";
  return CUDA_SUCCESS;
}

API CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : fault_message();
  return CUDA_SUCCESS;
}

API CUresult cuStreamCreate(CUstream* stream, unsigned) {
  *stream = new CUstream_st;
  return CUDA_SUCCESS;
}

API CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  return cuStreamCreate(stream, flags);
}

API CUresult cuStreamDestroy(CUstream stream) {
  delete stream;
  return CUDA_SUCCESS;
}

API CUresult cuStreamGetCtx(CUstream, CUcontext* context) {
  *context = only_context();
  return CUDA_SUCCESS;
}

API CUresult cuLaunchHostFunc(CUstream, CUhostFn function, void* data) {
  function(data);
  return CUDA_SUCCESS;
}

API CUresult cuCtxSynchronize() {
  count("waits");
  return status();
}

API CUresult cuStreamSynchronize(CUstream) { return cuCtxSynchronize(); }
API CUresult cuStreamQuery(CUstream) { return status(); }
SUCCEEDS(cuStreamWaitEvent(CUstream, CUevent, unsigned))

API CUresult cuEventCreate(CUevent* event, unsigned) {
  *event = new CUevent_st;
  return CUDA_SUCCESS;
}

API CUresult cuEventDestroy(CUevent event) {
  delete event;
  return CUDA_SUCCESS;
}

API CUresult cuEventRecord(CUevent event, CUstream) {
  event->time = std::chrono::steady_clock::now();
  return CUDA_SUCCESS;
}

// XLA's autotuner times its candidates with this, so the count shows whether it ran.
API CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  count("timed events");
  *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count();
  return CUDA_SUCCESS;
}

API CUresult cuEventSynchronize(CUevent) { return status(); }
API CUresult cuEventQuery(CUevent) { return status(); }
