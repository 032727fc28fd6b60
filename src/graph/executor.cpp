#include "graph/executor.hpp"

#include <algorithm>
#include <limits>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "runtime/arrays.hpp"
#include "runtime/queue/recording.hpp"

namespace bitlathe::graph {
namespace {

constexpr std::int64_t most_shaping = 4096;  // elements of an input on whose values a shape depends

}  // namespace

bool is_on_host(std::string_view name, const ArrayView& input, const Device& device) {
  if (input.device != "cpu" && input.device != device.facts.memory)
    throw value_error("{} is on {}, but this runs on {}", name, input.device, device.facts.name);
  return input.device == "cpu";
}

Plans::Match Executor::plan_for(Call& call, Stream stream) {
  while (true) {
    for (const std::size_t i : call.program->shaping) {
      const auto& array = std::get<ArrayView>(call.inputs[i]);
      if (element_count(array.shape) > most_shaping) {
        throw value_error("a shape depends on the values of '{}', which has {} of them; that is supported for up to {}",
                          call.program->names[i], element_count(array.shape), most_shaping);
      }
      call.values[i] =
          bytes_of(array) > 0 ? dense_copy(on_host(array, stream).view) : host_array(array.dtype, array.shape);
    }
    if (std::optional<Plans::Match> match = plans.find(call, settings)) return std::move(*match);
  }
}

// A saved or bundled model may lack the kernels for some strides, and a compiler too. Then such arrays are copied.
std::pair<Ports, Plans::Match> Executor::ports_and_plan(Program& program, std::span<const Input> inputs,
                                                        const RunOptions& options) {
  Ports ports(*settings.device, inputs, options, may_specialize_);
  Call call{&program, inputs, ports.pitches()};
  try {
    return {std::move(ports), plan_for(call, options.stream)};
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::system || call.pitches.empty() || !may_specialize_ || settings.device->can_compile())
      throw;
    may_specialize_ = false;
    return ports_and_plan(program, inputs, options);
  }
}

bool Executor::prepare(Program& program, std::span<const Input> inputs) {
  const auto match = program.shaping.empty() ? plans.find({&program, inputs}, settings) : std::nullopt;
  if (match) plans.kernels.merge(match->entry->plan.kernels_at(match->point));  // the library's follow from the point
  return match.has_value();
}

std::byte* Executor::memory_of(std::int64_t size) {
  if (!memory_ || size > memory_size_) {
    settings.device->wait_for(queued_);
    const std::int64_t room = std::max(size, std::exchange(memory_size_, 0) * 3 / 2);
    memory_.reset();
    std::tie(memory_, memory_size_) = std::pair(settings.device->allocate(room), room);
  }
  return static_cast<std::byte*>(memory_.get());
}

void Executor::add_to_report(Plans::Entry& entry, const Binding& binding) {
  const auto [first, is_new] = report->firsts.try_emplace(&entry.plan, report->steps.size());
  for (Step step : is_new ? entry.plan.steps : std::vector<Step>{}) {
    for (Sizes* sizes : {&step.shape, &step.sizes}) *sizes = sizes_of(values_at(*sizes, binding.point));
    for (std::size_t& number : step.earlier) number += first->second;
    step.launches = {};
    step.update = {};
    report->steps.push_back(std::move(step));
  }
  report->arena_size = std::max(report->arena_size, entry.plan.arena_size);
  if (report->runs == 0) return;
  const BoundPlan::Lists& lists = entry.bound.bind(entry.plan, binding, {settings.device, &plans.kernels, &workspace_});
  std::vector<double> least(lists.size(), std::numeric_limits<double>::infinity());
  settings.device->synchronize(nullptr);
  for (int run = 0; run < report->runs; ++run) {
    for (std::size_t i = 0; i < lists.size(); ++i)
      least[i] = std::min(least[i], settings.device->time(std::ref(*lists[i])));
  }
  report->seconds.resize(report->steps.size());
  for (std::size_t i = 0; i < lists.size(); ++i) report->seconds[first->second + i] += least[i];
}

std::vector<Array> Executor::run(Program& program, std::span<const Input> inputs, const RunOptions& options) {
  using Ending = RunOptions::Ending;
  if (queue::is_recording()) return record(program, inputs);
  Device& device = *settings.device;
  const Stream stream = options.stream;
  if (device.is_capturing(stream))
    throw value_error("this may wait for its results, so it cannot be part of a CUDA graph");
  checks_.report(device, options.ending == Ending::waits);
  auto [ports, match] = ports_and_plan(program, inputs, options);
  const auto& [entry, point] = match;
  const Plan& plan = entry->plan;
  std::byte* memory = memory_of(ports.lay_out(plan, point));
  if (queued_) device.follow(stream, queued_);
  const Binding binding = ports.bind(memory);
  if (report != nullptr) add_to_report(*entry, binding);
  entry->bound.run(plan, binding, {&device, &plans.kernels, &workspace_}, stream);
  std::vector<Array> outputs = ports.finish(binding);

  const void* faults = plan.checked.empty() ? nullptr : binding.bases[plan.arena() - 1];
  const bool defers = options.ending == Ending::queues && device.has_streams();
  if (faults != nullptr && defers) checks_.add(plan, point, faults, device, stream);
  if (faults != nullptr && !defers) check_indices(plan, point, faults, device, stream);
  if (options.ending == Ending::waits) device.synchronize(stream);
  queued_ = options.ending == Ending::waits ? nullptr : device.mark(stream);
  return outputs;
}

void Executor::wait() {
  settings.device->wait_for(std::exchange(queued_, {}));
  checks_.report(*settings.device, true);
}

}  // namespace bitlathe::graph
