#include "graph/program.hpp"

#include <algorithm>
#include <limits>

#include "ops/arrays.hpp"
#include "support/error.hpp"
#include "types/array_view.hpp"
#include "types/dtype.hpp"

namespace bitlathe::graph {
namespace {

constexpr std::size_t most_plans = 256;
constexpr std::int64_t most_shaping = 4096;  // elements of an input on whose values a shape depends

bool is_dense(const ArrayView& view) {
  const Shape strides = row_major_strides(view.shape);
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    if (view.shape[axis] > 1 && view.strides[axis] != strides[axis]) return false;
  }
  return true;
}

Array dense_on_host(const ArrayView& view, Stream stream) { return dense_copy(on_host(view, stream).view); }

bool has_weight(const std::vector<Input>& inputs) {
  return std::ranges::any_of(inputs, [](const Input& input) { return std::holds_alternative<Weight>(input); });
}

}  // namespace

std::string Program::key_for(const std::vector<Input>& inputs, Stream stream) const {
  std::string key;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const auto* array = std::get_if<ArrayView>(&inputs[i]);
    key += array != nullptr ? text("{}{}", name_of(array->dtype), bracketed(array->shape))
                            : bracketed(std::get<Weight>(inputs[i]).shape());
    if (!shaping_.contains(i)) continue;
    if (element_count(array->shape) > most_shaping) {
      throw value_error("a shape depends on the values of '{}', which has {} of them; that is supported for up to {}",
                        names_[i], element_count(array->shape), most_shaping);
    }
    key.append(static_cast<const char*>(dense_on_host(*array, stream).view.data), bytes_of(*array));
  }
  return key;
}

void Program::need_values(const Graph& graph, Tensor& tensor) {
  std::set<Tensor*> needed{&tensor};
  for (auto next = graph.tensors.rbegin(); next != graph.tensors.rend(); ++next) {
    if (needed.contains(*next)) std::ranges::copy((*next)->sources(), std::inserter(needed, needed.end()));
  }
  const std::size_t before = shaping_.size();
  for (std::size_t i = 0; i < graph.inputs.size(); ++i) {
    if (needed.contains(graph.inputs[i]) && !graph.inputs[i]->is_constant) shaping_.insert(i);
  }
  if (shaping_.size() == before)
    throw value_error("a shape depends on '{}', which takes too long to work out", tensor.name);
}

Plan Program::build(const std::vector<Input>& inputs, Stream stream) {
  Graph graph;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const auto* array = std::get_if<ArrayView>(&inputs[i]);
    const Tensor input =
        array != nullptr ? Tensor{Tensor::Role::input, array->dtype, array->shape, names_[i]}
                         : Tensor{Tensor::Role::weight, DType::float32, std::get<Weight>(inputs[i]).shape(), names_[i]};
    graph.inputs.push_back(shaping_.contains(i) ? &graph.constant(dense_on_host(*array, stream), {})
                                                : &graph.add(input));
  }
  try {
    for (Tensor* output : build_(graph, graph.inputs))
      graph.outputs.emplace_back(&graph.stored(*output))->name = output->name;
  } catch (const NeedsValues& need) {
    need_values(graph, *need.tensor);
    throw;
  }
  return make_plan(graph, settings_, shared_);
}

Plan* Program::plan_for(const std::vector<Input>& inputs, Stream stream, bool has_data) {
  while (has_data || shaping_.empty()) try {
      std::string key = key_for(inputs, stream);
      const auto found = std::ranges::find(plans_, key, &decltype(plans_)::value_type::first);
      if (found != plans_.end()) {
        plans_.splice(plans_.begin(), plans_, found);
      } else {
        plans_.emplace_front(std::move(key), build(inputs, stream));
        std::erase_if(plans_, [&](const auto& entry) { return entry.second.held[0] != shared_.arena; });
        if (plans_.size() > most_plans) plans_.pop_back();
      }
      return &plans_.front().second;
    } catch (const NeedsValues&) {
      continue;  // with those values as constants
    }
  return nullptr;
}

void Program::bring_in(const Plan& plan, const std::vector<Input>& inputs, Stream stream) const {
  Device& device = *settings_.device;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const auto* array = std::get_if<ArrayView>(&inputs[i]);
    void* place = plan.inputs[i].data;
    if (array == nullptr) {
      *plan.weights[i] = std::get<Weight>(inputs[i]);
    } else if (place != nullptr && is_dense(*array) && array->device != "cpu") {
      device.queue_copy(place, array->data, bytes_of(*array), stream);
    } else if (place != nullptr) {
      device.upload(place, is_dense(*array) ? array->data : dense_on_host(*array, stream).view.data, bytes_of(*array),
                    stream);
    }
  }
}

std::vector<Array> Program::run(const std::vector<Input>& inputs, Stream stream) {
  Device& device = *settings_.device;
  if (device.is_capturing(stream))
    throw value_error("this waits for its results, so it cannot be part of a CUDA graph");
  bool for_host = device.facts.memory != "cpu";
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const auto* array = std::get_if<ArrayView>(&inputs[i]);
    if (array == nullptr || array->device == "cpu") continue;
    if (array->device != device.facts.memory)
      throw value_error("{} is on {}, but this runs on {}", names_[i], array->device, device.facts.name);
    for_host = false;
  }
  const std::lock_guard lock(mutex_);
  Plan& plan = *plan_for(inputs, stream);
  const std::shared_ptr<void> lets_go(nullptr, [&](void*) {
    for (const auto& weight : plan.weights) weight->reset();
  });
  bring_in(plan, inputs, stream);
  const auto all_steps = [&plan](Stream on) {
    for (const Step& step : plan.steps) step.run(on);
  };
  plan.replay ? plan.replay(stream) : all_steps(stream);
  std::vector<Array> results;
  for (const ArrayView& output : plan.outputs) {
    void* place =
        results.emplace_back(new_array(for_host ? device_named("cpu") : device, output.dtype, output.shape)).view.data;
    if (bytes_of(output) == 0) continue;
    for_host ? device.download(place, output.data, bytes_of(output), stream)
             : device.queue_copy(place, output.data, bytes_of(output), stream);
  }
  device.synchronize(stream);
  if (!plan.replay && !has_weight(inputs) && !plan.steps.empty()) plan.replay = device.record(all_steps);
  return results;
}

void Program::prepare(const std::vector<Input>& inputs) {
  const std::lock_guard lock(mutex_);
  plan_for(inputs, nullptr, false);
}

Program::Report Program::report(const std::vector<Input>& inputs, int runs) {
  const std::lock_guard lock(mutex_);
  const Plan& plan = *plan_for(inputs, nullptr);
  Report result{plan.steps, plan.arena_size,
                std::vector(runs > 0 ? plan.steps.size() : 0, std::numeric_limits<double>::infinity())};
  for (int run = 0; run < runs; ++run) {
    bring_in(plan, inputs, nullptr);
    settings_.device->synchronize(nullptr);
    for (std::size_t i = 0; i < plan.steps.size(); ++i)
      result.seconds[i] = std::min(result.seconds[i], settings_.device->time(plan.steps[i].run));
  }
  for (Step& step : result.steps) step.run = {};
  return result;
}

}  // namespace bitlathe::graph
