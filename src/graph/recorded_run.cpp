// A program's run, as dispatches. It gets memory of its own, since it may be paused while the program runs again.
#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "graph/executor.hpp"
#include "ops/dispatches.hpp"
#include "runtime/arrays.hpp"
#include "weights/packed_weight.hpp"

namespace bitlathe::graph {
namespace {

using BoundArrays = std::span<const ArrayView>;

double seconds_for(const Step& step, const Point& point, const Device& device) {
  const std::int64_t bytes = element_count(values_at(step.shape, point)) * size_of(step.dtype);
  return rough_seconds(device, 3.0 * static_cast<double>(bytes),
                       static_cast<double>(element_count(values_at(step.sizes, point))));
}

struct Recorded {
  std::shared_ptr<Plans::Entry> entry;
  Binding binding;
  Array memory = {};

  // The ports follow the arena.
  void allocate(Device& device) {
    const Plan& plan = entry->plan;
    Shape offsets{round_up(plan.arena_size, 256)};
    for (const auto* ports : {&plan.inputs, &plan.outputs}) {
      for (const PortLayout& port : *ports)
        offsets.push_back(round_up(offsets.back() + port.span.at(binding.point), 256));
    }
    memory.memory = device.allocate(offsets.back());
    memory.view = view_on(device, memory.memory.get(), DType::uint8, {std::exchange(offsets.back(), 0)});
    for (const std::int64_t offset : offsets)
      binding.bases.push_back(static_cast<std::byte*>(memory.view.data) + offset);
  }
};

}  // namespace

std::vector<Array> Executor::record(Program& program, std::span<const Input> inputs) {
  Device& device = *settings.device;
  Call call{&program, inputs};
  std::map<std::size_t, Weight> weights;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const auto* array = std::get_if<ArrayView>(&inputs[i]);
    if (array == nullptr) weights.emplace(i, std::get<Weight>(inputs[i]));
    if (array != nullptr && (array->device != device.facts.memory || (array->device != "cpu" && !is_dense(*array))))
      throw value_error("to be recorded, {} must be a contiguous array on {}", program.names[i], device.facts.memory);
  }
  const auto [entry, point] = plan_for(call, nullptr);
  if (!program.shaping.empty())
    throw value_error("a shape depends on the values of '{}', so this cannot be recorded",
                      program.names[*program.shaping.begin()]);
  const auto run = std::make_shared<Recorded>(Recorded{entry, {point, {}, weights}});
  run->allocate(device);
  const Plan& plan = entry->plan;
  const auto add = [&](queue::Dispatch dispatch) {
    for (const auto& [input, weight] : weights) dispatch.needs_host |= !weight.packed().blocks.empty();
    dispatch.add(run->memory.view, true);
    queue::record(device, std::move(dispatch));
  };
  const auto add_copy = [&](const ArrayView& array, bool is_output, const auto& work) {
    queue::Dispatch copy{"copy", rough_seconds(device, 2.0 * static_cast<double>(bytes_of(array)), 0), false,
                         [work](BoundArrays arrays) -> Work { return std::bind_front(work, arrays[0]); }};
    copy.add(checked("an array", array), is_output);
    if (bytes_of(array) > 0) add(std::move(copy));
  };

  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (plan.inputs[i].span.at(point) == 0) continue;
    add_copy(std::get<ArrayView>(inputs[i]), false, [&device, run, i](const ArrayView& from, Stream stream) {
      copy_in(device, run->binding.bases[i], from, stream);
    });
  }
  const BoundPlan::Lists lists = BoundPlan().bind(plan, run->binding, {&device, &plans.kernels});
  for (std::size_t i = 0; const Step& step : plan.steps) {
    add({text("{} {}", step.kind, step.name), seconds_for(step, point, device), false,
         [run, list = lists[i++]](BoundArrays /*the memory*/) -> Work { return std::ref(*list); }});
  }
  if (!plan.checked.empty()) {
    auto check = [&device, run](Stream stream) {
      check_indices(run->entry->plan, run->binding.point, run->binding.bases.end()[-2], device, stream);
    };
    add({"check of indices", rough_seconds(device, 0, 0), true, [check](BoundArrays /*the memory*/) { return check; }});
  }
  std::vector<Array> outputs;
  for (std::size_t i = 0; i < plan.outputs.size() - (plan.checked.empty() ? 0 : 1); ++i) {
    const PortLayout& output = plan.outputs[i];
    const Array& result = outputs.emplace_back(result_array(device, output.dtype, values_at(output.shape, point)));
    add_copy(result.view, true, [&device, run, base = inputs.size() + i, result](const ArrayView& to, Stream stream) {
      copy_out(device, to, run->binding.bases[base], stream);
    });
  }
  return outputs;
}

}  // namespace bitlathe::graph
