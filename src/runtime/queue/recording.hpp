// While a thread records, its matmuls, kernels and models are noted down and not run.
#pragma once

#include <memory>

#include "runtime/engine.hpp"
#include "runtime/queue/dispatch.hpp"

namespace bitlathe::queue {

class CommandList;

void begin_recording(Engine& engine);
std::shared_ptr<CommandList> end_recording();
void drop_recording();

bool is_recording();

// Throws if the recording is another device's.
void record(const Engine& engine, Dispatch dispatch);

// Whether a call that has been noted will write any of its bytes.
bool is_recorded_result(const ArrayView& array);

// While one lives, its thread's calls run at once.
class Unrecorded {
 public:
  Unrecorded();
  Unrecorded(const Unrecorded&) = delete;
  Unrecorded& operator=(const Unrecorded&) = delete;
  ~Unrecorded();

 private:
  Engine* suspended_;
};

}  // namespace bitlathe::queue
