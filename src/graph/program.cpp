#include "graph/program.hpp"

#include <algorithm>
#include <limits>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "runtime/arrays.hpp"
#include "runtime/queue/recording.hpp"
#include "weights/packed_weight.hpp"

namespace bitlathe::graph {
namespace {

constexpr std::size_t most_plans = 256;
constexpr std::int64_t most_shaping = 4096;  // elements of an input on whose values a shape depends

Array dense_on_host(const ArrayView& view, Stream stream) { return dense_copy(on_host(view, stream).view); }

// In an outline, this stands for the device of a Weight.
constexpr std::string_view is_weight = "weight";

std::string key_for(const Program::Outline& outline) {
  return join(outline, " ", [](const Array& input) {
    return text("{}{}{}{}", input.view.device, name_of(input.view.dtype), bracketed(input.view.shape),
                input.view.data != nullptr ? letters_in(input) : "");
  });
}

bool has_weight(const std::vector<Input>& inputs) {
  return std::ranges::any_of(inputs, [](const Input& input) { return std::holds_alternative<Weight>(input); });
}

}  // namespace

bool is_dense(const ArrayView& view) {
  const Shape strides = row_major_strides(view.shape);
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    if (view.shape[axis] > 1 && view.strides[axis] != strides[axis]) return false;
  }
  return true;
}

bool has_tiered_weight(const std::vector<Input>& inputs) {
  return std::ranges::any_of(inputs, [](const Input& input) {
    return std::holds_alternative<Weight>(input) && !std::get<Weight>(input).packed().blocks.empty();
  });
}

void copy_in(Device& device, void* place, const ArrayView& array, Stream stream) {
  if (is_dense(array) && array.device != "cpu") return device.queue_copy(place, array.data, bytes_of(array), stream);
  device.upload(place, is_dense(array) ? array.data : dense_on_host(array, stream).view.data, bytes_of(array), stream);
}

std::optional<Program::Outline> Program::outline_of(const std::vector<Input>& inputs, Stream stream) const {
  Outline outline;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const auto* array = std::get_if<ArrayView>(&inputs[i]);
    outline.push_back(
        {array != nullptr
             ? ArrayView{nullptr, array->dtype, array->shape}
             : ArrayView{nullptr, DType::float32, std::get<Weight>(inputs[i]).shape(), {}, std::string(is_weight)},
         {}});
    if (!shaping_.contains(i)) continue;
    if (array->data == nullptr && element_count(array->shape) > 0) return std::nullopt;
    if (element_count(array->shape) > most_shaping) {
      throw value_error("a shape depends on the values of '{}', which has {} of them; that is supported for up to {}",
                        names_[i], element_count(array->shape), most_shaping);
    }
    outline.back() =
        element_count(array->shape) > 0 ? dense_on_host(*array, stream) : host_array(array->dtype, array->shape);
  }
  return outline;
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

Plan Program::build(const Outline& outline) {
  Graph graph;
  for (const Array& input : outline) {
    const Tensor::Role role = input.view.device == is_weight ? Tensor::Role::weight : Tensor::Role::input;
    graph.inputs.push_back(input.view.data != nullptr
                               ? &graph.constant(input, {})
                               : &graph.add({role, input.view.dtype, input.view.shape, names_[graph.inputs.size()]}));
  }
  try {
    for (Tensor* output : build_(graph, graph.inputs))
      graph.outputs.emplace_back(&graph.stored(*output))->name = output->name;
  } catch (const NeedsValues& need) {
    need_values(graph, *need.tensor);
    throw;
  }
  Plan plan = make_plan(graph, settings_, shared_);
  if (settings_.device == nullptr) planned_.merge(plan.kernels_to_load());
  const std::size_t known = history_.kernels.size();
  history_.kernels.insert(plan.kernels.begin(), plan.kernels.end());
  if (history_.kernels.size() > known) history_.outlines.push_back(outline);
  return plan;
}

Plan* Program::plan_for(const std::vector<Input>& inputs, Stream stream) {
  while (const std::optional<Outline> outline = outline_of(inputs, stream)) try {
      const std::string key = key_for(*outline);
      if (const auto found = std::ranges::find(plans_, key, &Entry::key); found != plans_.end()) {
        plans_.splice(plans_.begin(), plans_, found);
      } else {
        plans_.push_front({key, *outline, build(*outline)});
        std::erase_if(plans_, [&](const Entry& entry) { return entry.plan.held[0] != shared_.arena; });
        if (plans_.size() > most_plans) plans_.pop_back();
      }
      return &plans_.front().plan;
    } catch (const NeedsValues&) {
      continue;  // with those values as constants
    }
  return nullptr;
}

void Program::bring_in(const Plan& plan, const std::vector<Input>& inputs, Stream stream) const {
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const auto* array = std::get_if<ArrayView>(&inputs[i]);
    void* place = plan.inputs[i].data;
    if (array == nullptr) {
      *plan.weights[i] = std::get<Weight>(inputs[i]);
    } else if (place != nullptr) {
      copy_in(*settings_.device, place, *array, stream);
    }
  }
}

std::vector<Array> Program::run(const std::vector<Input>& inputs, Stream stream) {
  if (queue::is_recording()) return record(inputs);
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
  plan.check_indices(device, stream);
  device.synchronize(stream);
  if (!plan.replay && !has_weight(inputs) && !plan.steps.empty()) plan.replay = device.record(all_steps);
  return results;
}

const Plan* Program::prepare(const Outline& inputs) {
  std::vector<Input> views;
  for (const Array& input : inputs) views.emplace_back(input.view);
  const std::lock_guard lock(mutex_);
  return plan_for(views, nullptr);
}

Kernels Program::kernels_for(const Outline& inputs) {
  const Plan* plan = prepare(inputs);
  if (plan == nullptr)
    throw value_error("a shape in this model depends on an input's values, so it cannot be planned ahead");
  return planned_;
}

// Sizes have become arguments since the earlier shapes were planned, so those may now need other kernels.
Program::History Program::history() {
  const std::lock_guard lock(mutex_);
  std::vector<Outline> met = history_.outlines;
  for (const Entry& entry : plans_) met.push_back(entry.outline);
  for (const Outline& outline : met) build(outline);
  return history_;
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
