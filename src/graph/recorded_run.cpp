// A program's run, as dispatches. It gets an arena of its own, since it may be paused while the program runs again.
#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "graph/program.hpp"
#include "ops/dispatches.hpp"
#include "runtime/arrays.hpp"

namespace bitlathe::graph {
namespace {

using BoundArrays = std::span<const ArrayView>;

double seconds_for(const Step& step, const Device& device) {
  return rough_seconds(device, 3.0 * static_cast<double>(element_count(step.shape) * size_of(step.dtype)),
                       static_cast<double>(element_count(step.sizes)));
}

}  // namespace

Plan Program::private_plan(const std::vector<Input>& inputs) {
  const std::lock_guard lock(mutex_);
  plan_for(inputs, nullptr);
  if (!shaping_.empty())
    throw value_error("a shape depends on the values of '{}', so this cannot be recorded", names_[*shaping_.begin()]);
  const std::shared_ptr<void> puts_back(
      nullptr, [this, arena = std::exchange(shared_.arena, {}), size = std::exchange(shared_.arena_size, 0)](void*) {
        std::tie(shared_.arena, shared_.arena_size) = std::pair(arena, size);
      });
  return build(plans_.front().outline);
}

std::vector<Array> Program::record(const std::vector<Input>& inputs) {
  Device& device = *settings_.device;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const auto* array = std::get_if<ArrayView>(&inputs[i]);
    if (array != nullptr && (array->device != device.facts.memory || (array->device != "cpu" && !is_dense(*array))))
      throw value_error("to be recorded, {} must be a contiguous array on {}", names_[i], device.facts.memory);
  }
  const auto plan = std::make_shared<Plan>(private_plan(inputs));
  const ArrayView arena{plan->held[0].get(), DType::uint8, {plan->arena_size}, {1}, device.facts.memory};
  const auto add = [&](queue::Dispatch dispatch) {
    dispatch.needs_host |= has_tiered_weight(inputs);
    dispatch.add(arena, true);
    queue::record(device, std::move(dispatch));
  };
  const auto add_copy = [&](const ArrayView& array, bool is_output, const auto& run) {
    queue::Dispatch copy{"copy", rough_seconds(device, 2.0 * static_cast<double>(bytes_of(array)), 0), false,
                         [run](BoundArrays arrays) -> Work { return std::bind_front(run, arrays[0]); }};
    copy.add(checked("an array", array), is_output);
    if (bytes_of(array) > 0) add(std::move(copy));
  };

  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (const auto* weight = std::get_if<Weight>(&inputs[i])) {
      *plan->weights[i] = *weight;
    } else if (void* place = plan->inputs[i].data) {
      add_copy(std::get<ArrayView>(inputs[i]), false,
               [&device, plan, place](const ArrayView& from, Stream stream) { copy_in(device, place, from, stream); });
    }
  }
  for (const Step& step : plan->steps) {
    add({text("{} {}", step.kind, step.name), seconds_for(step, device), false,
         [plan, &step](BoundArrays /*the arena*/) -> Work { return std::cref(step.run); }});
  }
  if (!plan->checked.empty()) {
    add({"check of indices", rough_seconds(device, 0, 0), true, [&device, plan](BoundArrays /*the arena*/) -> Work {
           return std::bind_front(&Plan::check_indices, plan, std::ref(device));
         }});
  }
  std::vector<Array> results;
  for (const ArrayView& output : plan->outputs) {
    const bool for_host = device.facts.memory == "cpu";
    const Array& result = results.emplace_back(result_array(device, output.dtype, output.shape));
    add_copy(result.view, true, [&device, plan, &output, for_host, result](const ArrayView& to, Stream stream) {
      for_host ? device.download(to.data, output.data, bytes_of(output), stream)
               : device.queue_copy(to.data, output.data, bytes_of(output), stream);
    });
  }
  return results;
}

}  // namespace bitlathe::graph
