#include "runtime/queue/recording.hpp"

#include "base/support/error.hpp"
#include "runtime/queue/command_list.hpp"

namespace bitlathe::queue {
namespace {

constexpr std::size_t most_dispatches = 1 << 20;

thread_local Engine* recorded_engine = nullptr;

struct Recording {
  std::vector<Dispatch> dispatches;
  Footprint footprint;
};

Recording& noted() {
  thread_local Recording recording;
  return recording;
}

}  // namespace

void begin_recording(Engine& engine) {
  if (is_recording()) throw value_error("this thread is recording for {} already", recorded_engine->label);
  recorded_engine = &engine;
}

std::shared_ptr<CommandList> end_recording() {
  if (!is_recording()) throw value_error("this thread is not recording");
  return std::make_shared<CommandList>(*std::exchange(recorded_engine, nullptr), std::exchange(noted(), {}).dispatches);
}

void drop_recording() {
  recorded_engine = nullptr;
  noted() = {};
}

bool is_recording() { return recorded_engine != nullptr; }

void record(const Engine& engine, Dispatch dispatch) {
  if (&engine != recorded_engine) {
    throw value_error("{} runs on {}, but this recording is for {}; record a list for each device", dispatch.name,
                      engine.label, recorded_engine->label);
  }
  if (noted().dispatches.size() == most_dispatches)
    throw value_error("a list holds up to {} dispatches", most_dispatches);
  noted().footprint.add(dispatch);
  noted().dispatches.push_back(std::move(dispatch));
}

bool is_recorded_result(const ArrayView& array) { return noted().footprint.writes(array); }

Unrecorded::Unrecorded() : suspended_(std::exchange(recorded_engine, nullptr)) {}
Unrecorded::~Unrecorded() { recorded_engine = suspended_; }

}  // namespace bitlathe::queue
