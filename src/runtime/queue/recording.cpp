#include "runtime/queue/recording.hpp"

#include "runtime/queue/command_list.hpp"
#include "support/error.hpp"

namespace bitlathe::queue {
namespace {

constexpr std::size_t most_dispatches = 1 << 20;

thread_local Engine* recorded_engine = nullptr;

std::vector<Dispatch>& noted() {
  thread_local std::vector<Dispatch> dispatches;
  return dispatches;
}

}  // namespace

void begin_recording(Engine& engine) {
  if (is_recording()) throw value_error("this thread is recording for {} already", recorded_engine->label);
  recorded_engine = &engine;
}

std::shared_ptr<CommandList> end_recording() {
  if (!is_recording()) throw value_error("this thread is not recording");
  return std::make_shared<CommandList>(*std::exchange(recorded_engine, nullptr), std::exchange(noted(), {}));
}

void drop_recording() {
  recorded_engine = nullptr;
  noted().clear();
}

bool is_recording() { return recorded_engine != nullptr; }

void record(const Engine& engine, Dispatch dispatch) {
  if (&engine != recorded_engine) {
    throw value_error("{} runs on {}, but this recording is for {}; record a list for each device", dispatch.name,
                      engine.label, recorded_engine->label);
  }
  if (noted().size() == most_dispatches) throw value_error("a list holds up to {} dispatches", most_dispatches);
  noted().push_back(std::move(dispatch));
}

Unrecorded::Unrecorded() : suspended_(std::exchange(recorded_engine, nullptr)) {}
Unrecorded::~Unrecorded() { recorded_engine = suspended_; }

}  // namespace bitlathe::queue
